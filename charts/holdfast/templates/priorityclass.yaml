{{- /*
Preempting the replicas would be an outage. system-cluster-critical would prevent that too, but GKE refuses it outside
kube-system. Values from before this key existed get the class too.
*/ -}}
{{- if and (not .Values.priorityClassName) (include "holdfast.priorityClassName" .) -}}
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  {{- omit (include "holdfast.metadata" . | fromYaml) "namespace" | toYaml | nindent 2 }}
description: For Holdfast, without which namespaces, CRDs and volume claims cannot be deleted.
# The highest that is not reserved for Kubernetes itself.
value: 1000000000
{{- end }}
