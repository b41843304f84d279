#!/usr/bin/env bash
# Makes DIR/released: the source of release 0.1.0, from git's history, with its image as image.tar.
# DIR has what images.sh built. A second caller waits for the first, and builds nothing again.
set -euo pipefail

VERSION=0.1.0
COMMIT=ec75f7661248f09a6c616532810ea2f6343dca64

die() { echo "released: $*" >&2; exit 1; }

(($# == 1)) || die "usage: released.sh DIR"
images=$(realpath "$1")
out=$images/released
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
umask 022

exec 9>"$out.lock"
flock 9
[[ ! -d $out ]] || exit 0

git cat-file -e "$COMMIT" ||
  die "this checkout lacks commit $COMMIT, which is release $VERSION. Use a full clone, or run: git fetch --unshallow"

work=$(mktemp -d "$images/build.XXXXXX")
trap 'rm -rf --one-file-system "$work"' EXIT
mkdir "$work/source"
git archive "$COMMIT" | tar --extract --directory "$work/source"
cd "$work/source"

# Its flags and dependencies are still ours, so Go compiles only the release's own packages.
make --silent build-node VERSION=$VERSION
buildah --root "$work/store" --runroot "$work/run" --storage-driver vfs \
  build --quiet --isolation chroot --ignorefile /dev/null --file release/node/Dockerfile \
  --build-arg RUNTIME_IMAGE="docker-archive:$images/runtime.tar" \
  --tag "docker-archive:$PWD/image.tar:docker.io/library/gpuwitness:$VERSION" . >/dev/null
mv "$work/source" "$out"
