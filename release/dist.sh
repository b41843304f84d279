#!/usr/bin/env bash
# What `make dist` runs: see CONTRIBUTING.md. The same commit and tools give
# the same bytes.
set -euo pipefail

# krew wants it named for the plugin, and alone it could pass for the DaemonSet's manifest.
KREW_MANIFEST=krew/gpuwitness.yaml

die() { echo "dist: $*" >&2; exit 1; }

(($# == 2)) || die "run this through make dist"
version=$1
out=$(realpath -m "$2")
read -ra node_platforms <<<"${NODE_PLATFORMS?}"
read -ra plugin_platforms <<<"${PLUGIN_PLATFORMS?}"
cd "$(dirname "${BASH_SOURCE[0]}")/.."
umask 022
export LC_ALL=C TZ=UTC
# Outside a checkout, the earliest date that a zip file can hold.
export SOURCE_DATE_EPOCH=${SOURCE_DATE_EPOCH:-$(git log -1 --format=%ct 2>/dev/null || echo 315532800)}

need() { command -v "$1" >/dev/null || die "$2 needs $1, which is not on PATH"; }

# Minutes of compiling follow, so whatever can be refused is refused first.
check() {
  local platform number='(0|[1-9][0-9]*)'
  [[ $version =~ ^$number\.$number\.$number(-[0-9A-Za-z.-]+)?$ ]] ||
    die "VERSION=$version: Helm, krew and image tags need a form such as 1.2.3 or 1.2.3-rc.1"
  [[ $RELEASE_URL =~ ^https?://[^[:space:]\"\\]+$ ]] || die "RELEASE_URL=$RELEASE_URL is not an http or https URL"
  need helm "packaging the chart"
  for platform in "${node_platforms[@]}"; do
    [[ $platform == linux/?* ]] || die "NODE_PLATFORMS has $platform: use linux/amd64 or linux/arm64"
    make --silent compiler ARCH="${platform#*/}"
  done
  for platform in "${plugin_platforms[@]}"; do
    grep -qxF "$platform" <(go tool dist list) || die "PLUGIN_PLATFORMS has $platform, which is not in \`go tool dist list\`"
    [[ $platform != windows/* ]] || need zip "the archive for $platform"
  done
}

# build TARGET OS/ARCH DIR
build() {
  echo "dist: $1 for $2"
  GOOS=${2%/*} make --silent "$1" ARCH="${2#*/}" BIN="$3" VERSION="$version" GO_LDFLAGS='-s -w'
}

# normalise DIR: removes what depends on the machine and the hour.
normalise() {
  chmod -R u=rwX,go=rX "$1"
  find "$1" -exec touch --date="@$SOURCE_DATE_EPOCH" {} +
}

# pack DIR FORMAT
pack() {
  local name=${1##*/}
  cp LICENSE "$1"
  normalise "$1"
  case $2 in
  tar.gz) tar --create --sort=name --owner=0 --group=0 --numeric-owner -C "$work" "$name" | gzip -n >"$work/out/$name.$2" ;;
  zip) (cd "$work" && find "$name" -type f | sort | zip -q -X -@ "out/$name.$2") ;;
  esac
}

# The manifests and the manual, naming this release's version.
stage_files() {
  local current
  current=$(helm show chart deploy/chart | sed -n 's/^version: //p')
  mkdir "$work/files"
  cp -R deploy docs release/node/. "$work/files"
  rm "$work/files/deploy/render.sh"
  find "$work/files" -type f -exec sed -i -E \
    "s/(gpuwitness[:_-]|[vV]ersion: \"?)${current//./\\.}/\\1$version/g; s/@VERSION@/$version/g" {} +
  normalise "$work/files"
}

node_archive() {
  local dir=$work/gpuwitness_${version}_${1/\//_}
  cp -R "$work/files" "$dir"
  sed -i "s,@PLATFORM@,$1," "$dir/README.md"
  build build-node "$1" "$dir/bin"
  pack "$dir" tar.gz
}

plugin_archive() {
  local name=kubectl-gpuwitness_${version}_${1/\//_} format=tar.gz suffix=
  local dir=$work/$name
  build build-plugin "$1" "$dir"
  cp release/plugin/README.md "$dir"
  # The completion helper is no link, because krew refuses an archive that has one.
  if [[ $1 == windows/* ]]; then
    format=zip suffix=.exe
    cp "$dir/kubectl-gpuwitness.exe" "$dir/kubectl_complete-gpuwitness.exe"
  else
    install release/plugin/kubectl_complete-gpuwitness "$dir"
  fi
  pack "$dir" "$format"
  cat >>"$work/out/$KREW_MANIFEST" <<PLATFORM
    - selector:
        matchLabels: {os: ${1%/*}, arch: "${1#*/}"}
      uri: "${RELEASE_URL%/}/$name.$format"
      sha256: "$(sha256sum <"$work/out/$name.$format" | cut -d ' ' -f 1)"
      files:
        - {from: "$name/*", to: .}
      bin: kubectl-gpuwitness$suffix
PLATFORM
}

check
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/out"

stage_files
helm package "$work/files/deploy/chart" --version "$version" --app-version "$version" --destination "$work/out" >/dev/null
for platform in "${node_platforms[@]}"; do node_archive "$platform"; done
if ((${#plugin_platforms[@]})); then
  mkdir "$work/out/krew"
  sed "s/@VERSION@/$version/" release/plugin/krew.yaml >"$work/out/$KREW_MANIFEST"
fi
for platform in "${plugin_platforms[@]}"; do plugin_archive "$platform"; done
(cd "$work/out" && find . -type f -printf '%P\n' | sort | xargs sha256sum >../SHA256SUMS)

# Only a whole release replaces the last one, and only its files are removed.
mkdir -p "$out"
rm -f "$out"/{gpuwitness,kubectl-gpuwitness}_*_*.{tar.gz,zip} "$out"/gpuwitness-[0-9]*.tgz "$out/$KREW_MANIFEST"
cp -R "$work"/out/. "$work/SHA256SUMS" "$out"
echo "dist: wrote $out"
cut -d ' ' -f 3 "$out/SHA256SUMS"
