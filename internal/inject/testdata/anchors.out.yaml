apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
    name: train
spec:
    replicatedJobs:
        - name: leader
          template:
              spec:
                  template: &pod
                      spec:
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
                                    limits:
                                        cpu: 100m
                                        memory: 128Mi
                          containers:
                              - &trainer
                                name: trainer
                                image: trainer:1
                                env: &env
                                    - {name: A, value: "1"}
                                    - name: GPUWITNESS_POD_IP
                                      valueFrom:
                                          fieldRef:
                                              fieldPath: status.podIP
                                    - name: GPUWITNESS_HOST
                                      valueFrom:
                                          fieldRef:
                                              fieldPath: status.hostIP
                                livenessProbe: &check
                                    exec:
                                        command: [/gpuwitness/gpuwitness-probe, live, --also-timeout, 5s, --also, "https://:8443/ok?price=$$(A)"]
                                    timeoutSeconds: 600
                                startupProbe:
                                    httpGet: {port: 8443, scheme: HTTPS, path: "/ok?price=$(A)"}
                                resources: {limits: {nvidia.com/mig-1g.10gb: 1, cpu: 8, memory: 1Gi}}
                                readinessProbe:
                                    exec:
                                        command: [/gpuwitness/gpuwitness-probe, ready]
                                    periodSeconds: 5
                                    timeoutSeconds: 600
                                    failureThreshold: 3
                                volumeMounts:
                                    - name: gpuwitness
                                      mountPath: /gpuwitness
                                      readOnly: true
                              - <<: *trainer
                                name: second
                              - name: logs
                                image: logs:1
                                env:
                                    - {name: A, value: "1"}
                              - name: loader
                                image: trainer:1
                                env:
                                    - {name: A, value: "1"}
                                livenessProbe:
                                    httpGet: {port: 8443, scheme: HTTPS, path: "/ok?price=$(A)"}
                                startupProbe:
                                    httpGet: {port: 8443, scheme: HTTPS, path: "/ok?price=$(A)"}
                                resources: {}
                          volumes:
                              - name: gpuwitness
                                emptyDir:
                                    medium: Memory
                      metadata:
                          annotations:
                              cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes: gpuwitness
        - name: workers
          template:
              spec:
                  template: *pod
