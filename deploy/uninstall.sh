#!/usr/bin/env bash
# Removes what the agents and the controller left behind, once they are gone. Needs only kubectl, and
# can be run again if it stops halfway.
# shellcheck disable=SC2016 # a $ in single quotes is a Go template's or a patch's
# shellcheck disable=SC2329 # retry calls those functions
set -euo pipefail

TAINTS=({gpuwitness.io/,status-taint.cluster-autoscaler.kubernetes.io/gpuwitness-}{gpu-failed,degraded})
POD_CONDITIONS=(gpuwitness.io/{GPUFault,Gang{Fault,Culprit,Peer,Restart}})
REPAIR_LABEL=gpuwitness.io/repair
DEFINITION=customresourcedefinition/gpuincidents.gpuwitness.io

image=busybox:1.37
state_dir=/var/lib/gpuwitness
keep_state=false
delete_incidents=false
timeout=120
nodes=()
status=0

die() { echo "uninstall: $*" >&2; exit 1; }

# One failure must not leave the other nodes as they are.
complain() { echo "uninstall: $*" >&2; status=1; }

# retry CMD...: until it succeeds, or the time is up.
retry() {
  local deadline=$((SECONDS + timeout))
  until "$@"; do
    ((SECONDS < deadline)) || return 1
    sleep 1
  done
}

