#!/usr/bin/env bash
# Installs QEMU and Kubernetes, and puts the guest's kernel, initramfs and Debian
# tree in VM_TOOLS. It does nothing if they are up to date. Needs root and Debian.
set -euo pipefail

VM_TOOLS=$(realpath -m "${VM_TOOLS:-/opt/gpuwitness-vm}")
HERE=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
PATH=$PATH:/usr/sbin:/sbin
ROOT=$VM_TOOLS/root
WORK=$VM_TOOLS/work

SYSTEM_DEBS=(cpio e2fsprogs gcc kmod libelf1 make mmdebstrap openssh-client qemu-system-x86 socat)
GUEST_DEBS=(busybox-static containerd containernetworking-plugins crun dbus iproute2 iptables kmod
  openssh-server pciutils procps systemd-sysv)
# Leaving these out halves the disk that every run makes.
UNUSED_MODULES=(sound 'drivers/'{gpu,media,net/ethernet,net/wireless,scsi,staging,usb})

die() { echo "vm: $*" >&2; exit 1; }

missing_debs() {
  local name
  for name in "${SYSTEM_DEBS[@]}"; do
    [[ $(dpkg-query -Wf '${db:Status-Status}' "$name" 2>/dev/null) == installed ]] || echo "$name"
  done
}

recipe() { cat "$HERE/install.sh" "$HERE"/module/* | sha256sum; }

have_guest() { [[ $(cat "$VM_TOOLS/installed" 2>/dev/null) == "$(recipe)" ]]; }

# The guest has this machine's release, since this machine's gcc builds its module
# and this machine's containerd unpacks its images.
make_tree() {
  unshare --mount mmdebstrap --quiet --variant=essential --include="${GUEST_DEBS[*]}" \
    --dpkgopt='path-exclude=/usr/share/'{doc,locale,man}'/*' \
    "$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)" "$ROOT"
}

# kernel_depends PACKAGE KINDS: the linux-KIND-… packages that it needs.
kernel_depends() { apt-cache depends "$1" | awk -v kind="^linux-($2)-" '$1 == "Depends:" && $2 ~ kind {print $2}'; }

# The kernel is only unpacked. Neither it nor the module is ever loaded on this machine.
add_kernel() {
  local version=$1 headers=$WORK/kernel/usr/src/linux-headers-$1 more deb
  mapfile -t more < <(kernel_depends "linux-headers-$version" 'headers|kbuild')
  apt-get download -qq -o APT::Sandbox::User=root "linux-"{image,headers}"-$version" "${more[@]}"
  mkdir kernel
  for deb in ./*.deb; do
    dpkg-deb --fsys-tarfile "$deb" | tar -x -C kernel "${UNUSED_MODULES[@]/#/--exclude=$version/kernel/}"
  done
  cp "kernel/boot/vmlinuz-$version" "$VM_TOOLS/vmlinuz"
  mkdir -p "$ROOT/lib/modules"
  mv "kernel/lib/modules/$version" "$ROOT/lib/modules/"

  sed -i "s| /usr/src/| $WORK/kernel/usr/src/|" "$headers/Makefile"
  cp -r "$HERE/module" .
  make -s -C "$headers" M="$WORK/module" CONFIG_DEBUG_INFO_BTF_MODULES= modules
  cp module/fakenvrm.ko "$ROOT/lib/modules/$version/"
  depmod -b "$ROOT" "$version"
}

# Just enough of an initramfs to mount the disk.
make_initramfs() {
  local version=$1 file
  install -D "$ROOT/bin/busybox" initramfs/busybox
  {
    echo '#!/busybox sh'
    while read -r file; do
      cp "$file" initramfs/
      echo "/busybox insmod /${file##*/}"
    done < <(modprobe -d "$ROOT" -S "$version" --show-depends -a crc32c_generic virtio_pci virtio_blk ext4 |
      awk '$1 == "insmod" && !seen[$2]++ {print $2}')
    echo '/busybox mkdir -p /dev /disk; /busybox mount -t devtmpfs dev /dev'
    echo '/busybox mount -t ext4 /dev/vda /disk && exec /busybox switch_root /disk /sbin/init'
  } >initramfs/init
  chmod +x initramfs/init
  (cd initramfs && find . | cpio --quiet -o -H newc) >"$VM_TOOLS/initramfs"
}

make_guest() (
  image=$(kernel_depends linux-image-amd64 image)
  umask 022
  rm -rf --one-file-system "$VM_TOOLS/installed" "$ROOT" "$WORK"
  mkdir -p "$WORK"
  cd "$WORK"
  make_tree
  add_kernel "${image#linux-image-}"
  make_initramfs "${image#linux-image-}"
  rm -rf --one-file-system "$WORK"
  recipe >"$VM_TOOLS/installed"
)

mapfile -t missing < <(missing_debs)
case ${1:-} in
  --check)
    if ((${#missing[@]})) || ! have_guest; then die "the guest is missing or out of date; run: $HERE/install.sh"; fi
    exit
    ;;
  '') ;;
  *) die "usage: install.sh [--check]" ;;
esac

((EUID == 0)) || die "must run as root: this installs packages"
"$HERE/../e2e/cluster.sh" install
[[ $(dpkg --print-architecture) == amd64 ]] || die "the guest runs this machine's programs, and needs them to be for amd64"
if ((${#missing[@]})) || ! have_guest; then apt-get update -qq; fi
if ((${#missing[@]})); then
  DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}"
fi
have_guest || make_guest
