{{/* The metadata of a webhook configuration, up to its own annotations. Takes "root" and "suffix". */}}
{{- define "holdfast.configurationMetadata" -}}
name: {{ include "holdfast.fullname" .root }}{{ .suffix }}
labels:
  {{- merge (include "holdfast.labels" .root | fromYaml) (.root.Values.webhook.labels | default dict) | toYaml | nindent 2 }}
annotations:
  {{- /* Otherwise AKS rewrites the namespace selectors, and the next upgrade conflicts with it. */}}
  admissions.enforcer/disabled: "true"
{{- end }}

{{/* Takes a configuration as YAML, and notes in it what its entries are, for src/registration/drift.rs to compare. */}}
{{- define "holdfast.notingEntries" -}}
{{- $configuration := fromYaml . }}
{{- $entries := dict }}
{{- range $configuration.webhooks }}
{{- $scope := list (.rules | default list) (.objectSelector | default dict) (.matchConditions | default list) .clientConfig.service }}
{{- $_ := set $entries .name (dict "closed" (eq .failurePolicy "Fail") "scope" (toRawJson $scope | sha256sum | trunc 8)) }}
{{- end }}
{{- $_ := set $configuration.metadata.annotations "holdfast.dev/entries" (toJson $entries) }}
{{- toYaml $configuration }}
{{- end }}

{{/* One item of an entry's rules. Takes "resource" (plural.group) and "operation". */}}
{{- define "holdfast.resourceRule" -}}
{{- $name := splitn "." 2 .resource -}}
- apiGroups: [{{ $name._1 | default "" | quote }}]
  apiVersions: ["*"]
  {{- /* Labels can be written through /status and /finalize too. */}}
  resources: [{{ eq .operation "UPDATE" | ternary (printf "%s/*" $name._0) $name._0 | quote }}]
  operations: [{{ .operation }}]
  scope: "*"
{{- end }}

{{/*
The fields that all entries share. Takes "root", "name", "closed" (whether requests fail while Holdfast is down) and
"conditions" (CEL by name); optionally "gardener" and "objectRequirements".
*/}}
{{- define "holdfast.entry" -}}
{{- $values := .root.Values }}
{{- $protection := include "holdfast.protection" .root | fromJson }}
{{- $conditions := deepCopy .conditions }}
{{- with $protection.exempt }}{{ if or .users .groups }}
{{- $_ := set $conditions "not-exempt" (include "holdfast.cel.notExempt" .) }}
{{- end }}{{ end -}}
- name: {{ .name }}
  admissionReviewVersions: [v1, v1beta1]
  clientConfig:
    service:
      namespace: {{ .root.Release.Namespace | quote }}
      name: {{ include "holdfast.fullname" .root | quote }}
      port: {{ $values.service.port }}
      path: {{ .gardener | default false | ternary "/webhooks/validate-crd-deletion" "/webhooks/validate" }}
    {{- if and (eq $values.tls.mode "secret") $values.tls.caBundle }}
    caBundle: {{ b64enc $values.tls.caBundle | quote }}
    {{- end }}
  failurePolicy: {{ and .closed (ne $protection.mode "warn") | ternary "Fail" "Ignore" }}
  timeoutSeconds: {{ .closed | ternary $values.webhook.timeoutSeconds 2 }}
  matchPolicy: {{ .gardener | default false | ternary "Exact" "Equivalent" }}
  sideEffects: NoneOnDryRun
  namespaceSelector: {}
  {{- /* Holdfast parks the entry for rules by setting its selector, so the chart must not own that field. */}}
  {{- if ne .name "rules.holdfast.dev" }}
  objectSelector: {{ empty .objectRequirements | ternary dict (dict "matchExpressions" .objectRequirements) | toJson }}
  {{- end }}
  {{- with $conditions }}
  matchConditions:
    {{- range $name, $expression := . }}
    - name: {{ $name }}
      expression: |-
        {{- nindent 8 $expression }}
    {{- end }}
  {{- end }}
{{- end }}

{{/* The resources whose every deletion fails closed, as JSON. */}}
{{- define "holdfast.cascadeRoots" -}}
["namespaces", "customresourcedefinitions.apiextensions.k8s.io", "persistentvolumeclaims"]
{{- end }}

{{/* An entry for every resource that the enforced rules name, whatever their selectors. Takes "root", "name" and "rules". */}}
{{- define "holdfast.standIn" -}}
{{- $roots := include "holdfast.cascadeRoots" . | fromJsonArray }}
{{- $deleted := list }}
{{- $updated := list }}
{{- range .rules }}{{ if ne (.mode | default "enforce") "warn" }}
  {{- $deleted = concat $deleted .resources }}
  {{- $updated = concat $updated .resources (empty .namespaceSelector | ternary list (list "namespaces")) }}
{{- end }}{{ end }}
{{- include "holdfast.entry" (dict "root" .root "name" .name "closed" (not .root.Values.webhook.hibernationSafe)
  "conditions" (dict
    "not-terminating" (printf "!has(oldObject.metadata.deletionTimestamp) || request.operation == 'UPDATE' && (%s || %s)"
      (include "holdfast.cel.is" "namespaces") (include "holdfast.cel.boundVolume" "oldObject"))
    "not-holdfasts-own" (printf "!%s" (include "holdfast.cel.own" .root))
    "not-an-eviction" (printf "!%s" (include "holdfast.cel.eviction" .))
    "deletes-or-may-weaken" (printf "request.operation == 'DELETE' || %s\n|| %s\n|| %s"
      (include "holdfast.cel.changed" "metadata.?labels") (include "holdfast.cel.confirms" .) (include "holdfast.cel.volumeChange" .)))) }}
  {{- with $updated }}
  rules:
    {{- range uniq $deleted }}{{ if not (has . $roots) }}
    {{- include "holdfast.resourceRule" (dict "resource" . "operation" "DELETE") | nindent 4 }}
    {{- end }}{{ end }}
    {{- range uniq $updated }}
    {{- include "holdfast.resourceRule" (dict "resource" . "operation" "UPDATE") | nindent 4 }}
    {{- end }}
  {{- end }}
{{- end }}
