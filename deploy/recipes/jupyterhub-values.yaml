# Values for the JupyterHub chart (Zero to JupyterHub). Every user's server gets the
# probe, and one with no GPU always passes it.
singleuser:
  initContainers:
    - name: install-gpuwitness-probe
      image: gpuwitness:0.1.0
      command: [/usr/local/bin/gpuwitness-probe, install, /gpuwitness]
      resources:
        limits: {cpu: 100m, memory: 64Mi}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
      volumeMounts:
        - {name: gpuwitness, mountPath: /gpuwitness}
  extraEnv:
    GPUWITNESS_HOST:
      valueFrom: {fieldRef: {fieldPath: status.hostIP}}
  storage:
    extraVolumes:
      - {name: gpuwitness, emptyDir: {}}
    extraVolumeMounts:
      - {name: gpuwitness, mountPath: /gpuwitness, readOnly: true}
  # The chart keeps users from private addresses, and so from the agent.
  networkPolicy:
    egress:
      - to:
          - ipBlock: {cidr: 10.0.0.0/16} # replace with your nodes' addresses
        ports:
          - {port: 9479, protocol: TCP}
hub:
  config:
    KubeSpawner:
      extra_container_config:
        livenessProbe:
          exec:
            # A bad kernel in one cell must not cost the user every notebook.
            command: [/gpuwitness/gpuwitness-probe, live, --fail-on, hardware]
          periodSeconds: 10
          timeoutSeconds: 10
          failureThreshold: 3
