#!/usr/bin/env bash
# What `make test-vm` runs: builds the images, boots the guest, runs the tests
# beside it, and takes the guest down whatever happens.
set -euo pipefail

if (($# == 0)); then
  echo "usage: run.sh VERSION [go test flags]" >&2
  exit 2
fi
version=$1
shift
cd "$(dirname "${BASH_SOURCE[0]}")"

./install.sh --check

work=$(mktemp -d /var/tmp/gpuwitness-images.XXXXXX)
trap 'rm -rf "$work"' EXIT

# Compile first, so that the guest does not compete for the processors.
../e2e/images.sh "$version" "$work"
CGO_ENABLED=0 go test -tags vm -c -o "$work/vm.test" .
CGO_ENABLED=0 go build -o "$work/simnode" ../simnode/cmd/simnode

./guest.sh up "$work"
trap './guest.sh down; rm -rf "$work"' EXIT
./guest.sh beside "$work/vm.test" -test.v -test.timeout=40m "$@"
