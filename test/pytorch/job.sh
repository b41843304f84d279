#!/bin/bash
# Runs train.py as four ranks, and writes each pod's log and exit code to OUT.
# A pod is a torchrun with an address and a host name of its own, on a network that reaches nothing else.
#
# Usage: job.sh PREFIX OUT PODS FAULT, where PREFIX is the environment that has PyTorch.
set -euo pipefail

if [[ -z ${IN_NAMESPACES:-} ]]; then
	IN_NAMESPACES=1 exec unshare --map-root-user --net --mount --pid --kill-child --mount-proc "$0" "$@"
fi
prefix=$1 out=$2 pods=$3 fault=$4
here=$(dirname "$(realpath "$0")")
export PATH=$PATH:/usr/sbin:/sbin

mount -t tmpfs tmpfs /run
ip link add pods type bridge
ip link set pods up
echo '127.0.0.1 localhost' >/run/hosts
for ((i = 0; i < pods; i++)); do
	echo "10.244.0.1$i train-$i" >>/run/hosts
	ip netns add "train-$i"
	ip link add "pod$i" type veth peer name eth0 netns "train-$i"
	ip link set "pod$i" master pods up
	ip -n "train-$i" address add "10.244.0.1$i/24" dev eth0
	ip -n "train-$i" link set eth0 up
	ip -n "train-$i" link set lo up
done
mount --bind /run/hosts /etc/hosts

run_pod() {
	local name=train-$1 code=0
	# shellcheck disable=SC2016 # the inner shell expands them
	ip netns exec "$name" unshare --uts sh -c 'hostname "$0" && exec "$@"' "$name" \
		"$prefix/bin/torchrun" --nnodes="$pods" --nproc-per-node=$((4 / pods)) --node-rank="$1" --master-addr=train-0 \
		"$here/train.py" "$fault" >"/run/$name.log" 2>&1 || code=$?
	echo "$name $code $(date -u +%FT%TZ)" >>/run/exits
}
touch /run/exits
for ((i = 0; i < pods; i++)); do
	run_pod "$i" &
done

# A rank that sleeps alone in its pod never ends. The others do.
ending=$pods
if [[ $fault == sleep && $pods == 4 ]]; then
	ending=3
fi
until (($(wc -l </run/exits) >= ending)); do
	sleep 0.2
done

mkdir -p "$out"
cp /run/exits "$out/exits.txt"
for ((i = 0; i < pods; i++)); do
	sed -E "s#$prefix#/opt/conda#g; s#$here#/workspace#g; s#/home/conda/[^ ]*/work/#/pytorch/#g" "/run/train-$i.log" >"$out/train-$i.log"
done
