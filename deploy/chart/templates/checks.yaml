{{- /* What the schema cannot say. This renders nothing. */}}
{{- $v := .Values }}
{{- $namespace := include "gpuwitness.namespace" . }}
{{- $preset := include "gpuwitness.preset" . | fromYaml }}

{{- if and (eq (toString $v.injection.enabled) "true") (not (include "gpuwitness.injectionAPI" .)) }}
  {{- fail "injection.enabled is true, but the cluster does not serve MutatingAdmissionPolicy, which is on from Kubernetes 1.36 and can be turned on from 1.34. Set it to auto, and use `kubectl gpuwitness add-probe`. With `helm template`, add --api-versions admissionregistration.k8s.io/v1/MutatingAdmissionPolicy" }}
{{- end }}
{{- if and (eq (toString $v.confinement.enabled) "true") (not (include "gpuwitness.isConfined" .)) }}
  {{- fail (printf "confinement.enabled is true, which needs Kubernetes 1.30, but this is %s. Set it to auto" .Capabilities.KubeVersion.Version) }}
{{- end }}

{{- if not (include "gpuwitness.usesCRI" .) }}
  {{- if eq (toString $v.onFault) "restart" }}
    {{- fail "onFault is restart, but the agent has no socket to stop a container through. Set cri.enabled=true, which makes it root on the node" }}
  {{- end }}
  {{- if or ($v.cri | default dict).socket $v.hostPaths.pods }}
    {{- fail "cri.socket or hostPaths.pods is set, but the agent gets neither unless cri.enabled is true" }}
  {{- end }}
  {{- if and $v.remedy.dryRun (not (include "gpuwitness.remedies" .)) (not ($v.repair).enabled) }}
    {{- fail "remedy.dryRun has nothing to try: set remedy.taint, remedy.taintDegraded, remedy.evict or cri.enabled too" }}
  {{- end }}
{{- end }}
{{- if include "gpuwitness.criSocket" . | hasPrefix "/host/" }}
  {{- fail (printf "cri.socket is %s: give its path on the node, without /host" $v.cri.socket) }}
{{- end }}
{{- if and (eq (toString $v.onFault) "evict") (not (include "gpuwitness.evicts" .)) }}
  {{- fail "onFault is evict, but the agent evicts nothing until remedy.evict is true" }}
{{- end }}
{{- if and $v.remedy.statusTaint (not (include "gpuwitness.taints" .)) (not ($v.repair).enabled) }}
  {{- fail "remedy.statusTaint only chooses the taints' keys: set remedy.taint, remedy.taintDegraded or repair.enabled too" }}
{{- end }}
{{- if and ($v.repair).enabled (not ($v.controller).enabled) }}
  {{- fail "repair.enabled is true, but only the controller repairs: set controller.enabled too" }}
{{- end }}
{{- if and ($v.repair).dryRun (not $v.repair.enabled) }}
  {{- fail "repair.dryRun has nothing to try: set repair.enabled too" }}
{{- end }}
{{- range $step, $job := ($v.repair).jobs }}
  {{- if and (kindIs "string" $job) (regexMatch "^[^\\s{]+$" $job) }}
    {{- fail (printf "repair.jobs.%s is %q, which is no Job. To read a file, use --set-file" $step $job) }}
  {{- end }}
{{- end }}
{{- $repair := $v.repairCondition | splitList "=" | first }}
{{- if has (lower $repair) (list "ready" "memorypressure" "diskpressure" "pidpressure" "networkunavailable" "gpuproblem" "gpudevicepluginproblem" "gpudegraded" "gpunetworkproblem" "gpurebootrequired" "gpureplacementrequired") }}
  {{- fail (printf "repairCondition: %s is already written by Kubernetes or by gpuwitness. Choose another type, such as AcceleratedHardwareReady=False" $repair) }}
{{- end }}

