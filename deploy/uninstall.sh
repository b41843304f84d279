#!/usr/bin/env bash
# Removes what the agents left behind, once they are gone. Needs only kubectl, and
# can be run again if it stops halfway.
set -euo pipefail

TAINT=gpuwitness.io/gpu-failed
POD_CONDITION=gpuwitness.io/GPUFault

image=busybox:1.37
state_dir=/var/lib/gpuwitness
keep_state=false
timeout=120
nodes=()

die() { echo "uninstall: $*" >&2; exit 1; }

usage() {
  cat <<USAGE
usage: uninstall.sh [flags] [NODE...]

Run it after \`helm uninstall\` or \`kubectl delete\`. In kubectl's current context, it
removes gpuwitness's taints, conditions and Leases, and the state directory of each
node that has its conditions, and of each NODE.

  --keep-state       leave the state directories, with each GPU's history
  --state-dir DIR    where they are (default $state_dir)
  --image IMAGE      an image with sh and rm, to remove them (default $image)
  --timeout SECONDS  how long to wait for pods (default $timeout)
USAGE
}

parse() {
  while (($#)); do
    case $1 in
      --*=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" && continue ;;
      --keep-state) keep_state=true ;;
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

# A running agent would put its conditions back.
await_no_agents() {
  local found deadline=$((SECONDS + timeout))
  local agents=(--all-namespaces --selector app.kubernetes.io/name=gpuwitness --output 'jsonpath={range .items[*]}{.metadata.namespace}/{.metadata.name} {end}')
  found=$(kubectl get daemonsets "${agents[@]}")
  [[ -z $found ]] || die "the DaemonSet ${found% } is still installed: first run helm uninstall, or kubectl delete"
  while found=$(kubectl get pods "${agents[@]}") || exit; [[ -n $found ]]; do
    ((SECONDS < deadline)) || die "agents are still stopping: ${found% }. If a pod's node is dead, delete the pod with --force"
    sleep 1
  done
}

# A repair condition may have any type, and another writer, so it goes by its reason.
# shellcheck disable=SC2016 # the variables are the template's
list_node_conditions() {
  kubectl get nodes --output go-template='{{range $node := .items}}{{range .status.conditions}}
    {{- $reason := or .reason "" -}}
    {{- if or (eq .type "GPUProblem" "GPUDevicePluginProblem") (eq $reason "GPUFailed" "NoGPUFailure") -}}
      {{$node.metadata.name}} {{.type}}{{"\n"}}
    {{- end}}{{end}}{{end}}'
}

# remove_condition TYPE OBJECT...: the patch merges by type, so the others stay.
remove_condition() {
  kubectl patch "${@:2}" --subresource=status --patch "{\"status\": {\"conditions\": [{\"type\": \"$1\", \"\$patch\": \"delete\"}]}}" >/dev/null
  echo "removed the condition $1 from $2"
}

# shellcheck disable=SC2016
remove_taints() {
  local tainted node
  tainted=$(kubectl get nodes --output go-template='{{range $node := .items}}{{range .spec.taints}}
    {{- if eq .key "'$TAINT'"}}{{$node.metadata.name}} {{end}}{{end}}{{end}}')
  for node in $tainted; do
    # Unlike `kubectl taint` on a stale copy, this cannot undo another's write.
    until untaint "$node"; do ((SECONDS < timeout * 2)) || die "cannot remove the taint from node $node"; sleep 1; done
    echo "removed the taint $TAINT from node/$node"
  done
}

# shellcheck disable=SC2016
untaint() {
  local index
  index=$(kubectl get node "$1" --output go-template='{{range $i, $t := .spec.taints}}{{if eq .key "'$TAINT'"}}{{$i}} {{end}}{{end}}') || return
  [[ -n $index ]] || return 0
  local path=/spec/taints/${index%% *}
  kubectl patch node "$1" --type=json >/dev/null \
    --patch "[{\"op\": \"test\", \"path\": \"$path/key\", \"value\": \"$TAINT\"}, {\"op\": \"remove\", \"path\": \"$path\"}]"
}

# shellcheck disable=SC2016
remove_pod_conditions() {
  local marked namespace pod
  marked=$(kubectl get pods --all-namespaces --output go-template='{{range $pod := .items}}{{range .status.conditions}}
    {{- if eq .type "'$POD_CONDITION'"}}{{$pod.metadata.namespace}} {{$pod.metadata.name}}{{"\n"}}{{end}}{{end}}{{end}}')
  while read -r namespace pod; do
    [[ -z $pod ]] || remove_condition "$POD_CONDITION" "pod/$pod" --namespace "$namespace"
  done <<<"$marked"
}

# sweeper NODE: a pod that removes the directory, if it is empty or an agent's.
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
      command: [sh, -c, 'cd /parent; [ ! -e "\$0" ] || rmdir "./\$0" 2>/dev/null || { ls "./\$0"/journal* && rm -r "./\$0"; }', "${state_dir##*/}"]
      securityContext: {runAsUser: 0, seLinuxOptions: {type: spc_t}}
      volumeMounts: [{name: parent, mountPath: /parent}]
  volumes: [{name: parent, hostPath: {path: "${state_dir%/*}"}}]
YAML
}

# nodes_in_phase SELECTOR
nodes_in_phase() {
  kubectl get pods --namespace "$scratch" --field-selector "$1" --output 'jsonpath={.items[*].spec.nodeName}'
}

remove_state() {
  local node left deadline=$((SECONDS + timeout))
  scratch=$(kubectl create --filename - --output 'jsonpath={.metadata.name}' <<<'{"apiVersion": "v1", "kind": "Namespace",
    "metadata": {"generateName": "gpuwitness-uninstall-", "labels": {"pod-security.kubernetes.io/enforce": "privileged"}}}')
  trap 'kubectl delete namespace "$scratch" --wait=false >/dev/null' EXIT
  kubectl wait --namespace "$scratch" serviceaccount/default --for=create --timeout="${timeout}s" >/dev/null
  for node; do sweeper "$node"; done | kubectl create --namespace "$scratch" --filename - >/dev/null
  while [[ -n $(nodes_in_phase status.phase!=Succeeded,status.phase!=Failed) ]] && ((SECONDS < deadline)); do sleep 1; done
  left=$(nodes_in_phase status.phase!=Succeeded)
  [[ -z $left ]] || die "$state_dir is still on: $left. Check that they are up, that they can pull $image (see --image)," \
    "and that the directory is an agent's. Then run: $0 --image $image --state-dir $state_dir $left"
  echo "removed $state_dir from: $*"
}

parse "$@"
command -v kubectl >/dev/null || die "kubectl is not on PATH"
((${#nodes[@]} == 0)) || kubectl get nodes "${nodes[@]}" >/dev/null
await_no_agents

remove_taints
kubectl delete leases --all-namespaces --selector gpuwitness.io/remedy-slot --ignore-not-found --output name
remove_pod_conditions
conditions=$(list_node_conditions)
while read -r node type; do
  [[ -n $node ]] || continue
  remove_condition "$type" "node/$node"
  [[ " ${nodes[*]:-} " == *" $node "* ]] || nodes+=("$node")
done <<<"$conditions"
if ! $keep_state && ((${#nodes[@]})); then remove_state "${nodes[@]}"; fi
