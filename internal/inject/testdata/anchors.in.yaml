apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
    name: train
spec:
    replicatedJobs:
        - name: leader
          template:
              spec:
                  template: &pod
                      spec:
                          initContainers: []
                          containers:
                              - &trainer
                                name: trainer
                                image: trainer:1
                                env: &env
                                    - {name: A, value: "1"}
                                livenessProbe: &check
                                    httpGet: {port: 8443, scheme: HTTPS, path: "/ok?price=$(A)"}
                                startupProbe: *check
                                resources: {limits: {nvidia.com/mig-1g.10gb: 1, cpu: 8, memory: 1Gi}}
                              - <<: *trainer
                                name: second
                              - name: logs
                                image: logs:1
                                env: *env
                              - <<: *trainer
                                name: loader
                                resources: {}
                          volumes:
        - name: workers
          template:
              spec:
                  template: *pod
