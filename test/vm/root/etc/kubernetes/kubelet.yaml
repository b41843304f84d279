apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {x509: {clientCAFile: /etc/kubernetes/ca.crt}}
tlsCertFile: /etc/kubernetes/kubelet.crt
tlsPrivateKeyFile: /etc/kubernetes/kubelet.key
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupDriver: systemd
# These would only keep the one slow processor busy.
localStorageCapacityIsolation: false
makeIPTablesUtilChains: false
resolvConf: ""
# Nothing serves DNS here; naming an address avoids a warning Event per pod.
clusterDNS: [10.99.0.1]
# Images cannot be pulled again.
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 100Mi}
