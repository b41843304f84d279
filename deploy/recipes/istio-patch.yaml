# Sends the probe straight to the agent, past an Istio sidecar that allows only
# registered services. If the annotation is there already, add ",9479" to it instead.
#
#   kubectl patch deployment NAME --patch-file istio-patch.yaml
spec:
  template:
    metadata:
      annotations:
        traffic.sidecar.istio.io/excludeOutboundPorts: "9479"
