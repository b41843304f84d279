# A training Job on one node, with no probe. A hardware fault costs no retry, and the
# trainer's own bug costs one. The trainer should resume from its last checkpoint.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  backoffLimit: 2
  # Free retries have no limit of their own.
  activeDeadlineSeconds: 604800
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - type: gpuwitness.io/GPUFault
          - type: DisruptionTarget
  template:
    metadata:
      annotations:
        gpuwitness.io/on-fault: restart # not needed where the namespace has this as a label
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 120 # time to save a checkpoint
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: trainer
          image: example.com/your-trainer:1.0 # replace
          command: [torchrun, --standalone, --nproc-per-node=8, train.py]
          resources:
            requests: {cpu: 32, memory: 256Gi}
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: shm, emptyDir: {medium: Memory}}
