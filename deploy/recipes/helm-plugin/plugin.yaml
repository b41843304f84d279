# Helm 4 takes only a plugin as a post-renderer. This one runs
# `kubectl gpuwitness add-probe`, so kubectl-gpuwitness must be on PATH.
#
#   helm plugin install deploy/recipes/helm-plugin
#   helm install NAME CHART --post-renderer gpuwitness --post-renderer-args --image=IMAGE
apiVersion: v1
name: gpuwitness
version: 0.2.0
type: postrenderer/v1
runtime: subprocess
runtimeConfig:
  platformCommand:
    - command: kubectl-gpuwitness
      args: [add-probe]
