# Source: chat/templates/service.yaml
apiVersion: v1
kind:   Service
metadata: {name: 'chat',   labels: {größe: "xl"}}
---
# Only a comment.
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: chat
spec:
  selector:
    matchLabels: {app: chat}
  template:
    metadata:
      labels: {app: chat}
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes: gpuwitness
    spec:
      containers:
      - name: proxy
        image: proxy:1
        resources:
          limits: {nvidia.com/gpu: 0}

      - name: server # the model
        image: "server:1"
        env:
        - {name: MODE, value: 'on'}
        - name: GPUWITNESS_POD_IP
          valueFrom:
            fieldRef:
              fieldPath: status.podIP
        - name: GPUWITNESS_HOST
          valueFrom:
            fieldRef:
              fieldPath: status.hostIP
        ports:
        - {name: http, containerPort: 8000}
        livenessProbe:
          # Loading takes minutes.
          initialDelaySeconds: 300
          # not /ping
          exec:
            command: [/gpuwitness/gpuwitness-probe, live, --also-timeout, 7s, --also, "http://:8000/health"]
          timeoutSeconds: 600 # it is slow under load
          failureThreshold: 6
        readinessProbe:
          exec:
            command:
            - /gpuwitness/gpuwitness-probe
            - ready
            - --also-timeout
            - 5s
            - "--"
            - sh
            - -c
            - |
              test -e /ready # or not
          timeoutSeconds: 600
        resources:
          requests: {cpu: 500m}
          limits:
            nvidia.com/gpu: 1
            memory: 16Gi
            # cpu: 4
        args:
        - |+
          serve

        volumeMounts:
        - name: gpuwitness
          mountPath: /gpuwitness
          readOnly: true
      initContainers:
      - name: install-gpuwitness-probe
        image: gpuwitness:1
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
            cpu: 100m
          limits:
            memory: 128Mi
      volumes:
      - name: gpuwitness
        emptyDir:
          medium: Memory
# The end.
