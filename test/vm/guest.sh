#!/usr/bin/env bash
# A Kubernetes node on a real kernel: Debian with systemd and cgroup v2 alone, under
# QEMU's software emulation. The control plane is that of ../e2e/cluster.sh, and
# QEMU runs in its namespaces, so the guest has no route out and ends with it.
set -euo pipefail

VM_STATE=$(realpath -m "${VM_STATE:-/var/tmp/gpuwitness-vm}")
VM_TOOLS=$(realpath -m "${VM_TOOLS:-/opt/gpuwitness-vm}")
export VM_STATE VM_TOOLS E2E_STATE=$VM_STATE

SELF=$(realpath "${BASH_SOURCE[0]}")
HERE=$(dirname "$SELF")
CLUSTER=$HERE/../e2e/cluster.sh
GUEST=$VM_STATE/guest
CONSOLE=$VM_STATE/log/console.log

# The files under root/ name some of these too.
NODE=guest
NODE_IP=10.99.0.2
API_SERVER=10.99.0.1:6443
API_SERVICE_IP=10.99.2.1
SOCKS_PORT=1080

GPU_BUSES=(19 3b 4c 5d) # simnode's first four
# Fixed addresses let QEMU reuse translated code, and coarse timers calm Go's runtime.
FOR_SPEED=(norandmaps highres=off nohz=off preempt=none mitigations=off init_on_alloc=0 apparmor=0 audit=0
  cryptomgr.notests tsc=reliable)
# On a busy machine the guest is not run for seconds at a time, which is no fault of its own.
FOR_PATIENCE=(no_timer_check nowatchdog systemd.service_watchdogs=0)
# Each would add a second or so to a boot.
UNUSED_UNITS=(getty.target timers.target e2scrub_reap modprobe@.service kmod-static-nodes
  systemd-{binfmt,logind,random-seed,remount-fs,sysusers,tmpfiles-setup-dev,update-utmp,update-utmp-runlevel}
  {dev-hugepages,dev-mqueue,sys-kernel-config,sys-kernel-debug,sys-kernel-tracing}.mount)

die() { echo "vm: $*" >&2; exit 1; }

