# Lets probes reach the agent under Cilium, where an ipBlock does not match a node
# by default. Apply it in each namespace that denies egress.
apiVersion: cilium.io/v2
kind: CiliumNetworkPolicy
metadata:
  name: allow-gpuwitness-probe
spec:
  endpointSelector: {}
  # It only allows: a pod with no other policy keeps all its egress.
  enableDefaultDeny: {egress: false, ingress: false}
  egress:
    - toEntities: [host] # the pod's own node
      toPorts:
        - ports:
            - {port: "9479", protocol: TCP}