{{- if and (eq (get (include "gpuwitness.settings" . | fromYaml) "GPUWITNESS_KMSG") "off") (not $v.nvml.enabled) (not $v.dcgm.address) }}
  {{- fail "the agent would see no Xid: set nvml.enabled, or dcgm.address, or both kmsg.enabled and privileged" }}
{{- end }}
{{- if and $v.kmsg.path (not $v.kmsg.enabled) }}
  {{- fail "kmsg.path is set, but kmsg.enabled is false" }}
{{- end }}
{{- if and (or $v.nvml.library $v.nvml.driverRoot) (not $v.nvml.enabled) }}
  {{- fail "nvml.library or nvml.driverRoot is set, but nvml.enabled is false" }}
{{- end }}
{{- if and $v.dcgm.library (not $v.dcgm.address) }}
  {{- fail "dcgm.library is set, but DCGM is off until dcgm.address is" }}
{{- end }}
{{- $dcgmPort := $v.dcgm.address | splitList ":" | last | atoi }}
{{- if and $v.dcgm.address (or (lt $dcgmPort 1) (gt $dcgmPort 65535)) }}
  {{- fail (printf "dcgm.address is %s, and a port is from 1 to 65535" $v.dcgm.address) }}
{{- end }}
{{- if not $v.privileged }}
  {{- range $name, $path := dict "kmsg.path" $v.kmsg.path "nvml.library" $v.nvml.library "nvml.driverRoot" $v.nvml.driverRoot "dcgm.library" $v.dcgm.library }}
    {{- if regexMatch "^/(host(/|$)|dev/kmsg$)" $path }}
      {{- fail (printf "%s is %s, which the agent cannot open while privileged is false" $name $path) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- /* The port, the mounts, RBAC and the policies follow these flags' values. */}}
{{- $valueOf := dict "listen" "port" "state-dir" "hostPaths.state" "remedy" "remedy.taint, remedy.taintDegraded or remedy.evict" "remedy-dry-run" "remedy.dryRun" "remedy-budget" "remedy.budget" "remedy-status-taint" "remedy.statusTaint" "repair-condition" "repairCondition" }}
{{- range $flag, $value := $valueOf }}
  {{- range $v.extraArgs }}
    {{- if eq (splitList "=" . | first) (print "--" $flag) }}
      {{- fail (printf "extraArgs has --%s: set %s instead" $flag $value) }}
    {{- end }}
  {{- end }}
  {{- range $v.extraEnv }}
    {{- if eq .name (print "GPUWITNESS_" ($flag | upper | replace "-" "_")) }}
      {{- fail (printf "extraEnv has %s: set %s instead" .name $value) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- range $v.extraEnv }}
  {{- if or (eq .name "GPUWITNESS_NODE_NAME") (hasKey (include "gpuwitness.settings" $ | fromYaml) .name) }}
    {{- fail (printf "extraEnv has %s, which the chart's other values already set" .name) }}
  {{- end }}
{{- end }}
{{- if and $v.metrics.tokenSecret (not $v.metrics.podLabels) }}
  {{- fail "metrics.tokenSecret is set, but metrics.podLabels is false, so the token would show nothing" }}
{{- end }}
{{- if and (not $v.serviceAccount.create) (not $v.serviceAccount.name) }}
  {{- fail "serviceAccount.create is false, so give serviceAccount.name" }}
{{- end }}

{{- /* Pod Security would let the DaemonSet in, and then refuse each of its pods. */}}
{{- if not $v.createNamespace }}
  {{- $label := "pod-security.kubernetes.io/enforce" }}
  {{- $level := lookup "v1" "Namespace" "" $namespace | dig "metadata" "labels" $label "" }}
  {{- if and (not $level) $preset.enforcesPodSecurity (ne $namespace "kube-system") (lookup "v1" "Namespace" "" "kube-system") }}
    {{- $level = "baseline" }}
  {{- end }}
  {{- if and $level (ne $level "privileged") }}
    {{- fail (printf "namespace %s has the Pod Security level %s, which refuses the agent's pods. Create it if need be, and run: kubectl label --overwrite namespace %s %s=privileged" $namespace $level $namespace $label) }}
  {{- end }}
{{- end }}
