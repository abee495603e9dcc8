{{- /*
Entries for the time between an upgrade and Holdfast's next write of its own, which may be long if it is down.
Holdfast then removes them. Helm applies this file before webhooks.yaml, and they start out with the caBundle in use.
*/ -}}
{{- $name := include "holdfast.fullname" . }}
{{- $floor := lookup "admissionregistration.k8s.io/v1" "ValidatingWebhookConfiguration" "" $name }}
{{- $second := lookup "admissionregistration.k8s.io/v1" "ValidatingWebhookConfiguration" "" (printf "%s-runtime" $name) }}
{{- $protection := include "holdfast.protection" . | fromJson }}
{{- $entry := dict }}
{{- $parked := false }}
{{- range $floor.webhooks }}{{ if eq .name "rules.holdfast.dev" }}{{ $parked = (.objectSelector).matchExpressions }}{{ end }}{{ end }}

{{- if not $floor.webhooks }}
{{- else if not (or $parked ($second.metadata).ownerReferences) }}
  {{- /* Holdfast has written nothing yet, so no entry has the Pods that own something. The first release saw them all. */}}
  {{- $labelled := include "holdfast.cel.labelled" (dict "root" $ "object" "oldObject") }}
  {{- $entry = include "holdfast.entry" (dict "root" $ "name" "pods.handover.holdfast.dev" "closed" false "conditions" (dict
    "not-terminating" "!has(oldObject.metadata.deletionTimestamp)"
    "no-other-entry" (printf "!request.?dryRun.orValue(false) && !%s" $labelled))) | fromYamlArray | first }}
  {{- $rules := list }}
  {{- range list "pods" "replicasets.apps" }}
    {{- $rules = concat $rules (include "holdfast.resourceRule" (dict "resource" . "operation" "DELETE") | fromYamlArray) }}
  {{- end }}
  {{- $_ := set $entry "rules" $rules }}
{{- else if ne $protection.mode "warn" }}
  {{- /* The floor's stand-in is parked, so new and changed rules need one of their own. */}}
  {{- $before := dig "annotations" "holdfast.dev/protection" "{}" $floor.metadata | fromJson }}
  {{- $enforced := eq ($before.mode | default "enforce") "warn" | ternary list ($before.rules | default list) }}
  {{- $added := list }}
  {{- range $protection.rules }}{{ if not (has . $enforced) }}{{ $added = append $added . }}{{ end }}{{ end }}
  {{- $entry = include "holdfast.standIn" (dict "root" $ "name" "rules.handover.holdfast.dev" "rules" $added) | fromYamlArray | first }}
  {{- /* What an earlier upgrade added is just as new to a Holdfast that has been down since. */}}
  {{- range (lookup "admissionregistration.k8s.io/v1" "ValidatingWebhookConfiguration" "" (printf "%s-handover" $name)).webhooks }}
    {{- if eq .name $entry.name }}{{ $_ := set $entry "rules" (concat .rules ($entry.rules | default list) | uniq) }}{{ end }}
  {{- end }}
{{- end }}

{{- if $entry.rules }}
{{- with (first $floor.webhooks).clientConfig.caBundle }}{{ $_ := set $entry.clientConfig "caBundle" . }}{{ end }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  {{- include "holdfast.configurationMetadata" (dict "root" $ "suffix" "-handover") | nindent 2 }}
  ownerReferences:
    - {{ merge (pick $floor "apiVersion" "kind") (pick $floor.metadata "name" "uid") | toJson }}
webhooks:
{{ list $entry | toYaml }}
{{- end }}
