{{/* The flags that differ from the agent's defaults, by the names of their variables. */}}
{{- define "gpuwitness.settings" -}}
{{- $v := .Values -}}
{{- $preset := include "gpuwitness.preset" . | fromYaml -}}
{{- $readsKmsg := and $v.kmsg.enabled (or $v.privileged $v.kmsg.path) | empty | not -}}
{{- $address := ternary "" (printf ":%d" (int $v.port)) (eq (int $v.port) 9479) -}}
{{- $socket := include "gpuwitness.criSocket" . -}}
{{- $onFault := $v.onFault | default "none" -}}
{{- /* HOST is for `gpuwitness gpus` and the like, when run in the agent's pod. */ -}}
{{- $settings := dict
  "LISTEN" $address
  "HOST" $address
  "STANDBY" "true"
  "KMSG" (ternary $v.kmsg.path "off" $readsKmsg)
  "NVML_LIBRARY" (ternary $v.nvml.library "off" $v.nvml.enabled)
  "DRIVER_ROOT" ($v.nvml.driverRoot | default (ternary $preset.driverRoot "" $v.privileged))
  "DCGM" $v.dcgm.address
  "DCGM_LIBRARY" $v.dcgm.library
  "POLICY" (ternary "" "/etc/gpuwitness/policy.yaml" (empty $v.policy))
  "CRI_SOCKET" (include "gpuwitness.usesCRI" . | empty | ternary "off" (and $socket (print "/host" $socket)))
  "ON_FAULT" (ternary "" $onFault (eq $onFault "none"))
  "FAIL_ON" (ternary "" $v.failOn (eq $v.failOn "fatal"))
  "REPAIR_CONDITION" $v.repairCondition
  "METRICS_POD_LABELS" (ternary "" "false" $v.metrics.podLabels)
  "METRICS_TOKEN_FILE" (ternary "/etc/gpuwitness-metrics/token" "" $v.metrics.podLabels)
-}}
{{- range $name, $value := $settings }}
{{- if $value }}
GPUWITNESS_{{ $name }}: {{ $value | quote }}
{{- end }}
{{- end }}
{{- end }}

{{/*
The remedy settings. Helm leaves alone a variable that the chart does not name, so all
are always stated, lest one from `kubectl set env` outlast an upgrade. With a remedy or
a dry run on they are flags, which win over such variables: Helm 4 fails an upgrade that
would overwrite one. Otherwise they are variables, so that `set env` still works.
*/}}
{{- define "gpuwitness.remedySettings" -}}
remedy: {{ include "gpuwitness.remedies" . | quote }}
remedy-dry-run: {{ .Values.remedy.dryRun | quote }}
remedy-budget: {{ kindIs "string" .Values.remedy.budget | ternary .Values.remedy.budget (int .Values.remedy.budget) | quote }}
remedy-status-taint: {{ .Values.remedy.statusTaint | default false | quote }}
{{- end }}

{{/* Nothing, unless the agent gets the runtime's socket. --reuse-values may bring no cri. */}}
{{- define "gpuwitness.usesCRI" -}}
{{- $cri := .Values.cri | default dict -}}
{{- $enabled := dig "enabled" "auto" $cri | toString -}}
{{- if or (eq $enabled "true") (and (eq $enabled "auto") (or .Values.privileged $cri.socket)) }}true{{ end -}}
{{- end }}

{{/*
That socket on the node, or nothing if the agent searches for it or has none. /var/run
is a link, which under /host would lead to the agent's own /run.
*/}}
{{- define "gpuwitness.criSocket" -}}
{{- if include "gpuwitness.usesCRI" . -}}
{{- $preset := include "gpuwitness.preset" . | fromYaml -}}
{{- $socket := (.Values.cri | default dict).socket | default (ternary "" $preset.criSocket .Values.privileged) -}}
{{- regexReplaceAll "^/var/run/" $socket "/run/" -}}
{{- end -}}
{{- end }}

