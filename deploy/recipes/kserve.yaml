# A KServe InferenceService with the probe. The model's container is written
# inline, so add-probe does not reach it. Knative mode refuses an init container and
# a fieldRef unless they are switched on: see docs/protect.md.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: llm
  annotations:
    serving.kserve.io/deploymentMode: Standard # RawDeployment in older releases
spec:
  predictor:
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
    model:
      modelFormat: {name: huggingface}
      storageUri: hf://facebook/opt-125m
      resources:
        requests: {cpu: 4, memory: 16Gi}
        limits: {cpu: 4, memory: 16Gi, nvidia.com/gpu: 1}
      env:
        - name: GPUWITNESS_HOST
          valueFrom: {fieldRef: {fieldPath: status.hostIP}}
      # Readiness is left to KServe.
      livenessProbe:
        exec:
          command: [/gpuwitness/gpuwitness-probe, live]
        periodSeconds: 5
        timeoutSeconds: 5
        failureThreshold: 2
      volumeMounts:
        - {name: gpuwitness, mountPath: /gpuwitness, readOnly: true}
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
    volumes:
      - {name: gpuwitness, emptyDir: {}}
