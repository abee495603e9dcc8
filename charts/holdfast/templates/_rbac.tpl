{{/* A ClusterRole bound to Holdfast. Takes root, name, and rules as YAML. */}}
{{- define "holdfast.clusterRbac" -}}
{{- include "holdfast.boundRole" (set (omit . "namespace") "kind" "ClusterRole") -}}
{{- end }}

{{/* A Role bound to Holdfast. Takes root, name, namespace, and rules as YAML. */}}
{{- define "holdfast.namespacedRbac" -}}
{{- include "holdfast.boundRole" (set (omit . "kind") "kind" "Role") -}}
{{- end }}

{{/* A Role in each of a reconciler's namespaces, or a ClusterRole if it names none. Takes root, name, namespaces, and rules as YAML. */}}
{{- define "holdfast.scopedRbac" -}}
{{- $role := omit . "namespaces" -}}
{{- range .namespaces | default list | uniq }}
{{ include "holdfast.namespacedRbac" (set $role "namespace" .) }}
{{- else }}
{{ include "holdfast.clusterRbac" $role }}
{{- end }}
{{- end }}

{{/* One ClusterRole, less the rules that a reconciler with `namespaces` needs only there. Takes root, name, namespaces, and the rules everywhere and scoped as YAML. */}}
{{- define "holdfast.splitRbac" -}}
{{- $role := dict "root" .root "name" .name -}}
{{- if and .namespaces .scoped }}
{{ include "holdfast.clusterRbac" (set $role "rules" .everywhere) }}
{{ include "holdfast.scopedRbac" (dict "root" .root "name" (printf "%s-scoped" .name) "namespaces" .namespaces "rules" .scoped) }}
{{- else }}
{{ include "holdfast.clusterRbac" (set $role "rules" (printf "%s\n%s" .everywhere .scoped)) }}
{{- end }}
{{- end }}

{{- define "holdfast.boundRole" -}}
{{- $name := printf "%s-%s" (include "holdfast.fullname" .root) .name -}}
{{- $metadata := dict "name" $name "labels" (include "holdfast.labels" .root | fromYaml) -}}
{{- with .namespace }}{{ $_ := set $metadata "namespace" . }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ .kind }}
metadata:
  {{- toYaml $metadata | nindent 2 }}
rules:
  {{- .rules | fromYamlArray | toYaml | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ .kind }}Binding
metadata:
  {{- toYaml $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ .kind }}
  name: {{ $name | quote }}
subjects:
  - kind: ServiceAccount
    name: {{ include "holdfast.serviceAccountName" .root | quote }}
    namespace: {{ .root.Release.Namespace | quote }}
{{ end }}
