# A GPU workload with the exec probe, valid under Pod Security
# "restricted". The container restarts once when a fault hits it, and is unready
# while its GPU is failed. With no agent to ask, both probes pass.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: inference
spec:
  replicas: 1
  selector:
    matchLabels:
      app: inference
  template:
    metadata:
      labels:
        app: inference
    spec:
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile:
          type: RuntimeDefault
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      initContainers:
        # Copies the static probe to where the workload can run it.
        - name: install-gpuwitness-probe
          image: gpuwitness:0.2.0
          command: [/usr/local/bin/gpuwitness-probe, install, /gpuwitness]
          securityContext:
            runAsUser: 65532 # any user will do
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: gpuwitness
              mountPath: /gpuwitness
      containers:
        - name: server
          image: example.com/your-server:1.0 # replace
          env:
            # The agent listens on the node's address.
            - name: GPUWITNESS_HOST
              valueFrom:
                fieldRef:
                  fieldPath: status.hostIP
          resources:
            limits:
              nvidia.com/gpu: 1
          # To keep the server's own check, add: --also, http://localhost:8000/health
          livenessProbe:
            exec:
              command: [/gpuwitness/gpuwitness-probe, live]
            periodSeconds: 5
            # The kubelet counts a timeout as a failure, even if it is the runtime or
            # the disk that stalls. The probe itself gives up on the agent after 2 s.
            timeoutSeconds: 600
            # A fault stays a failure, so a second look costs only one period.
            failureThreshold: 2
          readinessProbe:
            exec:
              command: [/gpuwitness/gpuwitness-probe, ready]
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
          # The kubelet's own disk may be busy, or mounted noexec.
          emptyDir: {medium: Memory}
