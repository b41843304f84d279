# Tests the repaired GPU with `dcgmi diag`. It has not run on real hardware.
#
#   helm upgrade … --set repair.enabled=true --set-file repair.jobs.acceptance=deploy/recipes/repair/dcgm-job.yaml
#
# Level 2 takes minutes. For level 3, which takes about a quarter of an hour, raise the deadline too.
apiVersion: batch/v1
kind: Job
metadata:
  name: acceptance
spec:
  activeDeadlineSeconds: 1800
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      # A device plugin lets no pod choose its GPU, so this one asks NVIDIA's runtime instead.
      runtimeClassName: nvidia
      containers:
        - name: diag
          image: nvcr.io/nvidia/cloud-native/dcgm:4.6.0-1-ubuntu24.04
          securityContext: {privileged: true}
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
          command: [sh, -c]
          args:
            - |
              no_verdict() { echo "$*"; exit 75; }
              [ -n "$GPU_UUID" ] || no_verdict "The GPU's UUID is not known."
              nv-hostengine || no_verdict "DCGM's host engine does not start."
              said=$(dcgmi diag --run 2 --entity-id "$GPU_UUID" 2>&1)
              status=$?
              echo "$said"
              # dcgmi exits with DCGM's own code: 205 is DCGM_ST_NVVS_ISOLATE_ERROR, and 226 DCGM_ST_NVVS_ERROR.
              # The second also stands for an error of the diagnostic itself, which then prints no table.
              case $status in
                0) echo "$said" | sed -n '/Hardware/,$p' | grep -q Pass && exit 0 ;;
                205) exit 1 ;;
                226) echo "$said" | sed -n '/Hardware/,$p' | grep -q Fail && exit 1 ;;
              esac
              no_verdict "No test of the hardware gave a verdict."
