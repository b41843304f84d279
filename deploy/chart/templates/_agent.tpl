{{/* The flags that differ from the agent's defaults, by the names of their variables. */}}
{{- define "gpuwitness.settings" -}}
{{- $v := .Values -}}
{{- $preset := include "gpuwitness.preset" . | fromYaml -}}
{{- $readsKmsg := and $v.kmsg.enabled (or $v.privileged $v.kmsg.path) | empty | not -}}
{{- $address := ternary "" (printf ":%d" (int $v.port)) (eq (int $v.port) 9479) -}}
{{- /* HOST is for `gpuwitness gpus` and the like, when run in the agent's pod. */ -}}
{{- $settings := dict
  "LISTEN" $address
  "HOST" $address
  "KMSG" (ternary $v.kmsg.path "off" $readsKmsg)
  "NVML_LIBRARY" (ternary $v.nvml.library "off" $v.nvml.enabled)
  "DRIVER_ROOT" ($v.nvml.driverRoot | default (ternary $preset.driverRoot "" $v.privileged))
  "DCGM" $v.dcgm.address
  "DCGM_LIBRARY" $v.dcgm.library
  "POLICY" (ternary "" "/etc/gpuwitness/policy.yaml" (empty $v.policy))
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
three are always stated, lest one from `kubectl set env` outlast an upgrade. With a
remedy on they are flags, which win over such variables: Helm 4 fails an upgrade that
would overwrite one. With none on they are variables, so that `set env` still works.
*/}}
{{- define "gpuwitness.remedySettings" -}}
remedy: {{ include "gpuwitness.remedies" . | quote }}
remedy-dry-run: {{ .Values.remedy.dryRun | quote }}
remedy-budget: {{ int .Values.remedy.budget | quote }}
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
