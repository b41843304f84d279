# Lets probes reach the agent from a namespace that already denies egress by default.
# DO NOT apply it to another: it would deny all other egress there.
#
# The agent is on the node's network, where no pod selector reaches it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: allow-gpuwitness-probe
spec:
  podSelector: {}
  policyTypes: [Egress]
  egress:
    - to:
        - ipBlock: {cidr: 10.0.0.0/16} # replace with your nodes' addresses
      ports:
        - {port: 9479, protocol: TCP}
