# A training Job on one node. A hardware fault costs no retry, and the trainer's own
# bug costs one. The trainer should resume from its last checkpoint.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  backoffLimit: 2
  # Free retries have no limit of their own.
  activeDeadlineSeconds: 604800
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - type: gpuwitness.io/GPUFault
          - type: DisruptionTarget
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 120 # time to save a checkpoint
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: trainer
          image: example.com/your-trainer:1.0 # replace
          # A trainer that saves its work on SIGTERM and exits with 0 would complete
          # the Job. This passes the signal on, waits, and fails.
          command:
            - sh
            - -c
            - |
              trap 'kill -TERM $!; wait $!; exit 143' TERM
              "$@" &
              wait $!
            - trainer
          args: [torchrun, --standalone, --nproc-per-node=8, train.py]
          resources:
            requests: {cpu: 32, memory: 256Gi}
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - name: gpuwitness
              mountPath: /gpuwitness
              readOnly: true
          livenessProbe:
            exec:
              command: [/gpuwitness/gpuwitness-probe, live]
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          env:
            - name: GPUWITNESS_HOST
              valueFrom:
                fieldRef:
                  fieldPath: status.hostIP
      volumes:
        - {name: shm, emptyDir: {medium: Memory}}
        - name: gpuwitness
          emptyDir: {}
      initContainers:
        - name: install-gpuwitness-probe
          image: gpuwitness:0.1.0
          command: [/usr/local/bin/gpuwitness-probe, install, /gpuwitness]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
            runAsNonRoot: true
            runAsUser: 65532
          volumeMounts:
            - name: gpuwitness
              mountPath: /gpuwitness
          resources:
            requests:
              cpu: "32"
              memory: 256Gi
    metadata:
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes: gpuwitness