{{/* The runtime class: the user's, or the preset's if NVIDIA's runtime must add NVML. */}}
{{- define "gpuwitness.runtimeClass" -}}
{{- $preset := include "gpuwitness.preset" . | fromYaml -}}
{{- $needsNVIDIARuntime := and (not .Values.privileged) .Values.nvml.enabled -}}
{{- .Values.runtimeClassName | default (ternary $preset.nvidiaRuntimeClass "" $needsNVIDIARuntime) | default "" -}}
{{- end }}

{{/* The text of the policy file. */}}
{{- define "gpuwitness.policy" -}}
{{- if kindIs "string" .Values.policy }}{{ .Values.policy }}{{ else }}{{ toYaml .Values.policy }}{{ end -}}
{{- end }}

{{/* The user's affinity, which keeps to GPU nodes unless it requires other labels. */}}
{{- define "gpuwitness.affinity" -}}
{{- $affinity := deepCopy (.Values.affinity | default dict) -}}
{{- $required := "requiredDuringSchedulingIgnoredDuringExecution" -}}
{{- if not (dig "nodeAffinity" $required "" $affinity) -}}
  {{- $preset := include "gpuwitness.preset" . | fromYaml -}}
  {{- $labels := $preset.nodeLabels -}}
  {{- $types := list -}}
  {{- range $family, $sizes := $preset.instanceTypes -}}
    {{- range $sizes }}{{ $types = append $types (print $family "." .) }}{{ end -}}
  {{- end -}}
  {{- with $types -}}
    {{- $labels = append $labels (dict "key" "node.kubernetes.io/instance-type" "operator" "In" "values" .) -}}
  {{- end -}}
  {{- $terms := list -}}
  {{- range $labels -}}
    {{- $terms = append $terms (dict "matchExpressions" (prepend ($preset.exceptNodes | default list) .)) -}}
  {{- end -}}
  {{- $_ := set $affinity "nodeAffinity" (set ($affinity.nodeAffinity | default dict) $required (dict "nodeSelectorTerms" $terms)) -}}
{{- end -}}
{{- toYaml $affinity -}}
{{- end }}

{{/*
The update strategy. Kubernetes allows only one of maxSurge and maxUnavailable. A surge
to another port would never end, since no old agent would answer the new pod's probes.
*/}}
{{- define "gpuwitness.updateStrategy" -}}
{{- $rolling := .Values.updateStrategy.rollingUpdate | default dict -}}
{{- $isZero := list "0" "0%" "<nil>" -}}
{{- $surge := has (toString $rolling.maxSurge) $isZero | ternary "10%" $rolling.maxSurge -}}
{{- $movesPort := false -}}
{{- $installed := lookup "apps/v1" "DaemonSet" (include "gpuwitness.namespace" .) (include "gpuwitness.fullname" .) -}}
{{- range dig "spec" "template" "spec" "containers" list $installed -}}
  {{- $port := (first (.ports | default list)).containerPort | default (dig "readinessProbe" "httpGet" "port" 0 .) -}}
  {{- $movesPort = or $movesPort (and (eq .name "agent") (ne (int $port) (int $.Values.port))) -}}
{{- end -}}
type: {{ .Values.updateStrategy.type }}
{{- if eq .Values.updateStrategy.type "RollingUpdate" }}
rollingUpdate:
  {{- if not (has (toString $rolling.maxUnavailable) $isZero) }}
  {{- dict "maxSurge" 0 "maxUnavailable" $rolling.maxUnavailable | toYaml | nindent 2 }}
  {{- else if $movesPort }}
  {{- dict "maxSurge" 0 "maxUnavailable" $surge | toYaml | nindent 2 }}
  {{- else }}
  {{- dict "maxSurge" $surge "maxUnavailable" 0 | toYaml | nindent 2 }}
  {{- end }}
{{- end }}
{{- end }}
