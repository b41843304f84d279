#!/usr/bin/env bash
# What `make e2e` runs: builds the images, starts the clusters, runs the tests on
# their nodes, and takes the clusters down whatever happens.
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

run_tests() {
  PATH=$work/bin:$PATH TMPDIR=$work ./cluster.sh exec "$work/e2e.test" -test.v -test.timeout=30m "$@"
}

# take_turns runs each test that no other cluster has claimed, and prints its output in one piece.
take_turns() {
  local name status=0
  for name in $(run_tests -test.list='^Test'); do
    mkdir "$work/$name" 2>/dev/null || continue
    run_tests -test.run="^$name\$" >"$work/$name/log" 2>&1 || { status=1; echo "The cluster's logs are in $E2E_STATE/log" >>"$work/$name/log"; }
    cat "$work/$name/log"
  done
  return "$status"
}

# on_cluster runs the tests with the flags given, or with none, its share of them all.
on_cluster() (
  ./cluster.sh up || exit
  trap './cluster.sh down' EXIT
  ./cluster.sh load "$work"/*.tar || exit
  if (($#)); then run_tests "$@"; else take_turns; fi
)

if (($#)); then
  on_cluster "$@"
  exit
fi

# Each test has its node to itself and mostly waits, so the whole suite gets several clusters.
# They share no namespace, and so no address or port.
pids=()
trap 'wait; rm -rf "$work"' EXIT
# One of the last tests needs this. If it fails here, that test tries again and says why.
nice ./released.sh "$work" >/dev/null 2>&1 &
for i in $(seq "${E2E_CLUSTERS:-3}"); do
  E2E_STATE=${E2E_STATE:-/var/tmp/gpuwitness-e2e}-$i on_cluster &
  pids+=($!)
done
status=0
for pid in "${pids[@]}"; do wait "$pid" || status=1; done
((status == 0)) || echo "e2e: FAILED; search above for '--- FAIL'" >&2
exit "$status"