usage() {
  cat >&2 <<USAGE
usage: guest.sh up DIR            boot a fresh guest, with DIR/simnode and the images DIR/*.tar
       guest.sh down              stop it and its control plane, keeping their logs
       guest.sh exec CMD...       run a command in the guest
       guest.sh beside CMD...     run one on the guest's network, with kubectl set up
       guest.sh monitor WORD...   give QEMU's monitor a command
       guest.sh reboot            reboot the guest, which keeps its disk
USAGE
  exit 2
}

# wait_for SECONDS WHAT CMD...
wait_for() {
  local deadline=$((SECONDS + $1)) what=$2
  shift 2
  until "$@" </dev/null >/dev/null 2>&1; do
    ((SECONDS < deadline)) || die "timed out waiting for $what; logs: $VM_STATE/log"
    sleep 0.5
  done
}

# ---------------------------------------------------------------- the disk

add_credentials() {
  local root=$1 pki=$VM_STATE/pki
  ssh-keygen -q -t ed25519 -N '' -C "$NODE" -f "$GUEST/key"
  install -D -m 600 "$GUEST/key.pub" "$root/root/.ssh/authorized_keys"
  cp "$pki/ca.crt" "$root/etc/kubernetes/"
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 365 \
    -CA "$pki/ca.crt" -CAkey "$pki/ca.key" -subj "/O=system:nodes/CN=system:node:$NODE" \
    -addext basicConstraints=CA:FALSE -addext "subjectAltName=IP:$NODE_IP" \
    -keyout "$root/etc/kubernetes/kubelet.key" -out "$root/etc/kubernetes/kubelet.crt" 2>>/var/log/pki.log
}

# Unpacking an image in the guest takes half a minute, so a containerd here fills its store.
add_images() {
  local root=$1 archive pid socket=/run/unpack/containerd.sock
  shift
  containerd --config <(echo 'version = 2
    disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]') \
    --root "$root/var/lib/containerd" --state /run/unpack --address "$socket" >/var/log/containerd.log 2>&1 &
  pid=$!
  wait_for 120 containerd ctr --address "$socket" version
  for archive; do ctr --address "$socket" images import "$archive" >/dev/null; done
  kill "$pid"
  wait "$pid"
}

make_disk() {
  local built=$1 root=$GUEST/root
  cp -a "$VM_TOOLS/root" "$root"
  cp -rT --no-preserve=mode "$HERE/root" "$root"
  : >"$root/etc/resolv.conf"
  chroot "$root" usermod --shell /bin/sh root # it starts sooner than bash
  install "$(command -v kubelet)" "$built/simnode" "$root/usr/local/bin/"
  "$built/simnode" init --dir "$root/opt/simnode" --gpus 1 --log file
  add_credentials "$root"
  add_images "$root" "$built"/*.tar
  chroot "$root" systemctl -q --root=/ enable network containerd kubelet device-plugin
  chroot "$root" systemctl -q --root=/ mask "${UNUSED_UNITS[@]}"
  mke2fs -q -t ext4 -d "$root" "$GUEST/disk" 8G >/dev/null
  rm -rf --one-file-system "$root"
}

# ---------------------------------------------------------------- QEMU

start_qemu() {
  local gpus=() i
  # Each stand-in for a GPU sits behind a root port, on a root complex of its own.
  for i in "${!GPU_BUSES[@]}"; do
    gpus+=(-device "pxb-pcie,id=root$i,bus=pcie.0,bus_nr=$((16#${GPU_BUSES[i]} - 1))"
      -device "pcie-root-port,id=port$i,bus=root$i,chassis=$((i + 1))"
      -device "virtio-rng-pci,id=gpu$i,bus=port$i,aer=on")
  done
  qemu-system-x86_64 -nodefaults -display none -daemonize \
    -serial "file:$CONSOLE" -monitor "unix:$GUEST/monitor,server,nowait" \
    -machine q35 -accel tcg -cpu Nehalem -smp 1 -m 2G \
    -global ICH9-LPC.acpi-pci-hotplug-with-bridge-support=off \
    -kernel "$VM_TOOLS/vmlinuz" -initrd "$VM_TOOLS/initramfs" \
    -append "console=ttyS0 loglevel=3 cgroup_no_v1=all ${FOR_SPEED[*]} ${FOR_PATIENCE[*]}" \
    -drive "file=$GUEST/disk,format=raw,if=none,id=disk,cache=unsafe" \
    -device virtio-blk-pci,bus=pcie.0,drive=disk \
    -netdev tap,id=net,ifname=guest0,script=no,downscript=no \
    -device virtio-net-pci,bus=pcie.0,netdev=net,romfile= \
    "${gpus[@]}"
  ip link set guest0 up master node0
  # This is all that the agent needs of kube-proxy.
  iptables -t nat -A PREROUTING -d "$API_SERVICE_IP" -p tcp --dport 443 -j DNAT --to-destination "$API_SERVER"
}

# The first two lines are QEMU's banner and its echo of the command.
cmd_monitor() {
  (($#)) || usage
  echo "$*" | socat -t 10 - "UNIX-CONNECT:$GUEST/monitor" | tr -d '\r' | sed '1,2d; /^(qemu)/d'
}

# ---------------------------------------------------------------- ssh

guest_ssh() {
  ssh -F /dev/null -i "$GUEST/key" -S "$GUEST/ssh" -o BatchMode=yes -o LogLevel=error \
    -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null "root@$NODE_IP" "$@"
}

# One connection carries every command, and a SOCKS proxy through which the
# tests reach the agent as callers on the node.
connect() { guest_ssh -M -f -N -D "127.0.0.1:$SOCKS_PORT" -o ExitOnForwardFailure=yes -o ConnectTimeout=60; }

# quote WORD...: for sh, which does not know bash's way of quoting a newline.
quote() { printf "'%s' " "${@//\'/\'\\\'\'}"; }

cmd_exec() {
  (($#)) || usage
  guest_ssh -- "$(quote "$@")"
}

cmd_reboot() {
  local before
  before=$(cmd_exec cat /proc/sys/kernel/random/boot_id)
  cmd_exec systemctl reboot || true # the connection may end first
  guest_ssh -O exit 2>/dev/null || true
  wait_for 600 "the reboot" booted_since "$before"
  wait_for 120 "the guest" connect
}

booted_since() {
  local now
  now=$(guest_ssh -o ConnectTimeout=20 -o ServerAliveInterval=10 cat /proc/sys/kernel/random/boot_id) && [[ $now != "$1" ]]
}

# ---------------------------------------------------------------- up and down

node_schedulable() {
  [[ $(kubectl get node "$NODE" -o jsonpath='{.status.conditions[?(@.type=="Ready")].status}{.spec.taints}') == True ]]
}

cmd_boot() {
  umask 022
  mkdir "$GUEST"
  make_disk "$1"
  echo "vm: the disk is made after $SECONDS s"
  start_qemu
  wait_for 600 "the guest" connect
  echo "vm: the guest answers after $SECONDS s"
  wait_for 600 "the node" node_schedulable
  echo "vm: node $NODE is ready after $SECONDS s"
}

cmd_up() {
  (($# == 1)) || usage
  "$HERE/install.sh" --check
  "$CLUSTER" up-control-plane
  trap 'echo "vm: up failed; logs: $VM_STATE/log" >&2; cmd_down' EXIT
  "$SELF" _boot "$(realpath "$1")"
  trap - EXIT
}

cmd_down() {
  "$CLUSTER" down
  if [[ -f $VM_STATE/is-cluster-state ]]; then rm -rf --one-file-system "$GUEST"; fi
}

(($#)) || usage
((EUID == 0)) || die "must run as root: the guest's network is a namespace"
case $1 in
  up | down) "cmd_$1" "${@:2}" ;;
  beside) exec "$CLUSTER" exec "${@:2}" ;;
  exec | monitor | reboot | _boot)
    # Outside the namespaces, the guest's address could be somebody else's.
    grep -qzxF "E2E_INIT=$VM_STATE" /proc/1/environ 2>/dev/null || exec "$CLUSTER" exec "$SELF" "$@"
    "cmd_${1#_}" "${@:2}"
    ;;
  *) usage ;;
esac
