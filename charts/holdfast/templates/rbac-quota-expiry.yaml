{{- define "holdfast.quotaExpiryRules" }}
- apiGroups: [core.gardener.cloud]
  resources: [shoots, secretbindings, quotas]
  verbs: [get, list, watch]
- apiGroups: [security.gardener.cloud]
  resources: [credentialsbindings]
  verbs: [get, list, watch]
{{- /* For the namespace selectors of protection rules. */}}
- apiGroups: [""]
  resources: [namespaces]
  verbs: [get]
{{- if not .dryRun }}
- apiGroups: [core.gardener.cloud]
  resources: [shoots]
  verbs: [patch, delete]
{{- end }}
{{- end }}

{{- with (.Values.reconcilers).quotaExpiry }}
{{- if .enabled }}
{{ include "holdfast.clusterRbac" (dict "root" $ "name" "quota-expiry" "rules" (include "holdfast.quotaExpiryRules" .)) }}
{{- end }}
{{- end }}
