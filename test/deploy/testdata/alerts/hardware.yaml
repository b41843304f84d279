# Each series has one sample a minute. `fired` lists every alert that ever fired,
# so each case also shows who was left alone.
rule_files: [../../../../deploy/chart/files/rules.yaml]
evaluation_interval: 1m
tests:
  - name: a lost GPU and all its symptoms reach only the hardware's owner
    interval: 1m
    input_series:
      - &agent {series: 'gpuwitness_build_info{hostname="a"}', values: 1x90}
      - {series: 'gpuwitness_gpu_state{hostname="a",gpu="0",UUID="U0",pci_bus_id="p0",state="failed"}', values: 0x4 1x85}
      - {series: 'gpuwitness_gpu_action{hostname="a",gpu="0",UUID="U0",pci_bus_id="p0",action="reboot-node"}', values: _x5 1x85}
      - {series: 'gpuwitness_last_incident_timestamp_seconds{hostname="a",gpu="0",pci_bus_id="p0",cause="Xid 79",layer="hardware",action="reboot-node"}', values: _x5 300x85}
      - {series: 'gpuwitness_container_last_fault_timestamp_seconds{hostname="a",pci_bus_id="p0",namespace="ml",pod="train",container="main",role="victim",layer="hardware",cause="Xid 79"}', values: _x5 300x60}
      # The victim's kernel on the next GPU was reading the lost one.
      - {series: 'gpuwitness_last_incident_timestamp_seconds{hostname="a",gpu="1",pci_bus_id="p1",cause="Xid 31",layer="application",action="restart-application"}', values: _x5 300x85}
      - {series: 'gpuwitness_container_last_fault_timestamp_seconds{hostname="a",pci_bus_id="p1",namespace="ml",pod="train",container="main",role="culprit",layer="application",cause="Xid 31"}', values: _x5 300x60}
      # A later pod is given the dead GPU.
      - {series: 'gpuwitness_container_last_fault_timestamp_seconds{hostname="a",pci_bus_id="p0",namespace="ml",pod="next",container="main",role="culprit",layer="application",cause="Xid 13"}', values: _x30 1800x60}
      # The driver asks for a reboot on the healthy GPU too.
      - {series: 'gpuwitness_gpu_state{hostname="a",gpu="1",pci_bus_id="p1",state="failed"}', values: 0x90}
      - {series: 'gpuwitness_gpu_state{hostname="a",gpu="1",pci_bus_id="p1",state="draining"}', values: 0x4 1x85}
      - {series: 'gpuwitness_gpu_action{hostname="a",gpu="1",pci_bus_id="p1",action="reboot-node"}', values: _x5 1x85}
      # The plugin and NVML hang.
      - {series: 'gpuwitness_device_plugin_registered{hostname="a"}', values: 1x4 0x85}
      - {series: 'gpuwitness_gpu_mismatch{hostname="a",pci_bus_id="p1",kind="withheld"}', values: _x6 1x84}
      - {series: 'gpuwitness_source_up{hostname="a",source="nvml"}', values: 1x4 0x85}
      - {series: 'gpuwitness_blind{hostname="a"}', values: 0x59 1x30}
      # The victim's replacement has nowhere to go.
      - {series: 'kube_pod_container_resource_requests{namespace="ml",pod="train-2",container="main",resource="nvidia_com_gpu"}', values: _x6 2x84}
      - {series: 'kube_pod_status_unschedulable{namespace="ml",pod="train-2"}', values: _x6 1x84}
      - {series: 'kube_pod_status_phase{namespace="ml",pod="train-2",phase="Pending"}', values: _x6 1x84}
      - {series: 'kube_pod_created{namespace="ml",pod="train-2"}', values: _x6 360x84}
    promql_expr_test:
      - expr: &fired count by (alertname, layer) (count_over_time(ALERTS{alertstate="firing"}[2h]))
        eval_time: 90m
        exp_samples: [{labels: '{alertname="GPUFailed",layer="hardware"}', value: 1}]
    alert_rule_test:
      - alertname: GPUFailed
        eval_time: 5m
        exp_alerts:
          - exp_labels: {service: gpuwitness, layer: hardware, severity: critical, hostname: a, pci_bus_id: p0, action: reboot-node}
            exp_annotations:
              summary: "GPU p0 on a has failed: reboot-node"
              description: "Cordon the node, then repair it. For the cause and the pods hit: kubectl describe node a"
              runbook_url: docs/alerts.md#gpufailed

  - name: an upgrade of the agent neither ends nor repeats an alert, nor lets a symptom through
    interval: 1m
    input_series:
      - {series: 'gpuwitness_build_info{hostname="a",pod="old",version="1"}', values: 1x9 stale}
      - {series: 'gpuwitness_gpu_state{hostname="a",pod="old",gpu="0",pci_bus_id="p0",state="failed"}', values: 0x4 1x4 stale}
      - {series: 'gpuwitness_gpu_action{hostname="a",pod="old",gpu="0",pci_bus_id="p0",action="reset-gpu"}', values: _x5 1x4 stale}
      - {series: 'gpuwitness_last_incident_timestamp_seconds{hostname="a",pod="old",gpu="0",pci_bus_id="p0",cause="Xid 48",layer="hardware",action="reset-gpu"}', values: _x5 300x4 stale}
      - {series: 'up{job="gpuwitness",hostname="a",pod="new"}', values: _x10 0x7 1x42}
      - {series: 'gpuwitness_build_info{hostname="a",pod="new",version="2"}', values: _x18 1x42}
      - {series: 'gpuwitness_blind{hostname="a",pod="new"}', values: _x18 1 0x41}
      - {series: 'gpuwitness_gpu_state{hostname="a",pod="new",pci_bus_id="p0",state="failed"}', values: _x18 1x21 0x20}
      - {series: 'gpuwitness_gpu_action{hostname="a",pod="new",pci_bus_id="p0",action="reset-gpu"}', values: _x18 1x21 stale}
      - {series: 'gpuwitness_last_incident_timestamp_seconds{hostname="a",pod="new",pci_bus_id="p0",cause="Xid 48",layer="hardware",action="reset-gpu"}', values: _x18 300x42}
    promql_expr_test:
      # Every minute from the fault at 5 until 15 after the repair at 40.
      - expr: sum by (alertname) (count_over_time(ALERTS{alertstate="firing"}[2h]))
        eval_time: 60m
        exp_samples: [{labels: '{alertname="GPUFailed"}', value: 50}]
      - expr: *fired
        eval_time: 60m
        exp_samples: [{labels: '{alertname="GPUFailed",layer="hardware"}', value: 1}]

  - name: a pending remap is one ticket, and a GPU to watch is none
    interval: 1m
    input_series:
      - *agent
      - {series: 'gpuwitness_gpu_state{hostname="a",pci_bus_id="p0",state="draining"}', values: 0x4 1x85}
      - {series: 'gpuwitness_gpu_action{hostname="a",pci_bus_id="p0",action="reset-when-idle"}', values: _x5 1x85}
      - {series: 'gpuwitness_last_incident_timestamp_seconds{hostname="a",pci_bus_id="p0",cause="Xid 63",layer="hardware",action="reset-when-idle"}', values: _x5 300x85}
      - {series: 'gpuwitness_gpu_state{hostname="a",pci_bus_id="p1",state="degraded"}', values: 0x4 1x85}
      - {series: 'gpuwitness_gpu_action{hostname="a",pci_bus_id="p1",action="watch"}', values: _x5 1x85}
      - {series: 'gpuwitness_last_incident_timestamp_seconds{hostname="a",pci_bus_id="p1",cause="Xid 92",layer="hardware",action="watch"}', values: _x5 300x85}
      - {series: 'gpuwitness_last_incident_timestamp_seconds{hostname="a",pci_bus_id="p2",cause="Xid 45",layer="hardware",action="none"}', values: _x5 300x85}
    promql_expr_test:
      - expr: *fired
        eval_time: 90m
        exp_samples: [{labels: '{alertname="GPUNeedsMaintenance",layer="hardware"}', value: 1}]

  - name: a contained ECC error is the hardware's, although one application lost its work
    interval: 1m
    input_series:
      - *agent
      - {series: 'gpuwitness_gpu_action{hostname="a",pci_bus_id="p0",action="none"}', values: 1x90}
      - {series: 'gpuwitness_last_incident_timestamp_seconds{hostname="a",pci_bus_id="p0",cause="Xid 94",layer="hardware",action="restart-application"}', values: _x5 300x85}
      - {series: 'gpuwitness_container_last_fault_timestamp_seconds{hostname="a",pci_bus_id="p0",namespace="ml",pod="train",container="main",role="victim",layer="hardware",cause="Xid 94"}', values: _x5 300x60}
      - {series: 'gpuwitness_gpu_mismatch{hostname="a",pci_bus_id="p0",kind="withheld"}', values: _x6 1x18 stale}
    promql_expr_test:
      - expr: *fired
        eval_time: 90m
        exp_samples: [{labels: '{alertname="GPUHardwareFault",layer="hardware"}', value: 1}]

  - name: an agent that returns with old incidents alerts nobody
    interval: 1m
    input_series:
      - {series: 'gpuwitness_build_info{hostname="a"}', values: 1x1 stale _x7 1x80}
      - {series: 'gpuwitness_xids_total{hostname="a",pci_bus_id="p0",xid="94"}', values: _x30 5x60}
      - {series: 'gpuwitness_last_incident_timestamp_seconds{hostname="a",pci_bus_id="p0",cause="Xid 94",layer="hardware",action="restart-application"}', values: _x30 60x60}
      - {series: 'gpuwitness_last_incident_timestamp_seconds{hostname="a",pci_bus_id="p1",cause="Xid 31",layer="application",action="restart-application"}', values: _x30 60x60}
      - {series: 'gpuwitness_container_last_fault_timestamp_seconds{hostname="a",pci_bus_id="p1",namespace="ml",pod="train",container="main",role="culprit",layer="application",cause="Xid 31"}', values: _x30 60x30}
    promql_expr_test:
      - {expr: *fired, eval_time: 90m, exp_samples: []}
