{{- /* What admission needs. Each reconciler's rights are in a file of its own. */ -}}

{{- define "holdfast.readRules" }}
{{- $protection := include "holdfast.protection" . | fromJson }}
{{- if $protection.watchedResources }}
{{- $names := list "namespaces" "persistentvolumeclaims" "persistentvolumes" "customresourcedefinitions.apiextensions.k8s.io" }}
{{- $names = concat $names $protection.watchedResources }}
{{- range $protection.rules }}{{ $names = concat $names .resources }}{{ end }}
{{- range $names | uniq | sortAlpha }}
{{- $parts := splitList "." . }}
- apiGroups: [{{ rest $parts | join "." | quote }}]
  resources: [{{ first $parts | quote }}]
  verbs: [get, list, watch]
{{- end }}
{{- if $protection.gardener }}
- apiGroups: [druid.gardener.cloud]
  resources: [etcds]
  verbs: [list]
- apiGroups: [extensions.gardener.cloud]
  resources: [backupbuckets, backupentries, containerruntimes, controlplanes, dnsrecords, extensions,
    infrastructures, networks, operatingsystemconfigs, selfhostedshootexposures, workers]
  verbs: [list]
{{- end }}
{{- else }}
- apiGroups: ["*"]
  resources: ["*"]
  verbs: [get, list, watch]
{{- end }}
{{- end }}

{{- define "holdfast.serverRules" }}
- apiGroups: [events.k8s.io]
  resources: [events]
  verbs: [create, patch]
- apiGroups: [admissionregistration.k8s.io]
  resources: [validatingwebhookconfigurations]
  resourceNames: [{{ include "holdfast.fullname" . | quote }}]
  verbs: [get, list, watch, patch]
- apiGroups: [admissionregistration.k8s.io]
  resources: [validatingwebhookconfigurations]
  resourceNames: [{{ printf "%s-handover" (include "holdfast.fullname" .) | quote }}]
  verbs: [get, patch]
{{- /* OpenShift lets only those who may delete an object give it an owner. */}}
- apiGroups: [admissionregistration.k8s.io]
  resources: [validatingwebhookconfigurations]
  resourceNames: [{{ printf "%s-runtime" (include "holdfast.fullname" .) | quote }}]
  verbs: [get, list, watch, update, delete]
- apiGroups: [admissionregistration.k8s.io]
  resources: [validatingwebhookconfigurations]
  resourceNames: [{{ printf "%s-volumes" (include "holdfast.fullname" .) | quote }}]
  verbs: [get, list, watch]
{{- end }}

{{- define "holdfast.localRules" }}
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: [{{ printf "%s-admitted" (include "holdfast.fullname" .) | quote }}]
  verbs: [get, patch]
{{- /* To see when an upgrade has replaced every replica. */}}
- apiGroups: [""]
  resources: [pods]
  verbs: [list]
{{- end }}

{{- /* RBAC cannot limit `create` to a name. */ -}}
{{- define "holdfast.ownObjectRules" }}
- apiGroups: [{{ .group | quote }}]
  resources: [{{ .resource }}]
  verbs: [create]
- apiGroups: [{{ .group | quote }}]
  resources: [{{ .resource }}]
  resourceNames: [{{ .name | quote }}]
  verbs: {{ toJson .verbs }}
{{- end }}

{{ include "holdfast.clusterRbac" (dict "root" $ "name" "read" "rules" (include "holdfast.readRules" .)) }}
{{ include "holdfast.clusterRbac" (dict "root" $ "name" "server" "rules" (include "holdfast.serverRules" .)) }}
{{ include "holdfast.namespacedRbac" (dict "root" $ "name" "local" "namespace" .Release.Namespace "rules" (include "holdfast.localRules" .)) }}

{{- if eq .Values.tls.mode "self-managed" }}
{{- $secret := dict "group" "" "resource" "secrets" "name" (include "holdfast.tlsSecretName" .) "verbs" (list "get" "list" "watch" "update") }}
{{ include "holdfast.namespacedRbac" (dict "root" $ "name" "certificates" "namespace" .Release.Namespace "rules" (include "holdfast.ownObjectRules" $secret)) }}
{{- end }}

{{- $reconciling := false }}
{{- range .Values.reconcilers }}{{ $reconciling = or $reconciling .enabled }}{{ end }}
{{- if $reconciling }}
{{- $lease := dict "group" "coordination.k8s.io" "resource" "leases" "name" (include "holdfast.fullname" .) "verbs" (list "get" "update") }}
{{ include "holdfast.namespacedRbac" (dict "root" $ "name" "lease" "namespace" .Release.Namespace "rules" (include "holdfast.ownObjectRules" $lease)) }}
{{- end }}
