{kind: Pod, apiVersion: v1, metadata: {name: one-line}, spec: {containers: [{name: a, image: a, resources: {limits: {nvidia.com/gpu: 1}}}]}}
---
{
  apiVersion: "batch/v1",
  kind: "CronJob",
  metadata: {name: "nightly"},
  spec: {schedule: "@daily", jobTemplate: {spec: {template: {spec: {
    initContainers: [
      {name: "fetch", image: "a", resources: {limits: {nvidia.com/gpu: 1}}},
      # A sidecar can have probes.
      {name: "engine", image: "a", restartPolicy: "Always", resources: {claims: [{name: "gpu"}]}},
    ],
    containers: [{name: "client", image: "a"}],
  }}}}},
}
