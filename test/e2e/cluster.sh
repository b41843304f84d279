#!/usr/bin/env bash
# A real single-node Kubernetes inside private network, mount, PID, IPC, UTS
# and cgroup namespaces. Needs root, Debian and cgroup v1: see CONTRIBUTING.md.
set -euo pipefail

export E2E_STATE=${E2E_STATE:-/var/tmp/gpuwitness-e2e}
export E2E_TOOLS=${E2E_TOOLS:-/opt/gpuwitness-e2e}
E2E_STATE=$(realpath -m "$E2E_STATE")
E2E_TOOLS=$(realpath -m "$E2E_TOOLS")

SELF=$(realpath "${BASH_SOURCE[0]}")
NODE=gpu-node
NODE_IP=10.99.0.1
POD_CIDR=10.99.1.0/24
SERVICE_CIDR=10.99.2.0/24
API_SERVICE_IP=10.99.2.1
PKI=$E2E_STATE/pki
CONF=$E2E_STATE/conf
SEARCH_PATH=$E2E_TOOLS/bin:$PATH:/usr/sbin:/sbin

CONDA_PACKAGES=(kubernetes-server=1.34.3 kubernetes-node=1.34.3
  kubernetes-client=1.34.3 etcd kubernetes-helm=4)
# Unpacked into E2E_TOOLS, so they cannot clash with the machine's own runtime.
UNPACKED_DEBS=(containerd runc containernetworking-plugins busybox-static catatonit prometheus)
# Debian's Alertmanager starts only where it is installed.
SYSTEM_DEBS=(buildah curl gcc git iproute2 iptables libc6-dev libseccomp2 make openssl
  prometheus-alertmanager util-linux)

die() { echo "cluster: $*" >&2; exit 1; }

usage() {
  cat >&2 <<USAGE
usage: cluster.sh install          fetch Kubernetes, containerd, buildah, Helm and Prometheus
       cluster.sh check            say why the cluster cannot run here, if so
       cluster.sh up | down        start a fresh cluster; stop it, keeping its logs
       cluster.sh up-control-plane start one with no node, which needs no cgroups
       cluster.sh load ARCHIVE...  import images; pods need pause:e2e
       cluster.sh exec CMD...      run a command on the node, with kubectl set up
       cluster.sh restart-kubelet  pods keep running; any flags last until the next restart
       cluster.sh restart-containerd  pods keep running
USAGE
  exit 2
}

# wait_for SECONDS WHAT CMD...
wait_for() {
  local deadline=$((SECONDS + $1)) what=$2
  shift 2
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < deadline)) || die "timed out waiting for $what; logs: $E2E_STATE/log"
    sleep 0.3
  done
}

# ---------------------------------------------------------------- install

missing_debs() {
  local name
  for name in "${SYSTEM_DEBS[@]}"; do
    [[ $(dpkg-query -Wf '${db:Status-Status}' "$name" 2>/dev/null) == installed ]] || echo "$name"
  done
}

wanted_tools() { echo "${CONDA_PACKAGES[*]} ${UNPACKED_DEBS[*]}"; }

have_tools() { [[ $(cat "$E2E_TOOLS/installed" 2>/dev/null) == "$(wanted_tools)" ]]; }

