# vLLM's OpenAI server. Its own /health check runs beside the GPU check, and the
# startup probe gives the model ten minutes to load. docs/protect.md has the Helm chart.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes: gpuwitness
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: vllm
          image: vllm/vllm-openai:latest # pin a version
          command: [vllm, serve, facebook/opt-125m, --port, "8000"]
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: 4, memory: 16Gi}
            limits: {nvidia.com/gpu: 1}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 60
          livenessProbe:
            exec:
              command: [/gpuwitness/gpuwitness-probe, live, --also, "http://:8000/health"]
            periodSeconds: 10
            failureThreshold: 3
            timeoutSeconds: 5
          readinessProbe:
            exec:
              command: [/gpuwitness/gpuwitness-probe, ready, --also, "http://:8000/health"]
            periodSeconds: 5
            failureThreshold: 3
            timeoutSeconds: 5
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - name: gpuwitness
              mountPath: /gpuwitness
              readOnly: true
          env:
            - name: GPUWITNESS_POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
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
              cpu: "4"
              memory: 16Gi
