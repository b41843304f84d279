# An Alertmanager configuration that sends each layer's alerts to one owner.
# Merge the route, the inhibit rules and the receivers into your own, and give
# each receiver its pager or channel. See docs/alerts.md.
route:
  receiver: default
  routes:
    - matchers: [service="gpuwitness"]
      receiver: gpu-platform # the monitoring layer
      group_by: [cluster, layer, severity]
      # Long enough for a cause to arrive and silence its symptoms.
      group_wait: 1m
      routes:
        - matchers: [layer="hardware"]
          receiver: gpu-hardware
          group_by: [cluster, layer, hostname] # one page for a node, however many of its GPUs fail
        - matchers: [layer="network"]
          receiver: gpu-network # one page for a switch that takes many nodes' ports with it
        - matchers: [layer="device-plugin"]
          receiver: gpu-device-plugin
        - matchers: [layer="capacity"]
          receiver: gpu-capacity
        - matchers: [layer="application"]
          receiver: gpu-applications # namespaces with no route, and faults with no namespace
          group_by: [cluster, layer, namespace] # one message for a job, however many of its pods fault
          routes:
            # One of these for each team.
            - matchers: [namespace=~"serving|serving-.+"]
              receiver: team-serving

# The rules keep a symptom from firing once its cause is known. These silence one
# that was firing already.
inhibit_rules:
  - source_matchers: [service="gpuwitness", alertname="GPUFailed"]
    target_matchers: [service="gpuwitness", alertname!~"GPUFailed|GPURepairStuck", layer=~"hardware|device-plugin|monitoring"]
    equal: [cluster, hostname]
  - source_matchers: [service="gpuwitness", alertname="GPUNetworkDown"]
    target_matchers: [service="gpuwitness", alertname="GPUNetworkDegraded"]
    equal: [cluster, hostname, subject]
  - source_matchers: [service="gpuwitness", alertname="GPUDevicePluginDown"]
    target_matchers: [service="gpuwitness", alertname="GPUWithheld"]
    equal: [cluster, hostname]
  - source_matchers: [service="gpuwitness", alertname=~"GPUMonitoringBlind|GPUWitnessDown"]
    target_matchers: [service="gpuwitness", alertname=~"GPUWitnessSourceDown|GPUProbeSilent"]
    equal: [cluster, hostname]
  - source_matchers: [service="gpuwitness", alertname="GPUWitnessAbsent"]
    target_matchers: [service="gpuwitness", alertname="GPUWitnessDown"]
    equal: [cluster]

receivers:
  - name: default
  - name: gpu-applications
  - name: gpu-capacity
  - name: gpu-device-plugin
  - name: gpu-hardware
  - name: gpu-network
  - name: gpu-platform
  - name: team-serving
