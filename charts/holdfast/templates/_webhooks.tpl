{{/* A label selector as a JSON list of requirements. */}}
{{- define "holdfast.requirements" -}}
{{- $selector := . | default dict }}
{{- $requirements := list }}
{{- range $key, $value := $selector.matchLabels }}
{{- $requirements = append $requirements (dict "key" $key "operator" "In" "values" (list $value)) }}
{{- end }}
{{- concat $requirements ($selector.matchExpressions | default list) | default list | toJson }}
{{- end }}

{{/* One item of an entry's rules. Takes "resource" (plural.group), "operations" and optionally "scope". */}}
{{- define "holdfast.resourceRule" -}}
{{- $name := splitn "." 2 .resource -}}
- apiGroups: [{{ $name._1 | default "" | quote }}]
  apiVersions: ["*"]
  {{- /* Labels can be written through /status and /finalize too. */}}
  resources: [{{ has "UPDATE" .operations | ternary (printf "%s/*" $name._0) $name._0 | quote }}]
  operations: {{ toJson .operations }}
  scope: {{ .scope | default "*" | quote }}
{{- end }}

{{/*
The fields that all entries share. Takes "root", "name", "closed" (whether requests fail while Holdfast is
down) and "conditions" (CEL by name); optionally "gardener", "namespaceRequirements" and "objectRequirements".
*/}}
{{- define "holdfast.entry" -}}
{{- $values := .root.Values }}
{{- $conditions := deepCopy .conditions }}
{{- with $values.protection.exempt }}{{ if or .users .groups }}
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
  failurePolicy: {{ and .closed (ne $values.protection.mode "warn") | ternary "Fail" "Ignore" }}
  timeoutSeconds: {{ .closed | ternary $values.webhook.timeoutSeconds 2 }}
  matchPolicy: {{ .gardener | default false | ternary "Exact" "Equivalent" }}
  sideEffects: NoneOnDryRun
  namespaceSelector: {{ empty .namespaceRequirements | ternary dict (dict "matchExpressions" .namespaceRequirements) | toJson }}
  objectSelector: {{ empty .objectRequirements | ternary dict (dict "matchExpressions" .objectRequirements) | toJson }}
  {{- with $conditions }}
  matchConditions:
    {{- range $name, $expression := . }}
    - name: {{ $name }}
      expression: |-
        {{- nindent 8 $expression }}
    {{- end }}
  {{- end }}
{{- end }}

{{/*
The entries for one resource that rules name. Takes "root", "resource", "operations" and "id".

A request should meet one entry, so that it gets one verdict and one Event. Each enforcing rule takes its
share of the requests that are still unclaimed, and fails closed; the rest fail open. A namespace selector
cannot be negated whole, so the unclaimed requests are a list of parts, one per negated requirement. Past 16
parts the splitting stops and entries overlap, which repeats a verdict but never changes it.
*/}}
{{- define "holdfast.ruleEntries" -}}
{{- $root := .root }}
{{- $opposite := dict "In" "NotIn" "NotIn" "In" "Exists" "DoesNotExist" "DoesNotExist" "Exists" }}
{{- $rules := list }}
{{- range $root.Values.protection.rules }}{{ if has $.resource .resources }}{{ $rules = append $rules . }}{{ end }}{{ end }}

{{- $entries := list }}
{{- $unclaimed := list (dict "namespaces" list "objects" "true" "scope" "*") }}
{{- range $rule := $rules }}{{ if ne ($rule.mode | default "enforce") "warn" }}
  {{- $covers := include "holdfast.cel.covers" (dict "root" $root "rule" $rule "object" "oldObject") }}
  {{- $rest := list }}
  {{- range $part := $unclaimed }}
    {{- $namespaces := $part.namespaces }}
    {{- range include "holdfast.requirements" $rule.namespaceSelector | fromJsonArray }}
      {{- $negated := set (deepCopy .) "operator" (get $opposite .operator) }}
      {{- /* The API server applies no namespace selector to a cluster-scoped object. */}}
      {{- $rest = append $rest (dict "namespaces" (append $namespaces $negated) "objects" $part.objects "scope" "Namespaced") }}
      {{- $namespaces = append $namespaces . }}
    {{- end }}
    {{- $entries = append $entries (dict "rule" $rule.name "namespaces" $namespaces "objects" (printf "%s && %s" $part.objects $covers) "scope" $part.scope) }}
    {{- if $rule.objectSelector }}
      {{- $rest = append $rest (dict "namespaces" $namespaces "objects" (printf "%s && !%s" $part.objects $covers) "scope" $part.scope) }}
    {{- end }}
  {{- end }}
  {{- if le (len $rest) 16 }}{{ $unclaimed = $rest }}{{ end }}
{{- end }}{{ end }}

{{- $touches := include "holdfast.cel.touchesProtection" (dict "root" $root "rules" $rules) }}
{{- range $index, $part := concat $entries $unclaimed }}
{{ include "holdfast.entry" (dict "root" $root
  "name" (printf "%s.%d-%d.rules.holdfast.dev" ($part.rule | default "others") $.id $index)
  "closed" (hasKey $part "rule")
  "namespaceRequirements" $part.namespaces
  "conditions" (dict
    "in-this-share" (trimPrefix "true && " $part.objects)
    "not-terminating" "!has(oldObject.metadata.deletionTimestamp)"
    "not-labelled" (printf "!%s" (include "holdfast.cel.labelled" "oldObject"))
    "deletes-or-touches-protection" (printf "request.operation == 'DELETE' || %s\n&& !%s" $touches (include "holdfast.cel.labelled" "object")))) }}
  rules:
    {{- include "holdfast.resourceRule" (dict "resource" $.resource "operations" $.operations "scope" $part.scope) | nindent 4 }}
{{- end }}
{{- end }}
