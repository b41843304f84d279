# Two groups of four nodes. The agent restarts the container that is hit, and
# LeaderWorkerSet then makes its group anew. The other group is left alone.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: serve
  # labels: {kueue.x-k8s.io/queue-name: your-queue} # with Kueue
spec:
  replicas: 2
  leaderWorkerTemplate:
    size: 4
    restartPolicy: RecreateGroupOnPodRestart # the default; a drill sets it off too
    workerTemplate: # a leaderTemplate needs the annotation as well
      metadata:
        annotations:
          gpuwitness.io/on-fault: restart-gang
      spec:
        containers:
          - name: worker
            image: example.com/your-server:1.0 # replace
            resources:
              limits: {nvidia.com/gpu: 8}
            volumeMounts:
              - {name: shm, mountPath: /dev/shm}
        volumes:
          - {name: shm, emptyDir: {medium: Memory}}
