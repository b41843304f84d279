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
        ports:
        - {name: http, containerPort: 8000}
        livenessProbe:
          # Loading takes minutes.
          initialDelaySeconds: 300
          httpGet:
            path: /health # not /ping
            port: http
          timeoutSeconds: 3 # it is slow under load
          failureThreshold: 6
        readinessProbe:
          exec:
            command:
            - sh
            - -c
            - |
              test -e /ready # or not
        resources:
          requests: {cpu: 500m}
          limits:
            nvidia.com/gpu: 1
            memory: 16Gi
            # cpu: 4
        args:
        - |+
          serve

# The end.
