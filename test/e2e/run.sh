#!/usr/bin/env bash
# What `make e2e` runs: builds the images, starts the cluster, runs the tests on
# its node, and takes the cluster down whatever happens.
set -euo pipefail

if (($# == 0)); then
  echo "usage: run.sh VERSION [go test flags]" >&2
  exit 2
fi
version=$1
shift
cd "$(dirname "${BASH_SOURCE[0]}")"

./cluster.sh check

work=$(mktemp -d /var/tmp/gpuwitness-images.XXXXXX)
trap 'rm -rf "$work"' EXIT

# Compile first, so that the cluster does not compete for the processors.
./images.sh "$version" "$work"
CGO_ENABLED=0 go test -tags e2e -c -o "$work/e2e.test" .
CGO_ENABLED=0 go build -o "$work/simnode" ../simnode/cmd/simnode
CGO_ENABLED=0 go build -o "$work/bin/" ../../cmd/kubectl-gpuwitness

./cluster.sh up
trap './cluster.sh down; rm -rf "$work"' EXIT
./cluster.sh load "$work"/*.tar
PATH=$work/bin:$PATH TMPDIR=$work ./cluster.sh exec "$work/e2e.test" -test.v -test.timeout=30m "$@"
