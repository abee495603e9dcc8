{{/* Whatever its `namespaces`, it reads all of them: a cluster anywhere may go by the same name in AWS. */}}
{{- define "holdfast.awsGCRules" }}
- apiGroups: [infrastructure.cluster.x-k8s.io]
  resources: [awsclusters]
  verbs: [get, list, watch]
- apiGroups: [controlplane.cluster.x-k8s.io]
  resources: [awsmanagedcontrolplanes]
  verbs: [get, list, watch]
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

{{/* For the finalizer and the record. */}}
{{- define "holdfast.awsGCScopedRules" }}
{{- if not .dryRun }}
- apiGroups: [infrastructure.cluster.x-k8s.io]
  resources: [awsclusters]
  verbs: [patch]
- apiGroups: [controlplane.cluster.x-k8s.io]
  resources: [awsmanagedcontrolplanes]
  verbs: [patch]
{{- end }}
{{- end }}

{{- define "holdfast.awsGCSecretRules" }}
- apiGroups: [""]
  resources: [secrets]
  verbs: [get]
{{- end }}

{{- with (.Values.reconcilers).awsGC }}
{{- if and .enabled (not ($.Values.otherCluster).kubeconfigSecret) }}
{{- $everywhere := include "holdfast.awsGCRules" . }}
{{- $scoped := include "holdfast.awsGCScopedRules" . }}
{{ include "holdfast.splitRbac" (dict "root" $ "name" "aws-gc" "namespaces" .namespaces "everywhere" $everywhere "scoped" $scoped) }}

{{- /* A Role in a missing namespace would fail the installation. `helm template` sees no namespace at all. */}}
{{- $missing := and (not (hasKey $ "Elsewhere")) (lookup "v1" "Namespace" "" "kube-system") (not (lookup "v1" "Namespace" "" .identityNamespace)) }}
{{- if or (not $missing) (eq .identityNamespace $.Release.Namespace) }}
{{ include "holdfast.namespacedRbac" (dict "root" $ "name" "aws-gc" "namespace" .identityNamespace "rules" (include "holdfast.awsGCSecretRules" .)) }}
{{- end }}
{{- end }}
{{- end }}
