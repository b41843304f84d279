# Training on four nodes. A hardware fault restarts every rank and costs no retry. The
# trainer's own GPU fault restarts them too, and costs the rank at fault one.
# The trainer should resume from its last checkpoint. See docs/training.md.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
  # labels: {kueue.x-k8s.io/queue-name: your-queue} # with Kueue
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  # Without this, each rank's failure doubles the wait for new pods, even one that is ignored.
  backoffLimitPerIndex: 2
  maxFailedIndexes: 0
  activeDeadlineSeconds: 604800
  podFailurePolicy:
    rules: # the first that matches holds
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget}]
      - action: Count
        onPodConditions: [{type: gpuwitness.io/GangCulprit}]
      - action: Ignore
        onPodConditions: [{type: gpuwitness.io/GPUFault}, {type: gpuwitness.io/GangPeer}]
  template:
    metadata:
      annotations:
        gpuwitness.io/on-fault: restart-gang
    spec:
      restartPolicy: Never
      subdomain: train
      terminationGracePeriodSeconds: 120 # time to save a checkpoint
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: trainer
          image: example.com/your-trainer:1.0 # replace
          command: [torchrun, --nnodes=4, --nproc-per-node=8, --node-rank=$(NODE_RANK), --master-addr=train-0.train, train.py]
          env:
            - name: NODE_RANK
              valueFrom: {fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: shm, emptyDir: {medium: Memory}}
---
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {batch.kubernetes.io/job-name: train}
