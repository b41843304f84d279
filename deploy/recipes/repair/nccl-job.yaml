# Tests all of the node's GPUs, and the links between them, with all_reduce_perf from NVIDIA's nccl-tests.
# It has not run on real hardware. It needs them idle, so set repair.drainNode too.
#
#   helm upgrade … --set repair.enabled=true,repair.drainNode=true --set-file repair.jobs.acceptance=deploy/recipes/repair/nccl-job.yaml
apiVersion: batch/v1
kind: Job
metadata:
  name: acceptance
spec:
  activeDeadlineSeconds: 900
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      runtimeClassName: nvidia
      containers:
        - name: all-reduce
          image: registry.example.com/nccl-tests:latest # yours, with all_reduce_perf on its PATH
          securityContext: {privileged: true}
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
            # The bus bandwidth of a sound node of yours, in GB/s. The test fails below nine tenths of it.
            - {name: NCCL_TESTS_MIN_BW, value: "0"}
          command: [sh, -c]
          args:
            - |
              no_verdict() { echo "$*"; exit 75; }
              memory=$(nvidia-smi --query-gpu=memory.used --format=csv,noheader,nounits) || no_verdict "nvidia-smi does not run."
              # A container is not shown the processes of others, but their memory counts.
              for mib in $memory; do [ "$mib" -lt 1024 ] || no_verdict "The GPUs are in use. Set repair.drainNode=true."; done
              said=$(all_reduce_perf -b 1G -e 1G -c 1 -g "$(nvidia-smi -L | grep -c '^GPU')" 2>&1)
              status=$?
              echo "$said"
              # Only a run that reaches its summary has a verdict. A GPU that fails on the way is the agent's to see.
              echo "$said" | grep -qE '^# (Out of bounds values|Avg bus bandwidth).*FAILED' && exit 1
              [ $status = 0 ] && echo "$said" | grep -q '^# Out of bounds values : 0 OK' && exit 0
              no_verdict "all_reduce_perf did not finish."
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: shm, emptyDir: {medium: Memory}}
