rule_files: [../../../../deploy/chart/files/rules.yaml]
evaluation_interval: 1m
tests:
  - name: the first fault of a code reaches its culprit's namespace, and not an MPS neighbour's
    interval: 1m
    input_series:
      - &agent {series: 'gpuwitness_build_info{hostname="a"}', values: 1x40}
      - &incident {series: 'gpuwitness_last_incident_timestamp_seconds{hostname="a",gpu="0",pci_bus_id="p0",cause="Xid 31",layer="application",action="restart-application"}', values: _x5 300x35}
      # The line that names the culprit comes a scrape late.
      - &culprit {series: 'gpuwitness_container_last_fault_timestamp_seconds{hostname="a",pci_bus_id="p0",namespace="serving",pod="chat-0",container="vllm",role="culprit",layer="application",cause="Xid 31"}', values: _x6 300x34}
      - {series: 'gpuwitness_container_last_fault_timestamp_seconds{hostname="a",pci_bus_id="p0",namespace="research",pod="notebook",container="main",role="victim",layer="application",cause="Xid 31"}', values: _x6 300x34}
    promql_expr_test:
      - &culprit-alone
        expr: &fired count by (alertname, namespace, pod, container) (count_over_time(ALERTS{alertstate="firing"}[2h]))
        eval_time: 40m
        exp_samples: [{labels: '{alertname="GPUApplicationFault",namespace="serving",pod="chat-0",container="vllm"}', value: 1}]
    alert_rule_test:
      - alertname: GPUApplicationFault
        eval_time: 6m
        exp_alerts:
          - exp_labels: {service: gpuwitness, layer: application, severity: warning, hostname: a, namespace: serving, pod: chat-0, container: vllm, cause: Xid 31}
            exp_annotations:
              summary: Xid 31 came from the code of serving/chat-0, container vllm
              description: "Its CUDA context is dead until it restarts. See: kubectl gpuwitness why -n serving chat-0"
              runbook_url: docs/alerts.md#gpuapplicationfault
      - {alertname: GPUApplicationFault, eval_time: 20m, exp_alerts: []}

  - name: a scrape that renames the labels, across an upgrade of the agent, gives the same one alert
    interval: 1m
    input_series:
      - {series: 'gpuwitness_build_info{hostname="a",namespace="gpuwitness",pod="old",container="agent"}', values: 1x7 stale}
      - {series: 'gpuwitness_container_last_fault_timestamp_seconds{hostname="a",namespace="gpuwitness",pod="old",container="agent",pci_bus_id="p0",exported_namespace="serving",exported_pod="chat-0",exported_container="vllm",role="culprit",layer="application",cause="Xid 31"}', values: _x5 300x2 stale}
      - {series: 'gpuwitness_last_incident_timestamp_seconds{hostname="a",namespace="gpuwitness",pod="old",pci_bus_id="p0",cause="Xid 31",layer="application",action="restart-application"}', values: _x5 300x2 stale}
      - {series: 'gpuwitness_build_info{hostname="a",namespace="gpuwitness",pod="new",container="agent"}', values: _x14 1x26}
      - {series: 'gpuwitness_container_last_fault_timestamp_seconds{hostname="a",namespace="gpuwitness",pod="new",container="agent",pci_bus_id="p0",exported_namespace="serving",exported_pod="chat-0",exported_container="vllm",role="culprit",layer="application",cause="Xid 31"}', values: _x14 300x26}
      - {series: 'gpuwitness_last_incident_timestamp_seconds{hostname="a",namespace="gpuwitness",pod="new",pci_bus_id="p0",cause="Xid 31",layer="application",action="restart-application"}', values: _x14 300x26}
    promql_expr_test:
      - *culprit-alone
      - expr: sum(count_over_time(ALERTS{alertstate="firing"}[2h]))
        eval_time: 40m
        exp_samples: [{labels: '{}', value: 15}]

  - name: a failed GPU elsewhere on the node does not hide an application's own fault
    interval: 1m
    input_series:
      - *agent
      - *incident
      - *culprit
      - {series: 'gpuwitness_gpu_state{hostname="a",pci_bus_id="p7",state="failed"}', values: 1x40}
    promql_expr_test: [*culprit-alone]

  - name: a fault that is charged to nobody has no namespace
    interval: 1m
    input_series: [*agent, *incident]
    promql_expr_test:
      - &no-namespace
        expr: *fired
        eval_time: 40m
        exp_samples: [{labels: '{alertname="GPUApplicationFaultUnattributed"}', value: 1}]

  - name: nor has one with the pod labels turned off
    interval: 1m
    input_series:
      - *agent
      - *incident
      - {series: 'gpuwitness_container_last_fault_timestamp_seconds{hostname="a",pci_bus_id="p0",role="culprit",layer="application",cause="Xid 31"}', values: _x5 300x35}
    promql_expr_test: [*no-namespace]

  - name: and the agent's own pod is then never taken for the culprit
    interval: 1m
    input_series:
      - {series: 'gpuwitness_build_info{hostname="a",namespace="gpuwitness",pod="agent-1",container="agent"}', values: 1x9 stale _x3 1x26}
      - *incident
      - {series: 'gpuwitness_container_last_fault_timestamp_seconds{hostname="a",namespace="gpuwitness",pod="agent-1",container="agent",pci_bus_id="p0",role="culprit",layer="application",cause="Xid 31"}', values: _x5 300x4 stale _x3 300x26}
    promql_expr_test: [*no-namespace]
