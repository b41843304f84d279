# Training on four nodes, for JobSet 0.10 or later. The pod that is hit fails its Job, and
# JobSet restarts every rank: for free after a hardware fault. See docs/training.md.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: train
  # labels: {kueue.x-k8s.io/queue-name: your-queue} # with Kueue
spec:
  failurePolicy:
    maxRestarts: 2
    restartStrategy: BlockingRecreate # no new rank meets an old one
    rules:
      - name: hardware
        action: RestartJobSetAndIgnoreMaxRestarts
        onJobFailureReasons: [PodFailurePolicy]
        onJobFailureMessagePatterns: ['has condition gpuwitness\.io/GPUFault']
  replicatedJobs:
    - name: workers
      template:
        spec:
          completions: 4
          parallelism: 4
          backoffLimit: 0
          podFailurePolicy:
            rules:
              - action: FailJob
                onPodConditions: [{type: gpuwitness.io/GangCulprit, status: "True"}]
              - action: FailJob
                onPodConditions: [{type: gpuwitness.io/GPUFault, status: "True"}]
          template:
            metadata:
              annotations:
                gpuwitness.io/on-fault: restart-gang
            spec:
              restartPolicy: Never # JobSet's default, OnFailure, allows no podFailurePolicy
              terminationGracePeriodSeconds: 120
              containers:
                - name: trainer
                  image: example.com/your-trainer:1.0 # replace
                  command: [torchrun, --nnodes=4, --nproc-per-node=8, --node-rank=$(NODE_RANK), --master-addr=train-workers-0-0.train, train.py]
                  env:
                    - name: NODE_RANK
                      valueFrom: {fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
                  resources:
                    limits: {nvidia.com/gpu: 8}
                  volumeMounts:
                    - {name: shm, mountPath: /dev/shm}
              volumes:
                - {name: shm, emptyDir: {medium: Memory}}
