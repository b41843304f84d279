# Resets one GPU of a node that the GPU Operator manages. It has not run on real hardware.
#
#   kubectl apply -f deploy/recipes/repair/reset-rights.yaml
#   helm upgrade … --set repair.enabled=true --set-file repair.jobs.reset=deploy/recipes/repair/reset-job.yaml
#
# The driver refuses a reset while anything has the GPU open, so the Job pauses the Operator's
# pods on the node by their labels. The device plugin then starts afresh, and offers the GPU
# again. Those pods must tolerate the taint: see daemonsets.tolerations in the Operator's chart.
# Where only all GPUs can be reset together, set repair.drainNode=true and drop `-i` from the reset.
apiVersion: batch/v1
kind: Job
metadata:
  name: reset
spec:
  activeDeadlineSeconds: 900
  template:
    spec:
      serviceAccountName: gpuwitness-reset
      restartPolicy: Never
      hostPID: true # to have a device plugin that no label pauses look at its GPUs again
      terminationGracePeriodSeconds: 120
      containers:
        - name: reset
          image: curlimages/curl:8.11.1 # any with sh, curl, pkill and chroot
          securityContext: {privileged: true, runAsUser: 0}
          command: [sh, -c]
          args:
            - |
              no_verdict() { echo "$*"; exit 75; }

              # The driver's own root: that of its container if it has one, or else the node's.
              root=/host
              [ ! -e /host/run/nvidia/driver/usr/bin/nvidia-smi ] || root=/host/run/nvidia/driver
              [ -e $root/sys/bus ] || mount --bind /sys $root/sys
              smi() { chroot $root nvidia-smi "$@"; }
              smi --help >/dev/null || no_verdict "The node has no nvidia-smi."
              gpu=${GPU_UUID:-$GPU_PCI.0}

              node() {
                account=/var/run/secrets/kubernetes.io/serviceaccount
                curl -fsS --retry 5 --max-time 20 --cacert $account/ca.crt -H "Authorization: Bearer $(cat $account/token)" \
                  "$@" "https://kubernetes.default.svc/api/v1/nodes/$NODE_NAME"
              }
              # Those that an earlier Job left paused count too.
              labels=$(node -X GET) || no_verdict "Cannot read the node. Is reset-rights.yaml applied?"
              operands=$(echo "$labels" | grep -oE '"nvidia.com/gpu.deploy.(device-plugin|dcgm[-a-z]*|gpu-feature-discovery)": ?"(true|paused-for-reset)"' | cut -d '"' -f 2)
              label() {
                for operand in $operands; do
                  node -X PATCH -H 'Content-Type: application/merge-patch+json' -d "{\"metadata\": {\"labels\": {\"$operand\": \"$1\"}}}" >/dev/null || return
                done
              }
              persistence=$(smi -i "$gpu" --query-gpu=persistence_mode --format=csv,noheader)
              restore() {
                [ "$persistence" != Enabled ] || smi -i "$gpu" -pm 1
                label true || no_verdict "The labels are still paused-for-reset: set them to true."
                pkill -HUP -f '^[^ ]*nvidia-device-plugin( |$)' || true
              }
              trap restore EXIT
              trap 'exit 143' TERM

              label paused-for-reset || no_verdict "Cannot pause the GPU Operator's pods."
              # Persistence mode keeps the GPU open too.
              [ "$persistence" != Enabled ] || smi -i "$gpu" -pm 0
              # The paused pods take a while to stop.
              for attempt in $(seq 24); do
                said=$(smi --gpu-reset -i "$gpu" 2>&1) && { echo "$said"; exit 0; }
                echo "$said" | grep -qiE 'in use|being used' || break
                sleep 5
              done
              echo "$said"
              echo "$said" | grep -qiE 'in use|being used' && no_verdict "Something still has the GPU open."
              echo "$said" | grep -qiE 'not supported|permission|mismatch|invalid' && no_verdict "This node does not allow the reset."
              exit 1
          volumeMounts:
            - {name: host, mountPath: /host, mountPropagation: HostToContainer}
      volumes:
        - {name: host, hostPath: {path: /}}
