{{/* Empty unless undo keeps volumes. */}}
{{- define "holdfast.keepsVolumes" -}}
{{- if and (.Values.undo).enabled (regexMatch "[1-9]" (((.Values.undo).volumes).retention | default "72h")) }}true{{ end }}
{{- end }}

{{/*
The other entries leave exempt users out, so their deletions are recorded through these, which fail open.
They are there, with no rules, even when nobody needs them: Helm 4 cannot remove an entry that cert-manager has filled.
Takes "root" and "churn", the resources that are not sent.
*/}}
{{- define "holdfast.exemptEntries" -}}
{{- $exempt := (include "holdfast.protection" .root | fromJson).exempt | default dict }}
{{- $definitions := "customresourcedefinitions.apiextensions.k8s.io" }}
{{- range $name := list "exempt" "exempt-definitions" }}
{{- $entry := include "holdfast.entry" (dict "root" $.root "name" (printf "%s.holdfast.dev" $name) "closed" false "conditions" dict) | fromYamlArray | first }}
{{- /* A CRD's instances are stored before the answer, which takes longer. */}}
{{- if ne $name "exempt" }}{{ $_ := set $entry "timeoutSeconds" $.root.Values.webhook.timeoutSeconds }}{{ end }}
{{ omit $entry "matchConditions" | list | toYaml }}
{{- if and ($.root.Values.undo).enabled (or $exempt.users $exempt.groups) }}
  matchConditions:
    - name: recorded
      expression: |-
        !({{ include "holdfast.cel.notExempt" $exempt | indent 8 | trim }})
        && !request.?dryRun.orValue(false) && !has(oldObject.metadata.deletionTimestamp)
  {{- if eq $name "exempt" }}
        && !{{ include "holdfast.cel.resourceIn" (append $.churn $definitions) }}
  rules:
    - {apiGroups: ["*"], apiVersions: ["*"], resources: ["*"], operations: [DELETE], scope: "*"}
  {{- else }}
  rules:
    {{- include "holdfast.resourceRule" (dict "resource" $definitions "operation" "DELETE") | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* An upgrade that removes the gate would let Kubernetes erase the volumes that wait at it for a Holdfast that is down. */}}
{{- define "holdfast.refuseToEraseWaitingVolumes" -}}
{{- if lookup "admissionregistration.k8s.io/v1" "ValidatingWebhookConfiguration" "" (printf "%s-volumes" (include "holdfast.fullname" .)) }}
{{- $volumes := (lookup "v1" "PersistentVolume" "" "").items }}
{{- $claims := dict }}
{{- range (lookup "v1" "PersistentVolumeClaim" "" "").items }}{{ $_ := set $claims .metadata.uid true }}{{ end }}
{{- range $volumes }}
{{- $claim := dig "spec" "claimRef" "uid" "" . }}
{{- if and $claim (not (hasKey $claims $claim)) (ne .spec.persistentVolumeReclaimPolicy "Retain") (eq (dig "status" "phase" "" .) "Bound") }}
{{- fail (printf "volume %s waits for Holdfast to keep it, and this upgrade would erase it. Start Holdfast first, or see `holdfast history -A` and then undo or forget it" .metadata.name) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
