# Training on four nodes, for Kubeflow Trainer 2.1 or later. A TrainJob runs as a JobSet, whose
# policies only its runtime can set. They are those of training-jobset.yaml.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: torch-gang
  labels:
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy:
    numNodes: 1
    torch: {}
  template:
    spec:
      failurePolicy:
        maxRestarts: 2
        restartStrategy: BlockingRecreate
        rules:
          - name: hardware
            action: RestartJobSetAndIgnoreMaxRestarts
            onJobFailureReasons: [PodFailurePolicy]
            onJobFailureMessagePatterns: ['has condition gpuwitness\.io/GPUFault']
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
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
                  restartPolicy: Never
                  terminationGracePeriodSeconds: 120
                  containers:
                    - name: node
                      image: example.com/your-trainer:1.0 # replace
                      volumeMounts:
                        - {name: shm, mountPath: /dev/shm}
                  volumes:
                    - {name: shm, emptyDir: {medium: Memory}}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: train
  # labels: {kueue.x-k8s.io/queue-name: your-queue} # with Kueue
spec:
  runtimeRef: {kind: TrainingRuntime, name: torch-gang}
  trainer:
    numNodes: 4
    command: [torchrun, train.py]
    resourcesPerNode:
      limits: {nvidia.com/gpu: 8}
