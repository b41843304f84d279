# A workload that has its node's GPUs to itself, with a plain httpGet probe and
# nothing to install. Prefer the label gpuwitness.io/on-fault=restart, or
# exec-probe.yaml, because with httpGet:
#
#   - the agent cannot tell who is asking, so a fault on any GPU counts;
#   - the kubelet restarts the container if the agent is away for 30 s, as in a
#     crash loop or after an uninstall (an upgrade keeps it answering);
#   - the kubelet's Event says only "statuscode: 503";
#   - from Kubernetes 1.34, Pod Security "baseline" refuses the host field.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: training
spec:
  replicas: 1
  strategy:
    type: Recreate # the old pod holds every GPU that the new one needs
  selector:
    matchLabels:
      app: training
  template:
    metadata:
      labels:
        app: training
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: trainer
          image: example.com/your-trainer:1.0 # replace
          resources:
            limits:
              nvidia.com/gpu: 8 # all that the node has
          livenessProbe:
            httpGet:
              host: 127.0.0.1 # the kubelet sends the request, so this is the node
              port: 9479
              path: /probe/live?scope=node
            periodSeconds: 10
            timeoutSeconds: 5
            # Never less than 2: a restarted container may be probed before the
            # agent hears of its start. 4 also outlasts 30 s without an agent.
            failureThreshold: 4
