# Asks kured to drain and reboot the node. It has not run beside a real kured.
#
#   helm upgrade … --set repair.enabled=true --set-file repair.jobs.reboot=deploy/recipes/repair/kured-job.yaml
#
# kured looks for its sentinel once an hour, unless you shorten its --period. Have its DaemonSet
# tolerate gpuwitness.io/gpu-failed:NoSchedule. The request stands for as long as this Job runs, so
# the order return, which deletes the Job, withdraws it. That is too late once kured has begun to drain.
apiVersion: batch/v1
kind: Job
metadata:
  name: reboot
spec:
  activeDeadlineSeconds: 14400
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      containers:
        - name: ask
          image: busybox:1.37
          workingDir: /sentinel
          command: [sh, -c]
          args:
            - |
              [ -e reboot-required ] && exit 0 # somebody else's request is not ours to withdraw
              trap 'rm -f reboot-required; exit 143' TERM
              touch reboot-required || exit 75
              while sleep 1; do :; done
          securityContext: {runAsUser: 0}
          volumeMounts:
            - {name: sentinel, mountPath: /sentinel}
      volumes:
        - {name: sentinel, hostPath: {path: /var/run, type: Directory}}
