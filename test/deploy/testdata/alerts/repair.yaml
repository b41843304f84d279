# The alerts about the budget and the controller. See hardware.yaml for the conventions.
rule_files: [../../../../deploy/chart/files/rules.yaml]
evaluation_interval: 1m
tests:
  - name: a full budget is one alert, which counts each node that waits once
    interval: 1m
    input_series:
      - &agent {series: 'gpuwitness_build_info{hostname="a"}', values: 1x60}
      - {series: 'gpuwitness_problem{hostname="a",layer="monitoring",kind="node",code="budget-full"}', values: 1x60}
      - {series: 'gpuwitness_repair{hostname="a",step="Waiting",stuck="false"}', values: 1x60}
      - {series: 'gpuwitness_repair{hostname="b",step="Waiting",stuck="false"}', values: 1x60}
      - {series: 'gpuwitness_problem{hostname="c",layer="monitoring",kind="node",code="budget-full"}', values: 1x60}
      - {series: 'gpuwitness_repair{hostname="d",step="Resetting",stuck="false"}', values: 1x60}
    promql_expr_test:
      - expr: &fired count by (alertname, layer) (count_over_time(ALERTS{alertstate="firing"}[2h]))
        eval_time: 60m
        exp_samples: [{labels: '{alertname="GPUBudgetFull",layer="hardware"}', value: 1}]
    alert_rule_test:
      - alertname: GPUBudgetFull
        eval_time: 60m
        exp_alerts:
          - exp_labels: {service: gpuwitness, layer: hardware, severity: warning}
            exp_annotations:
              summary: "The budget for remedies is full; nodes with a failed GPU that wait: 3"
              description: "New pods can still land on those GPUs. For who holds the budget: kubectl gpuwitness status"
              runbook_url: docs/alerts.md#gpubudgetfull

  - name: a short wait, and a repair that goes well, alert nobody
    interval: 1m
    input_series:
      - *agent
      - {series: 'gpuwitness_repair{hostname="a",step="Waiting",stuck="false"}', values: 1x10 stale}
      - {series: 'gpuwitness_repair{hostname="a",step="Testing",stuck="false"}', values: _x11 1x49}
      - {series: 'up{job="gpuwitness-controller",instance="leader"}', values: 1x60}
      - {series: 'up{job="gpuwitness-controller",instance="standby"}', values: 0x60}
    promql_expr_test:
      - {expr: *fired, eval_time: 60m, exp_samples: []}

  - name: a stuck repair is the hardware's owner's
    interval: 1m
    input_series:
      - *agent
      - {series: 'gpuwitness_repair{hostname="a",step="Testing",stuck="true"}', values: 1x60}
    promql_expr_test:
      - {expr: *fired, eval_time: 60m, exp_samples: [{labels: '{alertname="GPURepairStuck",layer="hardware"}', value: 1}]}

  - name: a controller that does not answer is the platform's
    interval: 1m
    input_series:
      - *agent
      - {series: 'up{job="gpuwitness-controller"}', values: 0x60}
    promql_expr_test:
      - {expr: *fired, eval_time: 60m, exp_samples: [{labels: '{alertname="GPUWitnessControllerDown",layer="monitoring"}', value: 1}]}