cmd_install() {
  local missing
  command -v apt-get >/dev/null || die "install needs Debian's apt-get"
  mapfile -t missing < <(missing_debs)
  if ((${#missing[@]})) || ! have_tools; then apt-get update -qq; fi
  if ((${#missing[@]})); then
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}"
  fi
  have_tools || fetch_tools
}

fetch_tools() {
  local name
  command -v micromamba >/dev/null || die "Kubernetes comes from conda-forge: put micromamba on PATH"
  rm -rf "$E2E_TOOLS"/{installed,conda,debian}
  mkdir -p "$E2E_TOOLS/bin" "$E2E_TOOLS/debian"
  micromamba create -q -y -p "$E2E_TOOLS/conda" --override-channels -c conda-forge "${CONDA_PACKAGES[@]}"
  (
    cd "$E2E_TOOLS/debian"
    apt-get download -qq -o APT::Sandbox::User=root "${UNPACKED_DEBS[@]}"
    for name in ./*.deb; do dpkg-deb -x "$name" . && rm "$name"; done
  )
  for name in etcd helm kubectl kubelet kube-{apiserver,controller-manager,scheduler,proxy}; do
    ln -sf "../conda/bin/$name" "$E2E_TOOLS/bin/"
  done
  for name in bin/busybox usr/sbin/runc usr/bin/{catatonit,containerd,containerd-shim-runc-v2,ctr} \
    usr/bin/{prometheus,promtool}; do
    ln -sf "../debian/$name" "$E2E_TOOLS/bin/"
  done
  wanted_tools >"$E2E_TOOLS/installed"
}

# ---------------------------------------------------------------- namespaces

# Prints the PID of the cluster's init. The marker in its environment guards
# against a stale file whose PID now belongs to another process.
init_pid() {
  local pid
  pid=$(cat "$E2E_STATE/init.pid" 2>/dev/null) &&
    grep -qzxF "E2E_INIT=$E2E_STATE" "/proc/$pid/environ" 2>/dev/null &&
    echo "$pid"
}

on_node() { grep -qzxF "E2E_INIT=$E2E_STATE" /proc/1/environ 2>/dev/null; }

require_up() { init_pid >/dev/null || die "not up; run: $SELF up"; }

# The cluster's cgroups are children of the caller's, so the caller's limits hold.
make_cgroups() {
  local controller path dir
  while IFS=: read -r _ controller path; do
    [[ -n $controller ]] || continue
    path=/sys/fs/cgroup/${controller#name=}${path%/}
    [[ -d $path ]] || continue
    dir=$path/gpuwitness-e2e-$$
    echo "$controller $dir" >>"$E2E_STATE/cgroups"
    mkdir "$dir"
    if [[ $controller == cpuset ]]; then
      cat "$path/cpuset.cpus" >"$dir/cpuset.cpus"
      cat "$path/cpuset.mems" >"$dir/cpuset.mems"
    fi
  done </proc/self/cgroup
}

join_cgroups() {
  local dir
  while read -r _ dir; do echo "$BASHPID" >"$dir/cgroup.procs"; done <"$E2E_STATE/cgroups"
}

remove_cgroups() {
  local dir
  while read -r _ dir; do
    [[ ! -d $dir ]] || find "$dir" -depth -type d -delete || return 1
  done <"$E2E_STATE/cgroups"
}

cmd_exec() {
  (($#)) || usage
  require_up
  join_cgroups
  exec nsenter --target "$(init_pid)" --net --mount --pid --ipc --uts --cgroup \
    env --chdir="$PWD" PATH="$SEARCH_PATH" KUBECONFIG="$CONF/admin.kubeconfig" \
    KUBECACHEDIR="$E2E_STATE/kube-cache" CONTAINERD_NAMESPACE=k8s.io \
    NO_PROXY='*' no_proxy='*' "$@"
}

inside() { (cmd_exec "$@"); }

# Runs as PID 1 of the new namespaces: builds the node's view, then idles.
stage_init() {
  local pid controller dir setting
  [[ $$ == 1 ]] || die "internal verb"
  read -r pid _ </proc/self/stat # /proc is still the machine's here
  mount -t proc proc /proc
  mount -t sysfs sysfs /sys
  mount -t tmpfs tmpfs /run
  mount --bind "$E2E_STATE/var-lib" /var/lib
  mount --bind "$E2E_STATE/log" /var/log
  mount --bind /dev/null /dev/kmsg # keeps the node away from the machine's kernel log
  echo "$NODE" >/proc/sys/kernel/hostname # private to the UTS namespace

  mount -t tmpfs tmpfs /sys/fs/cgroup
  while read -r controller _; do
    dir=/sys/fs/cgroup/${controller#name=}
    mkdir "$dir"
    mount -t cgroup -o "${controller/#name=/none,name=}" cgroup "$dir"
  done <"$E2E_STATE/cgroups"

  # The kubelet insists on these machine-wide sysctls: show it stand-in files.
  for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 \
    kernel/panic_on_oops=1 kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    dir=/run/sysctl/${setting%=*}
    mkdir -p "${dir%/*}"
    echo "${setting#*=}" >"$dir"
    mount --bind "$dir" "/proc/sys/${setting%=*}"
  done
  mount --make-rshared /

  # No link leaves this network namespace, and there is no default route.
  ip link set lo up
  ip link add node0 type bridge
  ip address add "$NODE_IP/24" dev node0
  ip link set node0 up
  ip route add "$SERVICE_CIDR" dev node0 src "$NODE_IP"

  echo "$pid" >"$E2E_STATE/init.pid"
  exec catatonit -P
}

# ---------------------------------------------------------------- configuration

# issue NAME SUBJECT: a certificate signed by the cluster's CA, and its kubeconfig.
issue() {
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 365 \
    -CA "$PKI/ca.crt" -CAkey "$PKI/ca.key" -subj "$2" \
    -addext basicConstraints=CA:FALSE \
    -addext "subjectAltName=IP:$NODE_IP,IP:$API_SERVICE_IP,IP:127.0.0.1,DNS:$NODE,DNS:kubernetes.default.svc" \
    -keyout "$PKI/$1.key" -out "$PKI/$1.crt"
  cat >"$CONF/$1.kubeconfig" <<YAML
apiVersion: v1
kind: Config
current-context: e2e
contexts: [{name: e2e, context: {cluster: e2e, user: $1}}]
clusters: [{name: e2e, cluster: {server: "https://$NODE_IP:6443", certificate-authority: "$PKI/ca.crt"}}]
users: [{name: $1, user: {client-certificate: "$PKI/$1.crt", client-key: "$PKI/$1.key"}}]
YAML
}

write_pki() {
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 365 \
    -subj /CN=e2e-ca -keyout "$PKI/ca.key" -out "$PKI/ca.crt"
  openssl ecparam -name prime256v1 -genkey -noout -out "$PKI/tokens.key"
  issue admin /O=system:masters/CN=admin
  issue apiserver /O=system:masters/CN=kube-apiserver
  issue controller-manager /CN=system:kube-controller-manager
  issue scheduler /CN=system:kube-scheduler
  issue proxy /CN=system:kube-proxy
  issue kubelet "/O=system:nodes/CN=system:node:$NODE"
}

write_node_config() {
  cat >"$CONF/containerd.toml" <<TOML
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "pause:e2e"
  disable_apparmor = true
  restrict_oom_score_adj = true # works without CAP_SYS_RESOURCE
[plugins."io.containerd.grpc.v1.cri".cni]
  bin_dir = "$E2E_TOOLS/debian/usr/lib/cni"
  conf_dir = "$CONF/cni"
TOML

  cat >"$CONF/cni/e2e.conflist" <<JSON
{"cniVersion": "1.0.0", "name": "e2e", "plugins": [
  {"type": "ptp", "ipam": {"type": "host-local", "subnet": "$POD_CIDR", "routes": [{"dst": "0.0.0.0/0"}]}},
  {"type": "portmap", "capabilities": {"portMappings": true}}
]}
JSON

  cat >"$CONF/kubelet.yaml" <<YAML
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {x509: {clientCAFile: "$PKI/ca.crt"}}
tlsCertFile: "$PKI/kubelet.crt"
tlsPrivateKeyFile: "$PKI/kubelet.key"
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupDriver: cgroupfs
failCgroupV1: false
# Tests wait for the Node to show a device plugin's GPUs.
nodeStatusUpdateFrequency: 1s
failSwapOn: false
protectKernelDefaults: true
oomScoreAdj: $(cat /proc/self/oom_score_adj)
maxOpenFiles: $(ulimit -Hn)
resolvConf: ""
# Nothing serves DNS here; naming an address avoids a warning Event per pod.
clusterDNS: [$NODE_IP]
volumePluginDir: /var/lib/kubelet/volume-plugins
# Images cannot be pulled again, and the disk is shared with the machine.
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 100Mi}
YAML
}

# ---------------------------------------------------------------- daemons

# daemon NAME ARG...: starts a program in the background, inside the cluster.
daemon() {
  setsid "$@" </dev/null >>"/var/log/$1.log" 2>&1 &
  echo $! >"/run/$1.pid"
}

# The kubelet's garbage collector counts a container that is created but not yet
# started as dead. With room for one, it would then delete the run that just ended,
# and its termination message with it.
start_kubelet() {
  daemon kubelet --config="$CONF/kubelet.yaml" --kubeconfig="$CONF/kubelet.kubeconfig" \
    --hostname-override="$NODE" --node-ip="$NODE_IP" --maximum-dead-containers-per-container=2 "$@"
}

stage_control_plane() {
  daemon etcd --data-dir /run/etcd --logger zap
  # Pod Security admission is on by default.
  daemon kube-apiserver --etcd-servers=http://127.0.0.1:2379 \
    --advertise-address="$NODE_IP" --service-cluster-ip-range="$SERVICE_CIDR" \
    --authorization-mode=Node,RBAC --enable-admission-plugins=NodeRestriction --allow-privileged \
    --feature-gates=MutatingAdmissionPolicy=true,DRADeviceTaints=true \
    --runtime-config=admissionregistration.k8s.io/v1beta1=true,resource.k8s.io/v1alpha3=true \
    --client-ca-file="$PKI/ca.crt" \
    --tls-cert-file="$PKI/apiserver.crt" --tls-private-key-file="$PKI/apiserver.key" \
    --kubelet-client-certificate="$PKI/apiserver.crt" --kubelet-client-key="$PKI/apiserver.key" \
    --kubelet-certificate-authority="$PKI/ca.crt" --kubelet-preferred-address-types=InternalIP \
    --service-account-issuer=https://kubernetes.default.svc \
    --service-account-key-file="$PKI/tokens.key" --service-account-signing-key-file="$PKI/tokens.key"
  wait_for 120 "the API server" kubectl get --raw /readyz
  daemon kube-controller-manager --kubeconfig="$CONF/controller-manager.kubeconfig" \
    --leader-elect=false --secure-port=0 --use-service-account-credentials \
    --root-ca-file="$PKI/ca.crt" --service-account-private-key-file="$PKI/tokens.key" \
    --flex-volume-plugin-dir=/var/lib/kubelet/volume-plugins
  daemon kube-scheduler --kubeconfig="$CONF/scheduler.kubeconfig" \
    --leader-elect=false --secure-port=0 --feature-gates=DRADeviceTaints=true
  wait_for 120 "the default service account" kubectl get serviceaccount/default configmap/kube-root-ca.crt
}

start_containerd() {
  daemon containerd --config "$CONF/containerd.toml"
  wait_for 30 containerd ctr version
}

stage_node() {
  start_containerd
  start_kubelet
  wait_for 120 "the node to register" kubectl get node "$NODE"
  # The zeros keep kube-proxy away from the machine's conntrack settings.
  daemon kube-proxy --kubeconfig="$CONF/proxy.kubeconfig" --hostname-override="$NODE" \
    --cluster-cidr="$POD_CIDR" --oom-score-adj="$(cat /proc/self/oom_score_adj)" \
    --iptables-localhost-nodeports=false --conntrack-max-per-core=0 \
    --conntrack-tcp-timeout-established=0 --conntrack-tcp-timeout-close-wait=0
  wait_for 120 "the node to be schedulable" node_schedulable
  wait_for 60 "the API's Service address" kubectl --server="https://$API_SERVICE_IP" \
    --request-timeout=2s get --raw /readyz
}

node_schedulable() {
  [[ $(kubectl get node "$NODE" -o jsonpath='{.status.conditions[?(@.type=="Ready")].status}{.spec.taints}') == True ]]
}

gone() { ! kill -0 "$1"; }

stop_daemon() {
  local pid
  pid=$(cat "/run/$1.pid")
  kill "$pid" 2>/dev/null || true
  wait_for 30 "$1 to stop" gone "$pid"
}

restart_containerd() {
  stop_daemon containerd
  start_containerd
}

restart_kubelet() {
  stop_daemon kubelet
  start_kubelet "$@"
  wait_for 60 "the kubelet" kubectl get --raw "/api/v1/nodes/$NODE/proxy/healthz"
}

cmd_load() {
  local archive
  (($#)) || usage
  for archive; do inside ctr images import - <"$archive" >/dev/null; done
}

# ---------------------------------------------------------------- up and down

cmd_check() {
  [[ -d /sys/fs/cgroup/memory ]] ||
    die "this machine has cgroup v2 alone, and the cluster nests its cgroups under v1; use a cgroup v1 or hybrid machine"
  check_control_plane
}

check_control_plane() {
  local path
  unshare --net --mount --pid --cgroup --fork true 2>/dev/null ||
    die "cannot create namespaces; run on a machine or in a privileged container"
  for path in "$SELF" "$E2E_STATE" "$E2E_TOOLS"; do
    [[ ! $path =~ ^/(run|var/lib|var/log)/ ]] ||
      die "the node has its own /run, /var/lib and /var/log, which would hide $path; move it"
  done
  if [[ -n $(missing_debs) ]] || ! have_tools; then die "tools are missing; run: $SELF install"; fi
}

make_state() {
  if init_pid >/dev/null; then die "already up; if nobody is using it, run: $SELF down"; fi
  cmd_down
  if [[ -f $E2E_STATE/is-cluster-state ]]; then
    find "$E2E_STATE" -xdev -mindepth 1 -delete
  elif [[ -n $(ls -A "$E2E_STATE" 2>/dev/null) ]]; then
    die "$E2E_STATE is not empty and is not a cluster's state directory"
  fi
  umask 022
  mkdir -p "$PKI" "$CONF/cni" "$E2E_STATE/log" "$E2E_STATE/var-lib/kubelet"
  chmod 700 "$E2E_STATE"
  touch "$E2E_STATE"/{is-cluster-state,cgroups}

  trap 'echo "cluster: up failed; logs: $E2E_STATE/log" >&2; cmd_down' EXIT
  write_pki 2>"$E2E_STATE/log/pki.log"
}

start_control_plane() {
  (
    join_cgroups
    cd /
    PATH=$SEARCH_PATH E2E_INIT=$E2E_STATE exec setsid --fork \
      unshare --net --mount --pid --ipc --uts --cgroup --fork bash "$SELF" _stage init
  ) </dev/null >"$E2E_STATE/log/init.log" 2>&1
  wait_for 15 "the namespaces" init_pid
  inside bash "$SELF" _stage control_plane
}

cmd_up_control_plane() {
  check_control_plane
  make_state
  start_control_plane
  trap - EXIT
  echo "cluster: the control plane is ready at $NODE_IP after $SECONDS s"
}

cmd_up() {
  cmd_check
  make_state
  write_node_config
  make_cgroups
  start_control_plane
  inside bash "$SELF" _stage node
  trap - EXIT
  echo "cluster: node $NODE is ready at $NODE_IP after $SECONDS s"
}

# Killing a PID namespace's init kills all of its processes. The cluster's mounts
# and network namespaces go with them; only the cgroups need removing.
cmd_down() {
  local pid
  if pid=$(init_pid); then kill -KILL "$pid"; fi
  [[ -f $E2E_STATE/is-cluster-state ]] || return 0
  if [[ -f $E2E_STATE/cgroups ]]; then
    wait_for 60 "the cluster's cgroups to empty" remove_cgroups
  fi
  rm -rf "$E2E_STATE"/{init.pid,cgroups,var-lib,pki,conf,kube-cache}
}

(($#)) || usage
((EUID == 0)) || die "must run as root: the kubelet and containerd create namespaces, mounts and cgroups"
verb=$1
shift
case $verb in
  install | check | up | down | exec | load) "cmd_$verb" "$@" ;;
  up-control-plane) cmd_up_control_plane ;;
  restart-kubelet | restart-containerd)
    if on_node; then "${verb/-/_}" "$@"; else cmd_exec bash "$SELF" "$verb" "$@"; fi
    ;;
  _stage)
    [[ $1 == init ]] || on_node || die "internal verb"
    cd /
    "stage_$1"
    ;;
  *) usage ;;
esac
