{{- /*
Entries are separate so that each has its own failure policy, and exclusive so that a request gets one verdict.
docs/architecture.md has the table.
*/ -}}
{{- $rules := .Values.protection.rules | default list }}
{{- $roots := list "namespaces" "customresourcedefinitions.apiextensions.k8s.io" "persistentvolumeclaims" }}
{{- $churn := list "events" "events.events.k8s.io" "leases.coordination.k8s.io" "endpoints" "endpointslices.discovery.k8s.io" }}
{{- $ruled := list }}
{{- $enforcing := list }}
{{- range $rules }}
  {{- $ruled = concat $ruled .resources | uniq }}
  {{- if ne (.mode | default "enforce") "warn" }}{{ $enforcing = append $enforcing . }}{{ end }}
{{- end }}
{{- $hasLabel := list (dict "key" "holdfast.dev/protected" "operator" "Exists") }}
{{- $alive := "!has(oldObject.metadata.deletionTimestamp)" }}
{{- $wasLabelled := include "holdfast.cel.labelled" "oldObject" }}
{{- $isLabelled := include "holdfast.cel.labelled" "object" }}
{{- $touches := include "holdfast.cel.touchesProtection" (dict "root" $ "rules" $rules) -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: {{ include "holdfast.fullname" . }}
  labels:
    {{- include "holdfast.labels" . | nindent 4 }}
  annotations:
    {{- /* `holdfast list` reads the rules here. */}}
    holdfast.dev/protection: {{ toJson .Values.protection | quote }}
    {{- /* Otherwise AKS rewrites the namespace selectors, and the next upgrade conflicts with it. */}}
    admissions.enforcer/disabled: "true"
    {{- /* A dozen resources under rules outgrow the annotation in which client-side apply keeps its copy. */}}
    argocd.argoproj.io/sync-options: ServerSideApply=true
    {{- if eq .Values.tls.mode "cert-manager" }}
    cert-manager.io/inject-ca-from: {{ printf "%s/%s" .Release.Namespace (include "holdfast.fullname" .) | quote }}
    {{- end }}
webhooks:
{{ include "holdfast.entry" (dict "root" $ "name" "cascade.holdfast.dev" "closed" true
  "conditions" (dict "not-terminating" $alive)) }}
  rules:
    {{- range $roots }}
    {{- include "holdfast.resourceRule" (dict "resource" . "operations" (list "DELETE")) | nindent 4 }}
    {{- end }}

{{ include "holdfast.entry" (dict "root" $ "name" "protected.holdfast.dev" "closed" true "objectRequirements" $hasLabel
  "conditions" (dict
    "labelled" $wasLabelled
    "not-terminating" $alive
    "not-a-cascade-root" (printf "!%s" (include "holdfast.cel.resourceIn" $roots)))) }}
  rules:
    - {apiGroups: ["*"], apiVersions: ["*"], resources: ["*"], operations: [DELETE], scope: "*"}

{{ include "holdfast.entry" (dict "root" $ "name" "owners.holdfast.dev" "closed" false
  "conditions" (dict
    "not-labelled" (printf "!%s" $wasLabelled)
    "not-terminating" $alive
    "no-other-entry" (printf "!%s" (include "holdfast.cel.resourceIn" (concat $roots $churn $ruled | uniq))))) }}
  rules:
    - {apiGroups: ["*"], apiVersions: ["*"], resources: ["*"], operations: [DELETE], scope: "*"}

{{ include "holdfast.entry" (dict "root" $ "name" "updates.holdfast.dev" "closed" true "objectRequirements" $hasLabel
  "conditions" (dict
    "labelled" (printf "%s\n|| %s" $wasLabelled $isLabelled)
    "not-terminating" $alive
    "not-a-namespace" (printf "!%s" (include "holdfast.cel.resourceIn" (list "namespaces")))
    "touches-protection" $touches)) }}
  rules:
    - {apiGroups: ["*"], apiVersions: ["*"], resources: ["*/*"], operations: [UPDATE], scope: "*"}

{{- $protected := list $wasLabelled $isLabelled }}
{{- range $enforcing }}{{ if has "namespaces" .resources }}
  {{- $protected = append $protected (include "holdfast.cel.covers" (dict "root" $ "rule" . "object" "oldObject")) }}
{{- end }}{{ end }}
{{- $guarded := printf "((%s) && %s\n|| %s)" (join "\n|| " $protected) $touches (include "holdfast.cel.leavesRule" $enforcing) }}

{{ include "holdfast.entry" (dict "root" $ "name" "namespace-updates.holdfast.dev" "closed" true
  "conditions" (dict "touches-protection" $guarded)) }}
  rules:
    {{- include "holdfast.resourceRule" (dict "resource" "namespaces" "operations" (list "UPDATE")) | nindent 4 }}
{{- if $rules }}

{{ include "holdfast.entry" (dict "root" $ "name" "other-namespace-updates.holdfast.dev" "closed" false
  "conditions" (dict
    "not-enforced" (printf "!%s" $guarded)
    "touches-protection" (printf "%s\n|| %s" $touches (include "holdfast.cel.leavesRule" $rules)))) }}
  rules:
    {{- include "holdfast.resourceRule" (dict "resource" "namespaces" "operations" (list "UPDATE")) | nindent 4 }}
{{- end }}

{{- /* Only warns, when a value such as "yes" or "Dual" is first written. */}}

{{ include "holdfast.entry" (dict "root" $ "name" "label-values.holdfast.dev" "closed" false
  "objectRequirements" (append $hasLabel (dict "key" "holdfast.dev/protected" "operator" "NotIn" "values" (list "true" "dual" "false")))
  "conditions" (dict
    "labelled" $isLabelled
    "just-written" (printf "request.operation == 'CREATE' || %s == 'false' && !%s" (include "holdfast.cel.label" "oldObject") (include "holdfast.cel.confirmed" .)))) }}
  rules:
    - {apiGroups: ["*"], apiVersions: ["*"], resources: ["*"], operations: [CREATE, UPDATE], scope: "*"}

{{- range $id, $resource := without $ruled "namespaces" }}
{{ include "holdfast.ruleEntries" (dict "root" $ "resource" $resource "id" $id
  "operations" (has $resource $roots | ternary (list "UPDATE") (list "UPDATE" "DELETE"))) }}
{{- end }}

{{- if .Values.protection.gardener }}

{{ include "holdfast.entry" (dict "root" $ "name" "crd-deletion-protection.resources.gardener.cloud" "gardener" true "closed" true "conditions" dict
  "objectRequirements" (list (dict "key" "gardener.cloud/deletion-protected" "operator" "In" "values" (list "true")))) }}
  rules:
    - apiGroups: [apiextensions.k8s.io]
      apiVersions: [v1beta1, v1]
      resources: [customresourcedefinitions]
      operations: [DELETE]
      scope: "*"

{{ include "holdfast.entry" (dict "root" $ "name" "cr-deletion-protection.resources.gardener.cloud" "gardener" true "closed" true "conditions" dict) }}
  rules:
    - apiGroups: [druid.gardener.cloud]
      apiVersions: [v1alpha1]
      resources: [etcds]
      operations: [DELETE]
      scope: "*"
    - apiGroups: [extensions.gardener.cloud]
      apiVersions: [v1alpha1]
      resources:
        - backupbuckets
        - backupentries
        - containerruntimes
        - controlplanes
        - dnsrecords
        - extensions
        - infrastructures
        - networks
        - operatingsystemconfigs
        - selfhostedshootexposures
        - workers
      operations: [DELETE]
      scope: "*"
{{- end }}