usage() {
  cat <<USAGE
usage: uninstall.sh [flags] [NODE...]

Run it after \`helm uninstall\` or \`kubectl delete\`. In kubectl's current context, it
removes gpuwitness's taints, conditions and Leases, the labels, rules and Jobs of
repairs, and the state directory of each node that has its conditions, and of each
NODE. The GPUIncident objects stay.

  --delete-incidents  delete them too, and their definition
  --keep-state        leave the state directories, with each GPU's history
  --state-dir DIR     where they are (default $state_dir)
  --image IMAGE       an image with sh and rm, to remove them (default $image)
  --timeout SECONDS   how long to wait for pods (default $timeout)
USAGE
}

parse() {
  while (($#)); do
    case $1 in
      --*=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" && continue ;;
      --keep-state) keep_state=true ;;
      --delete-incidents) delete_incidents=true ;;
      --state-dir | --image | --timeout)
        [[ -n ${2:-} ]] || die "$1 needs a value"
        case $1 in
          --state-dir) state_dir=${2%/} ;;
          --image) image=$2 ;;
          --timeout) timeout=$2 ;;
        esac
        shift
        ;;
      -h | --help) usage && exit ;;
      -*) die "unknown flag $1: see --help" ;;
      *) nodes+=("$1") ;;
    esac
    shift
  done
  [[ $timeout =~ ^[1-9][0-9]*$ ]] || die "--timeout is $timeout: give a number of seconds"
  [[ $image =~ ^[A-Za-z0-9_.:/@-]+$ ]] || die "--image is $image, which is no image's name"
  [[ $state_dir =~ ^(/[A-Za-z0-9_-][A-Za-z0-9_.-]*){2,}$ ]] ||
    die "--state-dir is $state_dir: give a whole path, such as /var/lib/gpuwitness"
}

# list_agents KIND
list_agents() {
  kubectl get "$1" --all-namespaces --selector 'app.kubernetes.io/name in (gpuwitness, gpuwitness-controller)' \
    --output 'jsonpath={range .items[*]} {.metadata.namespace}/{.metadata.name}{end}'
}

agents_are_gone() { agents=$(list_agents pods) && [[ -z $agents ]]; }

# A running agent or controller would put its marks back.
await_no_agents() {
  local agents
  agents=$(list_agents daemonsets)
  [[ -z $agents ]] || die "the DaemonSet$agents is still installed: first run helm uninstall, or kubectl delete"
  agents=$(list_agents deployments)
  [[ -z $agents ]] || die "the Deployment$agents is still installed: first run helm uninstall, or kubectl delete"
  retry agents_are_gone || die "pods are still stopping:$agents. If a pod's node is dead, delete the pod with --force"
}

# A repair condition may have any type, and another writer, so it goes by its reason.
list_node_conditions() {
  kubectl get nodes --output go-template='{{range $node := .items}}{{range .status.conditions}}
    {{- $reason := or .reason "" -}}
    {{- if or (eq .type "GPUProblem" "GPUDevicePluginProblem" "GPUDegraded" "GPUNetworkProblem" "GPURebootRequired" "GPUReplacementRequired")
      (eq $reason "GPUFailed" "NoGPUFailure") -}}
      {{$node.metadata.name}} {{.type}}{{"\n"}}
    {{- end}}{{end}}{{end}}'
}

# is_gone OBJECT...: pods end and nodes are scaled away, and take their marks with them.
is_gone() {
  local found
  found=$(kubectl get "$@" --ignore-not-found --output name) && [[ -z $found ]]
}

# remove_condition TYPE OBJECT...: the patch merges by type, so the others stay.
remove_condition() {
  if kubectl patch "${@:2}" --subresource=status --patch '{"status": {"conditions": [{"type": "'"$1"'", "$patch": "delete"}]}}' >/dev/null; then
    echo "removed the condition $1 from $2"
  elif ! is_gone "${@:2}"; then
    complain "cannot remove the condition $1 from $2"
  fi
}

# remove_taint KEY
remove_taint() {
  local key=$1 tainted node
  tainted=$(kubectl get nodes --output go-template='{{range $node := .items}}{{range .spec.taints}}
    {{- if eq .key "'"$key"'"}}{{$node.metadata.name}} {{end}}{{end}}{{end}}')
  for node in $tainted; do
    if retry untaint "$node" "$key"; then
      echo "removed the taint $key from node/$node"
    else
      complain "cannot remove the taint $key from node/$node"
    fi
  done
}

# untaint NODE KEY: `kubectl taint` writes the whole list, and could undo another's change to it.
untaint() {
  local key=$2 index
  index=$(kubectl get node "$1" --ignore-not-found --output go-template='{{range $i, $t := .spec.taints}}{{if eq .key "'"$key"'"}}{{$i}} {{end}}{{end}}') || return
  [[ -n $index ]] || return 0
  local path=/spec/taints/${index%% *}
  kubectl patch node "$1" --type=json >/dev/null \
    --patch "[{\"op\": \"test\", \"path\": \"$path/key\", \"value\": \"$key\"}, {\"op\": \"remove\", \"path\": \"$path\"}]"
}

# Helm forgets what a hook has made, so a release that failed leaves these policies.
remove_stopgaps() {
  local policies policy
  policies=$(kubectl get validatingadmissionpolicybindings,validatingadmissionpolicies \
    --selector app.kubernetes.io/name=gpuwitness --output name 2>/dev/null) || return 0 # before 1.30 there are none
  for policy in $policies; do
    [[ $policy != *-stopgap ]] || remove "$policy"
  done
}

remove_pod_conditions() {
  local marked namespace pod type
  marked=$(kubectl get pods --all-namespaces --output go-template='{{range $pod := .items}}{{range .status.conditions}}
    {{- if eq .type'"$(printf ' "%s"' "${POD_CONDITIONS[@]}")"'}}{{$pod.metadata.namespace}} {{$pod.metadata.name}} {{.type}}{{"\n"}}{{end}}{{end}}{{end}}')
  while read -r namespace pod type; do
    [[ -z $pod ]] || remove_condition "$type" "pod/$pod" --namespace "$namespace"
  done <<<"$marked"
}

# remove KIND FLAG...: deletes objects, and names them.
remove() { kubectl delete "$@" --ignore-not-found --output name | sed -n 's|^[a-z][^ ]*$|removed &|p'; }

# The Jobs go first, since a reset must not meet a GPU that is back in service.
remove_repairs() {
  local labelled node
  remove jobs --all-namespaces --selector "$REPAIR_LABEL" --cascade=foreground --timeout "${timeout}s" ||
    complain "a repair's Job is still stopping. If its node is dead, delete its pod with --force"
  if [[ $(kubectl api-resources --api-group resource.k8s.io --output name 2>/dev/null) == *devicetaintrules* ]]; then
    remove devicetaintrules --selector gpuwitness.io/repair-of
  fi
  labelled=$(kubectl get nodes --selector "$REPAIR_LABEL" --output name)
  for node in $labelled; do
    if kubectl label "$node" "$REPAIR_LABEL-" >/dev/null; then
      echo "removed the label $REPAIR_LABEL from $node"
    elif ! is_gone "$node"; then
      complain "cannot remove the label $REPAIR_LABEL from $node"
    fi
  done
}

# A later install would otherwise go on with a repair whose GPU has been in use since.
forget_open_repairs() {
  local open name
  open=$(kubectl get gpuincidents.gpuwitness.io --output go-template='{{range $incident := .items}}{{with .status}}{{with .repair}}
    {{- if ne (or .step "Done") "Done"}}{{$incident.metadata.name}} {{end}}{{end}}{{end}}{{end}}')
  for name in $open; do
    kubectl patch "gpuincidents.gpuwitness.io/$name" --subresource=status --type=merge --patch '{"status": {"repair": null}}' >/dev/null ||
      complain "cannot end the repair of gpuincident/$name"
  done
}

settle_incidents() {
  if is_gone "$DEFINITION"; then
    return
  elif $delete_incidents; then
    remove "$DEFINITION"
  else
    forget_open_repairs
    echo "kept the GPUIncident objects, which --delete-incidents removes"
  fi
}

# sweeper NODE: a pod that removes the agent's own files, and then the directory if
# that is empty. So a mistaken --state-dir does no harm.
sweeper() {
  cat <<YAML
---
apiVersion: v1
kind: Pod
metadata: {generateName: sweep-}
spec:
  nodeName: "$1"
  restartPolicy: Never
  hostNetwork: true # a broken node may have no pod network
  automountServiceAccountToken: false
  tolerations: [{operator: Exists}]
  containers:
    - name: sweep
      image: "$image"
      command: [sh, -c, 'cd /parent; [ ! -e "\$0" ] || { (cd "./\$0" && rm -f journal.db* release.json* restarts.json* admin.sock) && rmdir "./\$0"; }', "${state_dir##*/}"]
      securityContext: {runAsUser: 0, seLinuxOptions: {type: spc_t}}
      volumeMounts: [{name: parent, mountPath: /parent}]
  volumes: [{name: parent, hostPath: {path: "${state_dir%/*}"}}]
YAML
}

# nodes_in_phase SELECTOR
nodes_in_phase() {
  kubectl get pods --namespace "$scratch" --field-selector "$1" --output 'jsonpath={.items[*].spec.nodeName}'
}

sweepers_are_done() { [[ -z $(nodes_in_phase status.phase!=Succeeded,status.phase!=Failed) ]]; }

remove_state() {
  local node left
  scratch=$(kubectl create --filename - --output 'jsonpath={.metadata.name}' <<<'{"apiVersion": "v1", "kind": "Namespace",
    "metadata": {"generateName": "gpuwitness-uninstall-", "labels": {"pod-security.kubernetes.io/enforce": "privileged"}}}')
  # Without --force, a pod on a dead node would keep the namespace for ever.
  trap 'kubectl delete pods --namespace "$scratch" --all --force &>/dev/null; kubectl delete namespace "$scratch" --wait=false >/dev/null' EXIT
  retry kubectl get --namespace "$scratch" serviceaccount/default &>/dev/null || die "namespace $scratch got no service account"
  for node; do sweeper "$node"; done | kubectl create --namespace "$scratch" --filename - >/dev/null
  retry sweepers_are_done || true # the next line names the rest
  left=$(nodes_in_phase status.phase!=Succeeded)
  [[ -z $left ]] || die "$state_dir is still on: $left. Check that they are up, that they can pull $image (see --image)," \
    "and that the directory holds only the agent's files. Then run: $0 --image $image --state-dir $state_dir $left"
  echo "removed $state_dir from: $*"
}

parse "$@"
command -v kubectl >/dev/null || die "kubectl is not on PATH"
((${#nodes[@]} == 0)) || kubectl get nodes "${nodes[@]}" >/dev/null
await_no_agents

remove_repairs
for key in "${TAINTS[@]}"; do remove_taint "$key"; done
for label in gpuwitness.io/{remedy-slot,degraded-slot,eviction-turn}; do
  remove leases --all-namespaces --selector "$label"
done
remove leases --all-namespaces --field-selector metadata.name=gpuwitness-controller
settle_incidents
remove_stopgaps
remove_pod_conditions
conditions=$(list_node_conditions)
while read -r node type; do
  [[ -n $node ]] || continue
  remove_condition "$type" "node/$node"
  [[ " ${nodes[*]:-} " == *" $node "* ]] || nodes+=("$node")
done <<<"$conditions"
if ! $keep_state && ((${#nodes[@]})); then remove_state "${nodes[@]}"; fi
((status)) || echo "no taint, condition or Lease of gpuwitness is left"
exit $status
