# A Job with the exec probe, which retries hardware faults for free, and counts its own bugs.
apiVersion: batch/v1
kind: Job
metadata:
  name: training
spec:
  backoffLimit: 2
  # Free retries have no limit of their own.
  activeDeadlineSeconds: 86400
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          # The agent sets this on a victim, and never on a culprit.
          - type: gpuwitness.io/GPUFault
      # Any other failure counts against backoffLimit.
  template:
    metadata:
      labels:
        app: training
    spec:
      restartPolicy: Never # podFailurePolicy needs it
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile:
          type: RuntimeDefault
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      initContainers:
        - name: install-gpuwitness-probe
          image: gpuwitness:0.2.0
          command: [/usr/local/bin/gpuwitness-probe, install, /gpuwitness]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: gpuwitness
              mountPath: /gpuwitness
      containers:
        - name: trainer
          image: example.com/your-trainer:1.0 # replace
          env:
            - name: GPUWITNESS_HOST
              valueFrom:
                fieldRef:
                  fieldPath: status.hostIP
          resources:
            limits:
              nvidia.com/gpu: 1
          # Ends a run that hangs after a fault. exec-probe.yaml explains the values.
          livenessProbe:
            exec:
              command: [/gpuwitness/gpuwitness-probe, live]
            periodSeconds: 5
            timeoutSeconds: 600
            failureThreshold: 2
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: gpuwitness
              mountPath: /gpuwitness
              readOnly: true
      volumes:
        - name: gpuwitness
          emptyDir: {medium: Memory}
