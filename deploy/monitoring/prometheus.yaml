# For a Prometheus without the operator: what the chart's PodMonitor and
# PrometheusRule do. Merge it into your own configuration.
rule_files:
  - ../chart/files/rules.yaml

scrape_configs:
  - job_name: gpuwitness # GPUWitnessDown looks for this name
    scrape_interval: 30s
    honor_labels: true
    # Without the token the agent names no pod, and no alert finds a namespace's
    # owner. Mount a copy of the Secret gpuwitness-metrics here: see docs/reference.md.
    authorization:
      credentials_file: /etc/prometheus/secrets/gpuwitness-metrics/token
    kubernetes_sd_configs:
      - role: pod
        # Only the agent's own. Elsewhere, any pod could take the label and be sent the token.
        namespaces: {names: [gpuwitness]}
        selectors:
          - {role: pod, label: app.kubernetes.io/name=gpuwitness}
    relabel_configs:
      - {source_labels: [__meta_kubernetes_pod_container_port_name], regex: http, action: keep}
      # So that a scrape which fails still names its node.
      - {source_labels: [__meta_kubernetes_pod_node_name], target_label: hostname}

  - job_name: gpuwitness-controller # GPUWitnessControllerDown looks for this name
    scrape_interval: 30s
    kubernetes_sd_configs:
      - role: pod
        namespaces: {names: [gpuwitness]}
        selectors:
          - {role: pod, label: app.kubernetes.io/name=gpuwitness-controller}
    relabel_configs:
      - {source_labels: [__meta_kubernetes_pod_container_port_name], regex: metrics, action: keep}
