# A RayCluster whose GPU workers have the probe. RayJob and RayService take the
# same template. KubeRay adds its health check only where there is no probe, so the
# worker's probe runs that check too, with KubeRay's own timings.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: ray
spec:
  rayVersion: 2.53.0
  headGroupSpec:
    template:
      spec:
        containers:
          - name: ray-head
            image: rayproject/ray:2.53.0
            resources:
              limits: {cpu: 2, memory: 8Gi}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 1
      minReplicas: 1
      maxReplicas: 4
      template:
        spec:
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray-worker
              image: rayproject/ray:2.53.0-gpu
              resources:
                requests: {cpu: 4, memory: 16Gi}
                limits: {nvidia.com/gpu: 1, memory: 16Gi}
              # fail-on=hardware, since one task's bad kernel should not end the worker's others.
              livenessProbe:
                # Before Ray 2.53, the path is /api/local_raylet_healthz.
                exec:
                  command: [/gpuwitness/gpuwitness-probe, live, --fail-on, hardware, --also, "http://:52365/api/healthz"]
                initialDelaySeconds: 30
                periodSeconds: 5
                timeoutSeconds: 6
                # KubeRay's ten minutes. To act on a GPU fault sooner, lower this
                # and take out --also with its URL.
                failureThreshold: 120
              env:
                - name: GPUWITNESS_POD_IP
                  valueFrom:
                    fieldRef:
                      fieldPath: status.podIP
                - name: GPUWITNESS_HOST
                  valueFrom:
                    fieldRef:
                      fieldPath: status.hostIP
              volumeMounts:
                - name: gpuwitness
                  mountPath: /gpuwitness
                  readOnly: true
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
                limits:
                  memory: 16Gi
          volumes:
            - name: gpuwitness
              emptyDir: {}
        metadata:
          annotations:
            cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes: gpuwitness
