# The alerts that come from gpuwitness_problem. See hardware.yaml for the conventions.
rule_files: [../../../../deploy/chart/files/rules.yaml]
evaluation_interval: 1m
tests:
  - name: a port that is down reaches only the network's owner, and once
    interval: 1m
    input_series:
      - &agent {series: 'gpuwitness_build_info{hostname="a"}', values: 1x60}
      - {series: 'gpuwitness_problem{hostname="a",layer="network",kind="nic",subject="mlx5_0",code="nic-port-down",state="failed",action="inspect"}', values: _x5 1x55}
      - {series: 'gpuwitness_problem{hostname="a",layer="network",kind="nic",subject="mlx5_0",code="nic-flapping",state="degraded",action="inspect"}', values: _x5 1x55}
      # Its peers resend what it no longer takes.
      - {series: 'gpuwitness_problem{hostname="b",layer="network",kind="nic",subject="mlx5_0",code="nic-retries",state="degraded",action="watch"}', values: _x5 1x55}
    promql_expr_test:
      - expr: &fired count by (alertname, layer) (count_over_time(ALERTS{alertstate="firing"}[2h]))
        eval_time: 60m
        exp_samples: [{labels: '{alertname="GPUNetworkDown",layer="network"}', value: 1}]

  - name: a port that flaps is a warning, and its short outages page nobody
    interval: 1m
    input_series:
      - *agent
      - {series: 'gpuwitness_problem{hostname="a",layer="network",kind="nic",subject="mlx5_0",code="nic-port-down",state="failed",action="inspect"}', values: _ 1 stale 1 stale 1 stale}
      - {series: 'gpuwitness_problem{hostname="a",layer="network",kind="nic",subject="mlx5_0",code="nic-flapping",state="degraded",action="inspect"}', values: _x5 1x55}
    promql_expr_test:
      - {expr: *fired, eval_time: 60m, exp_samples: [{labels: '{alertname="GPUNetworkDegraded",layer="network"}', value: 1}]}

  - name: a problem of no one GPU reaches the hardware's owner, unless a failed GPU has already
    interval: 1m
    input_series:
      - *agent
      - {series: 'gpuwitness_problem{hostname="a",layer="hardware",kind="node",code="pcie-fatal-error",state="degraded",action="inspect"}', values: 1x60}
      - {series: 'gpuwitness_problem{hostname="b",layer="hardware",kind="node",code="pcie-fatal-error",state="degraded",action="inspect"}', values: 1x60}
      - {series: 'gpuwitness_gpu_state{hostname="b",pci_bus_id="p0",state="failed"}', values: 1x60}
    promql_expr_test:
      - {expr: *fired, eval_time: 60m, exp_samples: [{labels: '{alertname="GPUNodeProblem",layer="hardware"}', value: 1}]}

  - name: a restart that does not work is the platform's
    interval: 1m
    input_series:
      - *agent
      - {series: 'gpuwitness_problem{hostname="a",layer="monitoring",kind="pod",code="restart-stuck"}', values: 1x60}
      - {series: 'gpuwitness_problem{hostname="a",layer="monitoring",kind="node",code="journal-incomplete"}', values: 1x60}
    promql_expr_test:
      - {expr: *fired, eval_time: 60m, exp_samples: [{labels: '{alertname="GPUWitnessCannotRestart",layer="monitoring"}', value: 1}]}

  - name: a stall is its owner's, once for a pod, and pages nobody else
    interval: 1m
    input_series:
      - *agent
      - {series: 'gpuwitness_problem{hostname="a",layer="application",kind="pod",code="gpu-stalled",state="healthy",action="watch"}', values: _x5 1x55}
      - {series: 'gpuwitness_container_stalled{hostname="a",namespace="ml",pod="train-0",container="first"}', values: _x5 1x55}
      - {series: 'gpuwitness_container_stalled{hostname="a",namespace="ml",pod="train-0",container="second"}', values: _x5 1x55}
    promql_expr_test:
      - {expr: *fired, eval_time: 60m, exp_samples: [{labels: '{alertname="GPUStalled",layer="application"}', value: 1}]}
