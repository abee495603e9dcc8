{{- define "holdfast.shootRules" }}
- apiGroups: [core.gardener.cloud]
  resources: [shoots, secretbindings]
  verbs: [get, list, watch]
- apiGroups: [security.gardener.cloud]
  resources: [credentialsbindings]
  verbs: [get, list, watch]
{{- if not .dryRun }}
- apiGroups: [core.gardener.cloud]
  resources: [shoots]
  verbs: [patch, delete]
{{- end }}
{{- end }}

{{- /* A binding may name a Quota in any namespace, and protection rules select namespaces. */ -}}
{{- define "holdfast.quotaRules" }}
- apiGroups: [core.gardener.cloud]
  resources: [quotas]
  verbs: [get, list, watch]
- apiGroups: [""]
  resources: [namespaces]
  verbs: [get]
{{- end }}

{{- with (.Values.reconcilers).quotaExpiry }}
{{- if and .enabled (not ($.Values.otherCluster).kubeconfigSecret) }}
{{- $shoots := include "holdfast.shootRules" . }}
{{- $everywhere := include "holdfast.quotaRules" . }}
{{- if .namespaces }}
{{ include "holdfast.scopedRbac" (dict "root" $ "name" "quota-expiry" "namespaces" .namespaces "rules" $shoots) }}
{{- else }}
{{- $everywhere = print $everywhere $shoots }}
{{- end }}
{{ include "holdfast.clusterRbac" (dict "root" $ "name" "quota-expiry" "rules" $everywhere) }}
{{- end }}
{{- end }}
