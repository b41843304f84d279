#!/usr/bin/env bash
# Builds the end-to-end tests' images with no registry, as archives in DIR.
# gpuwitness comes from the shipped Dockerfile; its two base images, and the
# images that pods need, are put together from this machine's files.
set -euo pipefail

if (($# != 2)); then
  echo "usage: images.sh VERSION DIR" >&2
  exit 2
fi
version=$1
out=$(realpath "$2")
tools=${E2E_TOOLS:-/opt/gpuwitness-e2e}/bin
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
umask 022

# A store of its own leaves the machine's images alone.
work=$(mktemp -d "$out/build.XXXXXX")
buildah=(buildah --root "$work/store" --runroot "$work/run"
  --storage-driver overlay --storage-opt overlay.skip_mount_home=true)
trap 'rm -rf --one-file-system "$work"' EXIT

# new_root NAME: prints the path of an empty root with Debian's merged /usr.
new_root() {
  local root=$work/$1 dir
  for dir in bin sbin lib lib64; do
    mkdir -p "$root/usr/$dir"
    ln -s "usr/$dir" "$root/$dir"
  done
  install -d -m 1777 "$root/tmp"
  echo "$root"
}

# add_packages ROOT PACKAGE...: copies the files of installed Debian packages.
add_packages() {
  dpkg-query --listfiles "${@:2}" | grep '^/' | grep -vE '^/usr/share/|^/(\.|bin|sbin|lib|lib64)$' | sort -u |
    tar --create --no-recursion --absolute-names --files-from - |
    tar --extract --keep-directory-symlink --directory "$1" 2> >(grep -v 'Removing leading' >&2)
}

# with_dependencies PACKAGE...: prints them and the installed ones they need.
with_dependencies() {
  apt-cache depends --recurse --important --installed "$@" | grep '^[a-z]' | grep -v : | sort -u |
    grep -xFf <(dpkg-query -Wf '${db:Status-Status} ${Package}\n' | sed -n 's/^installed //p')
}

add_busybox() {
  local applet
  install "$tools/busybox" "$1/usr/bin/"
  for applet in $("$tools/busybox" --list); do
    [[ -e $1/usr/bin/$applet || -L $1/usr/bin/$applet ]] || ln -s busybox "$1/usr/bin/$applet"
  done
}

# commit ROOT NAME [buildah config flags]
commit() {
  local container
  container=$("${buildah[@]}" from scratch)
  "${buildah[@]}" add --quiet "$container" "$1" /
  "${buildah[@]}" config --env PATH=/usr/local/go/bin:/usr/local/bin:/usr/bin "${@:3}" "$container"
  "${buildah[@]}" commit --quiet --rm "$container" "localhost/$2" >/dev/null
}

# export_image NAME:TAG, under the full name that the kubelet gives a short one.
export_image() {
  "${buildah[@]}" push --quiet "localhost/$1" "docker-archive:$out/${1%:*}.tar:docker.io/library/$1"
}

root=$(new_root pause)
install "$tools/catatonit" "$root/pause"
commit "$root" pause:e2e --entrypoint '["/pause", "-P"]' --cmd ''
export_image pause:e2e

root=$(new_root busybox)
add_busybox "$root"
commit "$root" busybox:e2e
export_image busybox:e2e

# Like the default runtime image: glibc, and no shell.
root=$(new_root runtime)
add_packages "$root" libc6
commit "$root" runtime:e2e
export_image runtime:e2e # for released.sh

root=$(new_root builder)
mapfile -t compiler < <(with_dependencies gcc libc6-dev make)
add_packages "$root" "${compiler[@]}"
add_busybox "$root"
commit "$root" builder:e2e --env GOPROXY=off --env GOTOOLCHAIN=local --env GOMODCACHE=/go/mod --env GOCACHE=/go/build

# The build compiles for real, but borrows this machine's Go and its caches.
go mod download
flags=(
  --isolation chroot --pull-never
  --build-arg BUILDER_IMAGE=localhost/builder:e2e
  --build-arg RUNTIME_IMAGE=localhost/runtime:e2e
  --volume "$(go env GOROOT):/usr/local/go:ro"
  --volume "$(go env GOMODCACHE):/go/mod"
  --volume "$(go env GOCACHE):/go/build"
)
make --no-print-directory image VERSION="$version" IMAGE="localhost/gpuwitness:$version" \
  CONTAINER_TOOL="${buildah[*]@Q}" IMAGE_FLAGS="${flags[*]@Q}"
export_image "gpuwitness:$version"
