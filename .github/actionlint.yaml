self-hosted-runner:
  labels: [cgroup-v1]
