#!/usr/bin/env bash
# Renders the plain manifests from the chart, into DIR or else beside this script.
set -euo pipefail

here=$(dirname "${BASH_SOURCE[0]}")
out=${1:-$here}

# render FILE HEADING [helm template flags]
render() {
  local objects
  # Helm's own labels would be untrue of what kubectl applies. Remedies are turned on
  # with `kubectl set env`, which the next apply must not undo. Their rights have
  # another name than the chart's, so that a Helm release can be given both.
  objects=$(helm template gpuwitness "$here/chart" --namespace gpuwitness --kube-version 1.30.0 "${@:3}" |
    sed -E -e '/^# Source: |helm\.sh\/chart: |app\.kubernetes\.io\/managed-by: |^$/d' \
      -e '/- name: GPUWITNESS_REMEDY/{N;d;}' \
      -e 's/gpuwitness-remedy-rights$/gpuwitness-remedies/')
  printf '# %s\n# Rendered from the chart by render.sh, so change the chart instead.\n%s\n' "$2" "$objects" >"$out/$1"
}

# With the usual repair condition allowed, a variable is enough to turn it on.
render gpuwitness.yaml "The gpuwitness agent, for Kubernetes 1.30 and later: see docs/install.md." \
  --set createNamespace=true,controller.enabled=false,crds.install=false --set 'confinement.extraConditions={AcceleratedHardwareReady}'

# In a file of its own, so that `kubectl delete -f` of the others keeps the history.
render crds.yaml "The definition of GPUIncident. Deleting it deletes every incident." \
  --set crds.keep=false --show-only templates/crds.yaml

render controller.yaml "The controller, without repair, on top of gpuwitness.yaml and crds.yaml: see docs/install.md." \
  --show-only templates/controller.yaml --show-only templates/controller-rbac.yaml --show-only templates/gangs.yaml

render remedies.yaml "The rights that --remedy needs, on top of gpuwitness.yaml. They turn nothing on: see docs/operate.md." \
  --set remedy.taint=true,remedy.evict=true --show-only templates/remedies.yaml

render injection.yaml "Probe injection, for Kubernetes 1.36 and later: see docs/probe.md." \
  --api-versions admissionregistration.k8s.io/v1/MutatingAdmissionPolicy --show-only templates/injection.yaml
