#!/bin/bash
# Installs PyTorch's CPU build from conda-forge, once, and tries `why` on real jobs.
# Further arguments go to the test: -record keeps the logs in testdata.
set -euo pipefail

prefix=${PYTORCH_PREFIX:-${XDG_CACHE_HOME:-$HOME/.cache}/gpuwitness/pytorch}
for program in ip unshare; do
	if ! PATH=$PATH:/usr/sbin:/sbin command -v "$program" >/dev/null; then
		echo "This needs $program, from iproute2 or util-linux." >&2
		exit 1
	fi
done
if [[ ! -x $prefix/bin/torchrun ]]; then
	if ! command -v micromamba >/dev/null; then
		echo "This needs micromamba, or PYTORCH_PREFIX set to an environment that has PyTorch." >&2
		exit 1
	fi
	micromamba create --yes --quiet --prefix "$prefix" --override-channels -c conda-forge pytorch-cpu=2.14.1
fi
cd "$(dirname "$0")"
exec go test -count=1 -v -timeout 30m . -pytorch "$prefix" "$@"
