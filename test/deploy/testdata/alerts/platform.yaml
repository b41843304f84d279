# The device plugin, capacity and monitoring. The kube_ series have the names and
# labels of kube-state-metrics v2.
rule_files: [../../../../deploy/chart/files/rules.yaml]
evaluation_interval: 1m
tests:
  - name: a dead plugin, and the pod that waits for it, reach only the plugin's owner
    interval: 1m
    input_series:
      - &agent {series: 'gpuwitness_build_info{hostname="a"}', values: 1x60}
      - &gpu0 {series: 'gpuwitness_gpu_state{hostname="a",pci_bus_id="p0",state="failed"}', values: 0x60}
      - &gpu1 {series: 'gpuwitness_gpu_state{hostname="a",pci_bus_id="p1",state="failed"}', values: 0x60}
      # The gap is a restart of the agent.
      - &dead-plugin {series: 'gpuwitness_device_plugin_registered{hostname="a"}', values: 1x4 0x24 stale _x7 0x22}
      - &wants-two {series: 'kube_pod_container_resource_requests{namespace="ml",pod="train",container="main",resource="nvidia_com_gpu",unit="integer"}', values: 2x60}
      - &unschedulable {series: 'kube_pod_status_unschedulable{namespace="ml",pod="train"}', values: 1x60}
      - &pending {series: 'kube_pod_status_phase{namespace="ml",pod="train",phase="Pending"}', values: 1x60}
      - &created {series: 'kube_pod_created{namespace="ml",pod="train"}', values: 0x60}
    promql_expr_test:
      - expr: &fired count by (alertname, layer) (count_over_time(ALERTS{alertstate="firing"}[2h]))
        eval_time: 60m
        exp_samples: [&plugin-down {labels: '{alertname="GPUDevicePluginDown",layer="device-plugin"}', value: 1}]
      - expr: sum(count_over_time(ALERTS{alertstate="firing"}[2h]))
        eval_time: 60m
        exp_samples: [{labels: '{}', value: 53}]

  - name: a plugin that is back in two minutes alerts nobody
    interval: 1m
    input_series:
      - *agent
      - {series: 'gpuwitness_device_plugin_registered{hostname="a"}', values: 1x4 0 0 1x53}
    promql_expr_test:
      - &nothing {expr: *fired, eval_time: 60m, exp_samples: []}

  - name: a healthy GPU that is withheld is the plugin's
    interval: 1m
    input_series:
      - *agent
      - {series: 'gpuwitness_gpu_mismatch{hostname="a",pci_bus_id="p0",kind="withheld"}', values: 1x60}
    promql_expr_test:
      - {expr: *fired, eval_time: 60m, exp_samples: [{labels: '{alertname="GPUWithheld",layer="device-plugin"}', value: 1}]}

  - name: a full cluster is a matter of capacity
    interval: 1m
    input_series:
      - *agent
      - *gpu0
      - *wants-two
      # A second replica of kube-state-metrics, and a resource that is no count of GPUs.
      - {series: 'kube_pod_container_resource_requests{instance="2",namespace="ml",pod="train",container="main",resource="nvidia_com_gpu",unit="integer"}', values: 2x60}
      - {series: 'kube_pod_container_resource_requests{namespace="ml",pod="train",container="main",resource="nvidia_com_gpumem",unit="integer"}', values: 8000x60}
      - *unschedulable
      - *pending
      - *created
    promql_expr_test:
      - {expr: *fired, eval_time: 60m, exp_samples: [&capacity {labels: '{alertname="GPUPodsPending",layer="capacity"}', value: 1}]}
    alert_rule_test:
      - {alertname: GPUPodsPending, eval_time: 15m, exp_alerts: []}
      - alertname: GPUPodsPending
        eval_time: 21m
        exp_alerts:
          - exp_labels: {service: gpuwitness, layer: capacity, severity: warning}
            exp_annotations:
              summary: "Pods have been Pending for over 15 minutes; GPUs awaited: 2"
              description: "Failed GPUs and device plugins that are down do not account for it. See: kubectl gpuwitness why -n NAMESPACE POD"
              runbook_url: docs/alerts.md#gpupodspending

  - name: so is a wait for more GPUs than a repair would give back
    interval: 1m
    input_series: [*agent, *gpu0, *dead-plugin, *wants-two, *unschedulable, *pending, *created]
    promql_expr_test:
      - {expr: *fired, eval_time: 60m, exp_samples: [*plugin-down, *capacity]}

  - name: a pod that wants no GPU, or has its node and is pulling an image, is not
    interval: 1m
    input_series:
      - *agent
      - {series: 'kube_pod_container_resource_requests{namespace="ml",pod="train",container="main",resource="cpu",unit="core"}', values: 64x60}
      - *unschedulable
      - *pending
      - *created
      - {series: 'kube_pod_container_resource_requests{namespace="ml",pod="big",container="main",node="a",resource="nvidia_com_gpu"}', values: 1x60}
      - {series: 'kube_pod_status_phase{namespace="ml",pod="big",phase="Pending"}', values: 1x60}
      - {series: 'kube_pod_created{namespace="ml",pod="big"}', values: 0x60}
    promql_expr_test: [*nothing]

  - name: a blind agent is one alert, whichever sources are down
    interval: 1m
    input_series:
      - *agent
      - {series: 'gpuwitness_blind{hostname="a"}', values: 1x60}
      - {series: 'gpuwitness_source_up{hostname="a",source="kmsg"}', values: 0x60}
      - &no-nvml {series: 'gpuwitness_source_up{hostname="a",source="nvml"}', values: 0x60}
      - {series: 'gpuwitness_gpu_state{hostname="a",pci_bus_id="p0",state="unknown"}', values: 1x60}
      - {series: 'gpuwitness_gpu_action{hostname="a",pci_bus_id="p0",action="fix-access"}', values: 1x60}
    promql_expr_test:
      - {expr: *fired, eval_time: 60m, exp_samples: [{labels: '{alertname="GPUMonitoringBlind",layer="monitoring"}', value: 1}]}

  - name: a lost source and a silent probe are tickets
    interval: 1m
    input_series:
      - *agent
      - *no-nvml
      - {series: 'gpuwitness_probe_silent{hostname="a",namespace="ml",pod="train",container="main"}', values: 1x60}
    promql_expr_test:
      - expr: count by (alertname, severity) (ALERTS{alertstate="firing"})
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="GPUWitnessSourceDown",severity="warning"}', value: 1}
          - {labels: '{alertname="GPUProbeSilent",severity="warning"}', value: 1}

  - name: an agent is missed on a Ready node, whether its scrape fails or it was never scheduled
    interval: 1m
    input_series:
      - *agent
      - {series: 'kube_node_status_capacity{node="a",resource="nvidia_com_gpu"}', values: 8x60}
      - {series: 'up{job="gpuwitness",hostname="crashing"}', values: 0x60}
      - {series: 'kube_node_status_capacity{node="unlabelled",resource="nvidia_com_gpu"}', values: 8x60}
      - {series: 'kube_node_status_condition{node="unlabelled",condition="Ready",status="true"}', values: 1x60}
      - {series: 'up{job="gpuwitness",hostname="powered-off"}', values: 0x60}
      - {series: 'kube_node_status_condition{node="powered-off",condition="Ready",status="true"}', values: 0x60}
      - {series: 'up{job="gpuwitness",hostname="upgrading"}', values: 0x9 1x50}
    promql_expr_test:
      - expr: count by (alertname, hostname) (count_over_time(ALERTS{alertstate="firing"}[2h]))
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="GPUWitnessDown",hostname="crashing"}', value: 1}
          - {labels: '{alertname="GPUWitnessDown",hostname="unlabelled"}', value: 1}

  - name: no agent at all is an alert
    interval: 1m
    input_series: []
    promql_expr_test:
      - {expr: *fired, eval_time: 60m, exp_samples: [{labels: '{alertname="GPUWitnessAbsent",layer="monitoring"}', value: 1}]}

  - name: unless the GPU nodes are scaled to zero
    interval: 1m
    input_series:
      - {series: 'kube_daemonset_status_desired_number_scheduled{namespace="gpuwitness",daemonset="gpuwitness"}', values: 0x60}
    promql_expr_test: [*nothing]
