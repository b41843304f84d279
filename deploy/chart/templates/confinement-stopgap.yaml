{{- /*
Helm grants rights early and makes admission policies last, so a release that failed
in between would leave the agent free to patch any pod. Where own-job-pods is still
missing, a hook therefore makes a copy of it first, and another removes the copy at
the end. Helm takes things away in the right order by itself.
*/}}
{{- if and (include "gpuwitness.isConfined" .) (lookup "v1" "Namespace" "" "kube-system") }}
{{- $name := include "gpuwitness.fullname" . }}
{{- $isBound := lookup "admissionregistration.k8s.io/v1" "ValidatingAdmissionPolicyBinding" "" (print $name "-own-job-pods") }}
{{- $isLeftOver := lookup "admissionregistration.k8s.io/v1" "ValidatingAdmissionPolicy" "" (print $name "-stopgap") }}
{{- if or (not $isBound) $isLeftOver }}
{{- range $hook, $deletion := dict "pre-install,pre-upgrade" "before-hook-creation" "post-install,post-upgrade" "before-hook-creation,hook-succeeded" }}
---
{{ include "gpuwitness.jobPodsPolicy" (dict "root" $ "name" "stopgap" "annotations" (dict "helm.sh/hook" $hook "helm.sh/hook-delete-policy" $deletion)) }}
{{- end }}
{{- end }}
{{- end }}
