# The pods and nodes of the job whose logs are in test/pytorch/testdata/sleep-in-4-pods, as an
# indexed Job would have left them. The exit codes and their times are the recorded ones.
---
apiVersion: v1
kind: Pod
metadata:
  namespace: ml
  name: train-0
  annotations: {batch.kubernetes.io/job-completion-index: "0"}
  ownerReferences: [{kind: Job, name: train, controller: true}]
spec:
  nodeName: gpu-0
  restartPolicy: Never
  containers: [{name: main, command: [torchrun, --nnodes=4, --nproc-per-node=1, train.py]}]
status:
  phase: Failed
  podIP: 10.244.0.10
  containerStatuses: [{name: main, state: {terminated: {exitCode: 1, finishedAt: "2026-12-31T08:16:37Z"}}}]
---
apiVersion: v1
kind: Pod
metadata:
  namespace: ml
  name: train-1
  annotations: {batch.kubernetes.io/job-completion-index: "1"}
  ownerReferences: [{kind: Job, name: train, controller: true}]
spec:
  nodeName: gpu-1
  restartPolicy: Never
  containers: [{name: main, command: [torchrun, --nnodes=4, --nproc-per-node=1, train.py]}]
status:
  phase: Failed
  podIP: 10.244.0.11
  containerStatuses: [{name: main, state: {terminated: {exitCode: 1, finishedAt: "2026-12-31T08:16:37Z"}}}]
---
apiVersion: v1
kind: Pod
metadata:
  namespace: ml
  name: train-2
  annotations: {batch.kubernetes.io/job-completion-index: "2"}
  ownerReferences: [{kind: Job, name: train, controller: true}]
spec:
  nodeName: gpu-2
  restartPolicy: Never
  containers: [{name: main, command: [torchrun, --nnodes=4, --nproc-per-node=1, train.py]}]
status:
  phase: Running
  podIP: 10.244.0.12
  containerStatuses: [{name: main, ready: true, state: {running: {}}}]
---
apiVersion: v1
kind: Pod
metadata:
  namespace: ml
  name: train-3
  annotations: {batch.kubernetes.io/job-completion-index: "3"}
  ownerReferences: [{kind: Job, name: train, controller: true}]
spec:
  nodeName: gpu-3
  restartPolicy: Never
  containers: [{name: main, command: [torchrun, --nnodes=4, --nproc-per-node=1, train.py]}]
status:
  phase: Failed
  podIP: 10.244.0.13
  containerStatuses: [{name: main, state: {terminated: {exitCode: 1, finishedAt: "2026-12-31T08:16:38Z"}}}]
---
{apiVersion: v1, kind: Node, metadata: {name: gpu-0}, status: {conditions: [{type: Ready, status: "True"}]}}
---
{apiVersion: v1, kind: Node, metadata: {name: gpu-1}, status: {conditions: [{type: Ready, status: "True"}]}}
---
{apiVersion: v1, kind: Node, metadata: {name: gpu-2}, status: {conditions: [{type: Ready, status: "True"}]}}
---
{apiVersion: v1, kind: Node, metadata: {name: gpu-3}, status: {conditions: [{type: Ready, status: "True"}]}}
