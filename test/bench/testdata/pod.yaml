# A running worker of a training job.
apiVersion: v1
kind: Pod
metadata:
  name: template
  labels:
    app.kubernetes.io/name: trainer
    app.kubernetes.io/component: worker
    controller-revision-hash: trainer-6d5f8c7b94
    team: research
  annotations:
    prometheus.io/port: "9090"
    prometheus.io/scrape: "true"
  ownerReferences:
    - {apiVersion: apps/v1, kind: StatefulSet, name: trainer, uid: 00000000-0000-4000-8000-000000000001, controller: true}
spec:
  nodeName: template
  nodeSelector: {nvidia.com/gpu.present: "true"}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  containers:
    - name: main
      image: registry.example.com/ml/trainer:v1.2.3
      command: [torchrun, --nnodes=64, --rdzv-backend=c10d, --rdzv-endpoint=trainer-0.trainer:29500, train.py, --config=/config/run.yaml]
      env:
        - {name: NCCL_DEBUG, value: WARN}
        - {name: NCCL_IB_HCA, value: mlx5}
        - {name: NCCL_SOCKET_IFNAME, value: eth0}
        - {name: OMP_NUM_THREADS, value: "16"}
        - {name: PYTORCH_CUDA_ALLOC_CONF, value: "expandable_segments:True"}
        - {name: CHECKPOINT_DIR, value: /data/checkpoints}
        - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
        - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
      ports:
        - {name: rendezvous, containerPort: 29500}
        - {name: metrics, containerPort: 9090}
      resources:
        limits: {cpu: "16", memory: 128Gi, nvidia.com/gpu: "1"}
      volumeMounts:
        - {name: config, mountPath: /config}
        - {name: data, mountPath: /data}
        - {name: shm, mountPath: /dev/shm}
        - {name: kube-api-access, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
  volumes:
    - {name: config, configMap: {name: trainer}}
    - {name: data, nfs: {server: 192.0.2.20, path: /datasets}}
    - {name: shm, emptyDir: {medium: Memory}}
    - name: kube-api-access
      projected:
        sources:
          - configMap: {name: kube-root-ca.crt, items: [{key: ca.crt, path: ca.crt}]}
          - downwardAPI: {items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]}
status:
  phase: Running
  qosClass: Guaranteed
  hostIP: 192.0.2.10
  podIP: 10.244.1.17
  conditions:
    - {type: PodReadyToStartContainers, status: "True"}
    - {type: Initialized, status: "True"}
    - {type: Ready, status: "True"}
    - {type: ContainersReady, status: "True"}
    - {type: PodScheduled, status: "True"}
  containerStatuses:
    - name: main
      image: registry.example.com/ml/trainer:v1.2.3
      imageID: registry.example.com/ml/trainer@sha256:5f0c9e1d7b3a4c2e8f6d1b0a9c7e5d3f2b4a6c8e0d1f3b5a7c9e2d4f6b8a0c1e
      ready: true
      started: true
      restartCount: 0
      state: {running: {startedAt: "2026-01-01T00:00:00Z"}}
