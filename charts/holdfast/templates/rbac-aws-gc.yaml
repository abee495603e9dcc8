{{- define "holdfast.awsGCRules" }}
{{- $finalizing := ternary "" ", patch" .dryRun }}
- apiGroups: [infrastructure.cluster.x-k8s.io]
  resources: [awsclusters]
  verbs: [get, list, watch{{ $finalizing }}]
- apiGroups: [controlplane.cluster.x-k8s.io]
  resources: [awsmanagedcontrolplanes]
  verbs: [get, list, watch{{ $finalizing }}]
- apiGroups: [cluster.x-k8s.io]
  resources: [clusters]
  verbs: [get, list, watch]
# To prove that the workload has stopped. A control plane can be of any provider's kind.
- apiGroups: [controlplane.cluster.x-k8s.io]
  resources: ["*"]
  verbs: [get]
- apiGroups: [cluster.x-k8s.io]
  resources: [machines, machinepools]
  verbs: [list]
- apiGroups: [infrastructure.cluster.x-k8s.io]
  resources: [awsmachines, awsmachinepools, awsmanagedmachinepools]
  verbs: [list]
# To follow an identityRef and check its allowedNamespaces.
- apiGroups: [infrastructure.cluster.x-k8s.io]
  resources: [awsclustercontrolleridentities, awsclusterroleidentities, awsclusterstaticidentities]
  verbs: [get]
- apiGroups: [""]
  resources: [namespaces]
  verbs: [get]
{{- end }}

{{- define "holdfast.awsGCSecretRules" }}
- apiGroups: [""]
  resources: [secrets]
  verbs: [get]
{{- end }}

{{- with (.Values.reconcilers).awsGC }}
{{- if .enabled }}
{{ include "holdfast.clusterRbac" (dict "root" $ "name" "aws-gc" "rules" (include "holdfast.awsGCRules" .)) }}

{{- /* A Role in a missing namespace would fail the installation. `helm template` sees no namespace at all. */}}
{{- $missing := and (lookup "v1" "Namespace" "" "kube-system") (not (lookup "v1" "Namespace" "" .identityNamespace)) }}
{{- if or (not $missing) (eq .identityNamespace $.Release.Namespace) }}
{{ include "holdfast.namespacedRbac" (dict "root" $ "name" "aws-gc" "namespace" .identityNamespace "rules" (include "holdfast.awsGCSecretRules" .)) }}
{{- end }}
{{- end }}
{{- end }}
