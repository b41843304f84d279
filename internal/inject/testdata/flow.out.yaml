{kind: Pod, apiVersion: v1, metadata: {name: one-line, annotations: {cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes: gpuwitness}}, spec: {containers: [{name: a, image: a, resources: {limits: {nvidia.com/gpu: 1}}, livenessProbe: {exec: {command: [/gpuwitness/gpuwitness-probe, live]}, periodSeconds: 5, timeoutSeconds: 600, failureThreshold: 3}, readinessProbe: {exec: {command: [/gpuwitness/gpuwitness-probe, ready]}, periodSeconds: 5, timeoutSeconds: 600, failureThreshold: 3}, env: [{name: GPUWITNESS_HOST, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}], volumeMounts: [{name: gpuwitness, mountPath: /gpuwitness, readOnly: true}]}], initContainers: [{name: install-gpuwitness-probe, image: gpuwitness:1, command: [/usr/local/bin/gpuwitness-probe, install, /gpuwitness], securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}, seccompProfile: {type: RuntimeDefault}, runAsNonRoot: true, runAsUser: 65532}, volumeMounts: [{name: gpuwitness, mountPath: /gpuwitness}]}], volumes: [{name: gpuwitness, emptyDir: {medium: Memory}}]}}
---
{
  apiVersion: "batch/v1",
  kind: "CronJob",
  metadata: {name: "nightly"},
  spec: {schedule: "@daily", jobTemplate: {spec: {template: {spec: {
    initContainers: [
      {name: "fetch", image: "a", resources: {limits: {nvidia.com/gpu: 1}}},
      {name: install-gpuwitness-probe, image: gpuwitness:1, command: [/usr/local/bin/gpuwitness-probe, install, /gpuwitness], securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}, seccompProfile: {type: RuntimeDefault}, runAsNonRoot: true, runAsUser: 65532}, volumeMounts: [{name: gpuwitness, mountPath: /gpuwitness}]},
      # A sidecar can have probes.
      {name: "engine", image: "a", restartPolicy: "Always", resources: {claims: [{name: "gpu"}]}, livenessProbe: {exec: {command: [/gpuwitness/gpuwitness-probe, live]}, periodSeconds: 5, timeoutSeconds: 600, failureThreshold: 3}, readinessProbe: {exec: {command: [/gpuwitness/gpuwitness-probe, ready]}, periodSeconds: 5, timeoutSeconds: 600, failureThreshold: 3}, env: [{name: GPUWITNESS_HOST, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}], volumeMounts: [{name: gpuwitness, mountPath: /gpuwitness, readOnly: true}]},
    ],
    containers: [{name: "client", image: "a"}],
    volumes: [{name: gpuwitness, emptyDir: {medium: Memory}}],
  }, metadata: {annotations: {cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes: gpuwitness}}}}}},
}
