{{- define "holdfast.deployItemsRules" }}
- apiGroups: [landscaper.gardener.cloud]
  resources: [executions, deployitems]
  verbs: [get, list, watch]
- apiGroups: [landscaper.gardener.cloud]
  resources: [targets]
  verbs: [get]
{{- /* Exports, and the kubeconfigs of Targets and TargetSyncs. */}}
- apiGroups: [""]
  resources: [secrets]
  verbs: [get]
{{- if not .dryRun }}
- apiGroups: [landscaper.gardener.cloud]
  resources: [targetsyncs]
  verbs: [list]
- apiGroups: [landscaper.gardener.cloud]
  resources: [executions, executions/status, deployitems/status]
  verbs: [patch]
{{- /* Some clusters ask for this before they accept an owner reference with blockOwnerDeletion. */}}
- apiGroups: [landscaper.gardener.cloud]
  resources: [executions/finalizers]
  verbs: [update]
- apiGroups: [landscaper.gardener.cloud]
  resources: [deployitems]
  verbs: [create, update, patch, delete]
- apiGroups: [landscaper.gardener.cloud]
  resources: [dataobjects]
  verbs: [get, create, update]
{{- end }}
{{- end }}

{{- with (.Values.reconcilers).deployItems }}
{{- if and .enabled (not ($.Values.otherCluster).kubeconfigSecret) }}
{{ include "holdfast.scopedRbac" (dict "root" $ "name" "deploy-items" "namespaces" .namespaces "rules" (include "holdfast.deployItemsRules" .)) }}
{{- end }}
{{- end }}
