# Prometheus rules for gpuwitness. docs/alerts.md has each alert's runbook.
# They need Prometheus 2.42 or later.
#
# An agent that restarts takes its series with it for a while. So no alert keeps
# a label of the scrape target, a state keeps firing for 15 minutes after it was
# last seen, and whatever silences an alert is remembered for as long. A GPU goes
# by its PCI address, the one name that a lost GPU is sure to keep.
groups:
  # One group, so that each alert sees the records of the same evaluation.
  - name: gpuwitness
    rules:
      - record: gpuwitness:gpu_failed:recent
        expr: |
          max by (cluster, hostname, pci_bus_id) (max_over_time(gpuwitness_gpu_state{state="failed"}[15m])) == 1

      # The agent dates each fault, so the first of a code is seen. increase()
      # would miss it: a counter's series is born at 1.
      - record: gpuwitness:incident:recent
        expr: |
          max by (cluster, hostname, pci_bus_id, cause, layer, action) (
            max_over_time(gpuwitness_last_incident_timestamp_seconds{action!~"none|watch"}[15m])
          ) > time() - 15 * 60

      # A scrape without honor_labels renames the workload's labels. With the pod
      # labels turned off, any that remain name the agent, as on its build_info.
      - record: gpuwitness:workload_last_fault:timestamp_seconds
        expr: |
          max by (cluster, hostname, pci_bus_id, namespace, pod, container, role, layer, cause) (
            label_replace(label_replace(label_replace(
              gpuwitness_container_last_fault_timestamp_seconds,
              "namespace", "$1", "exported_namespace", "(.+)"),
              "pod", "$1", "exported_pod", "(.+)"),
              "container", "$1", "exported_container", "(.+)")
            unless on (cluster, hostname, namespace, pod) gpuwitness_build_info
          )

      - record: gpuwitness:workload_fault:recent
        expr: |
          max_over_time(gpuwitness:workload_last_fault:timestamp_seconds[15m]) > time() - 15 * 60

      # Every GPU of a node that waits for a repair, or for its device plugin.
      - record: gpuwitness:gpus_out_of_service:count
        expr: |
          count by (cluster) (
            max by (cluster, hostname, pci_bus_id) (max_over_time(gpuwitness_gpu_state{state="failed"}[15m]))
            and on (cluster, hostname) (
              gpuwitness:gpu_failed:recent or min_over_time(gpuwitness_device_plugin_registered[15m]) == 0
            )
          )

      # From kube-state-metrics. A pod with no node has no `node` label.
      - record: gpuwitness:gpus_awaited:sum
        expr: |
          sum by (cluster) (
            max by (cluster, namespace, pod, container, resource) (
              kube_pod_container_resource_requests{resource=~"nvidia_com_(gpu|gpu_shared|mig_.+)", node=""}
            )
            and on (cluster, namespace, pod) kube_pod_status_unschedulable == 1
            and on (cluster, namespace, pod) kube_pod_status_phase{phase="Pending"} == 1
            and on (cluster, namespace, pod) kube_pod_created < time() - 15 * 60
          )

      - alert: GPUFailed
        expr: |
          max by (cluster, hostname, pci_bus_id, action) (
            gpuwitness_gpu_action == 1
            and on (cluster, hostname, pci_bus_id) gpuwitness_gpu_state{state="failed"} == 1
          )
        keep_firing_for: 15m
        labels: {service: gpuwitness, layer: hardware, severity: critical}
        annotations:
          summary: "GPU {{ $labels.pci_bus_id }} on {{ $labels.hostname }} has failed: {{ $labels.action }}"
          description: "Cordon the node, then repair it. For the cause and the pods hit: kubectl describe node {{ $labels.hostname }}"
          runbook_url: docs/alerts.md#gpufailed

      # After a failure, the driver may ask for a reboot on the node's other GPUs too.
      - alert: GPUNeedsMaintenance
        expr: |
          max by (cluster, hostname, pci_bus_id, action) (
            gpuwitness_gpu_action{action!~"none|watch|fix-access"} == 1
            and on (cluster, hostname, pci_bus_id) gpuwitness_gpu_state{state=~"degraded|draining"} == 1
          )
          unless on (cluster, hostname) gpuwitness:gpu_failed:recent
        for: 10m
        keep_firing_for: 15m
        labels: {service: gpuwitness, layer: hardware, severity: warning}
        annotations:
          summary: "GPU {{ $labels.pci_bus_id }} on {{ $labels.hostname }} needs maintenance: {{ $labels.action }}"
          description: "It still works, so running pods can finish. For the cause: kubectl describe node {{ $labels.hostname }}"
          runbook_url: docs/alerts.md#gpuneedsmaintenance

      # A hardware fault that left no state for the two alerts above.
      - alert: GPUHardwareFault
        expr: |
          max without (layer) (gpuwitness:incident:recent{layer="hardware"})
          unless on (cluster, hostname) gpuwitness:gpu_failed:recent
          unless on (cluster, hostname, pci_bus_id)
            max_over_time(gpuwitness_gpu_action{action!~"none|watch|fix-access"}[15m]) == 1
        labels: {service: gpuwitness, layer: hardware, severity: warning}
        annotations:
          summary: "{{ $labels.cause }} on GPU {{ $labels.pci_bus_id }} of {{ $labels.hostname }}: {{ $labels.action }}"
          description: "The hardware faulted, and the GPU is still in service. For the pods hit: kubectl describe node {{ $labels.hostname }}"
          runbook_url: docs/alerts.md#gpuhardwarefault

      # The cause may be the NIC, the cable or the switch. What drops out and comes back is left to the next alert.
      - alert: GPUNetworkDown
        expr: |
          max by (cluster, hostname, subject, code) (gpuwitness_problem{layer="network", state="failed"}) == 1
        for: 1m
        keep_firing_for: 15m
        labels: {service: gpuwitness, layer: network, severity: critical}
        annotations:
          summary: "NIC {{ $labels.subject }} on {{ $labels.hostname }} is down: {{ $labels.code }}"
          description: "Jobs that span nodes fail or slow down there. For the pods that use it: kubectl describe node {{ $labels.hostname }}"
          runbook_url: docs/alerts.md#gpunetworkdown

      # Not for retries, whose action is to watch: every peer of a node that dies has them.
      - alert: GPUNetworkDegraded
        expr: |
          max by (cluster, hostname, subject, code) (gpuwitness_problem{layer="network", state="degraded", action!="watch"}) == 1
          unless on (cluster, hostname, subject) gpuwitness_problem{layer="network", state="failed"}
        for: 5m
        keep_firing_for: 15m
        labels: {service: gpuwitness, layer: network, severity: warning}
        annotations:
          summary: "NIC {{ $labels.subject }} on {{ $labels.hostname }} is unreliable or slow: {{ $labels.code }}"
          description: "It still works. For the cause and the pods that use it: kubectl describe node {{ $labels.hostname }}"
          runbook_url: docs/alerts.md#gpunetworkdegraded

      # What is wrong with the driver or an NVSwitch is no one GPU's state.
      - alert: GPUNodeProblem
        expr: |
          max by (cluster, hostname, code, action) (gpuwitness_problem{layer="hardware", kind="node", action!~"none|watch"}) == 1
          unless on (cluster, hostname) gpuwitness:gpu_failed:recent
        for: 5m
        keep_firing_for: 15m
        labels: {service: gpuwitness, layer: hardware, severity: warning}
        annotations:
          summary: "The GPU driver or an NVSwitch on {{ $labels.hostname }} has a problem ({{ $labels.code }}): {{ $labels.action }}"
          description: "No one GPU is named. For the cause: kubectl gpuwitness status {{ $labels.hostname }}"
          runbook_url: docs/alerts.md#gpunodeproblem

      # One alert for the fleet, since each of these nodes has its GPUFailed.
      - alert: GPUBudgetFull
        expr: |
          count by (cluster) (
            group by (cluster, hostname) (gpuwitness_problem{code="budget-full"} or gpuwitness_repair{step="Waiting"})
          )
        for: 15m
        keep_firing_for: 15m
        labels: {service: gpuwitness, layer: hardware, severity: warning}
        annotations:
          summary: "The budget for remedies is full; nodes with a failed GPU that wait: {{ $value }}"
          description: "New pods can still land on those GPUs. For who holds the budget: kubectl gpuwitness status"
          runbook_url: docs/alerts.md#gpubudgetfull

      - alert: GPURepairStuck
        expr: |
          group by (cluster, hostname, step) (gpuwitness_repair{stuck="true"})
        for: 5m
        keep_firing_for: 15m
        labels: {service: gpuwitness, layer: hardware, severity: warning}
        annotations:
          summary: "The repair of a GPU on {{ $labels.hostname }} is stuck at {{ $labels.step }}"
          description: "It needs a person, and holds a slot of the budget. For what to do: kubectl gpuwitness status {{ $labels.hostname }}"
          runbook_url: docs/alerts.md#gpurepairstuck

      # Code also faults because its GPU has failed, or a peer that it was reading.
      - alert: GPUApplicationFault
        expr: |
          max by (cluster, hostname, namespace, pod, container, cause) (
            gpuwitness:workload_fault:recent{role="culprit", layer="application"}
            unless on (cluster, hostname, pci_bus_id) gpuwitness:gpu_failed:recent
            unless on (cluster, hostname, namespace, pod) gpuwitness:workload_fault:recent{layer="hardware"}
          )
        labels: {service: gpuwitness, layer: application, severity: warning}
        annotations:
          summary: "{{ $labels.cause }} came from the code of {{ $labels.namespace }}/{{ $labels.pod }}, container {{ $labels.container }}"
          description: "Its CUDA context is dead until it restarts. See: kubectl gpuwitness why -n {{ $labels.namespace }} {{ $labels.pod }}"
          runbook_url: docs/alerts.md#gpuapplicationfault

      # The agent has waited for ten minutes already.
      - alert: GPUStalled
        expr: |
          max by (cluster, hostname, namespace, pod) (gpuwitness_container_stalled) == 1
        keep_firing_for: 5m
        labels: {service: gpuwitness, layer: application, severity: warning}
        annotations:
          summary: "The GPUs of {{ with $labels.pod }}{{ $labels.namespace }}/{{ . }}{{ else }}a pod{{ end }} on {{ $labels.hostname }} have long done nothing but wait"
          description: "Its job may hang, and nothing stops it. The pod's Event GPUStalled gives the command that finds the rank."
          runbook_url: docs/alerts.md#gpustalled

      # It waits, because the line that names the culprit can come late.
      - alert: GPUApplicationFaultUnattributed
        expr: |
          max without (layer, action) (gpuwitness:incident:recent{layer="application"})
          unless on (cluster, hostname, pci_bus_id) gpuwitness:workload_fault:recent{role="culprit"}
          unless on (cluster, hostname) gpuwitness:gpu_failed:recent
        for: 2m
        labels: {service: gpuwitness, layer: application, severity: warning}
        annotations:
          summary: "{{ $labels.cause }} on GPU {{ $labels.pci_bus_id }} of {{ $labels.hostname }} came from code that the metrics do not name"
          description: "This is an application's fault. For what the agent knows: kubectl describe node {{ $labels.hostname }}"
          runbook_url: docs/alerts.md#gpuapplicationfaultunattributed

      # A lost GPU often takes the plugin with it.
      - alert: GPUDevicePluginDown
        expr: |
          max by (cluster, hostname) (gpuwitness_device_plugin_registered) == 0
          unless on (cluster, hostname) gpuwitness:gpu_failed:recent
        for: 3m
        keep_firing_for: 15m
        labels: {service: gpuwitness, layer: device-plugin, severity: critical}
        annotations:
          summary: "The GPU device plugin on {{ $labels.hostname }} is down"
          description: "Running pods keep their GPUs, and no new pod gets one. For the cause: kubectl describe node {{ $labels.hostname }}"
          runbook_url: docs/alerts.md#gpudeviceplugindown

      - alert: GPUWithheld
        expr: |
          count by (cluster, hostname) (max by (cluster, hostname, pci_bus_id) (gpuwitness_gpu_mismatch{kind="withheld"}) == 1)
          unless on (cluster, hostname) gpuwitness:gpu_failed:recent
          unless on (cluster, hostname) gpuwitness:incident:recent{layer="hardware"}
        for: 10m
        keep_firing_for: 15m
        labels: {service: gpuwitness, layer: device-plugin, severity: warning}
        annotations:
          summary: "The device plugin on {{ $labels.hostname }} withholds healthy GPUs: {{ $value }}"
          description: "It offers a GPU again only when it restarts. Read its log, then delete its pod; running pods keep their GPUs."
          runbook_url: docs/alerts.md#gpuwithheld

      # A wait that repairs would end belongs to those who repair.
      - alert: GPUPodsPending
        expr: |
          gpuwitness:gpus_awaited:sum > 0
          unless on (cluster) gpuwitness:gpus_awaited:sum <= on (cluster) gpuwitness:gpus_out_of_service:count
        for: 5m
        keep_firing_for: 15m
        labels: {service: gpuwitness, layer: capacity, severity: warning}
        annotations:
          summary: "Pods have been Pending for over 15 minutes; GPUs awaited: {{ $value }}"
          description: "Failed GPUs and device plugins that are down do not account for it. See: kubectl gpuwitness why -n NAMESPACE POD"
          runbook_url: docs/alerts.md#gpupodspending

      - alert: GPUMonitoringBlind
        expr: |
          max by (cluster, hostname) (gpuwitness_blind) == 1
          unless on (cluster, hostname) gpuwitness:gpu_failed:recent
        for: 10m
        keep_firing_for: 15m
        labels: {service: gpuwitness, layer: monitoring, severity: critical}
        annotations:
          summary: "gpuwitness is blind on {{ $labels.hostname }}"
          description: "Faults there go unseen or untraced, and probes pass. For the cure: kubectl describe node {{ $labels.hostname }}"
          runbook_url: docs/alerts.md#gpumonitoringblind

      - alert: GPUWitnessSourceDown
        expr: |
          max by (cluster, hostname, source) (gpuwitness_source_up) == 0
          unless on (cluster, hostname) gpuwitness_blind == 1
          unless on (cluster, hostname) gpuwitness:gpu_failed:recent
        for: 30m
        keep_firing_for: 15m
        labels: {service: gpuwitness, layer: monitoring, severity: warning}
        annotations:
          summary: "gpuwitness on {{ $labels.hostname }} has lost its source {{ $labels.source }}"
          description: "It still sees faults. `kubectl gpuwitness gpus {{ $labels.hostname }}` gives the cause and the cure."
          runbook_url: docs/alerts.md#gpuwitnesssourcedown

      # A scrape that fails, or a GPU node with no agent to scrape. A node that is
      # not Ready has alerts of its own.
      - alert: GPUWitnessDown
        expr: |
          group by (cluster, hostname) (
            up{job="gpuwitness"} == 0
            or label_replace(
              kube_node_status_capacity{resource=~"nvidia_com_(gpu|gpu_shared|mig_.+)"} > 0, "hostname", "$1", "node", "(.+)")
          )
          unless on (cluster, hostname) gpuwitness_build_info
          unless on (cluster, hostname) gpuwitness:gpu_failed:recent
          unless on (cluster, hostname) label_replace(
            kube_node_status_condition{condition="Ready", status="true"} == 0, "hostname", "$1", "node", "(.+)")
        for: 15m
        labels: {service: gpuwitness, layer: monitoring, severity: critical}
        annotations:
          summary: "No gpuwitness agent answers on {{ or $labels.hostname \"a GPU node\" }}"
          description: "No GPU alert can fire for that node. Exec probes there pass, and plain httpGet probes fail."
          runbook_url: docs/alerts.md#gpuwitnessdown

      # Not for a cluster whose GPU nodes are scaled to zero.
      - alert: GPUWitnessAbsent
        expr: |
          absent(gpuwitness_build_info)
          unless on () sum(kube_daemonset_status_desired_number_scheduled{daemonset=~".*gpuwitness.*"}) == 0
        for: 15m
        labels: {service: gpuwitness, layer: monitoring, severity: critical}
        annotations:
          summary: "Prometheus scrapes no gpuwitness agent"
          description: "No GPU fault can raise an alert. Check the DaemonSet, and that Prometheus selects the PodMonitor."
          runbook_url: docs/alerts.md#gpuwitnessabsent

      - alert: GPUWitnessControllerDown
        expr: |
          max by (cluster) (up{job="gpuwitness-controller"}) == 0
        for: 15m
        labels: {service: gpuwitness, layer: monitoring, severity: warning}
        annotations:
          summary: "The gpuwitness controller does not answer"
          description: "Agents go on, but no repair moves and no gang is restarted. Check its Deployment."
          runbook_url: docs/alerts.md#gpuwitnesscontrollerdown

      - alert: GPUWitnessCannotRestart
        expr: |
          max by (cluster, hostname, code) (gpuwitness_problem{code=~"runtime-unreachable|restart-stuck|restart-limited|setting-invalid"}) == 1
        for: 5m
        keep_firing_for: 15m
        labels: {service: gpuwitness, layer: monitoring, severity: warning}
        annotations:
          summary: "gpuwitness cannot restart containers on {{ $labels.hostname }}: {{ $labels.code }}"
          description: "A container that a fault hit may still be running there. `kubectl gpuwitness gpus {{ $labels.hostname }}` gives the cause."
          runbook_url: docs/alerts.md#gpuwitnesscannotrestart

      - alert: GPUProbeSilent
        expr: |
          group by (cluster, hostname) (gpuwitness_probe_silent > 0)
        for: 15m
        keep_firing_for: 15m
        labels: {service: gpuwitness, layer: monitoring, severity: warning}
        annotations:
          summary: "A probe on {{ $labels.hostname }} is configured, and never reaches the agent"
          description: "A GPU fault would not restart its container. The metric gpuwitness_probe_silent names the pod."
          runbook_url: docs/alerts.md#gpuprobesilent
