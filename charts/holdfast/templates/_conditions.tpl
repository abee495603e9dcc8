{{/*
CEL for the webhook entries' match conditions. They decide which requests leave the API server, and so
which requests fail while Holdfast is down; the verdict is always the server's. Each mirrors a function
in src/protection, and the admission tests hold the two together.

"object" arguments are the CEL variable to test: "object" or "oldObject".
*/}}

{{/* The request's resource is one of a list of plural.group names. */}}
{{- define "holdfast.cel.resourceIn" -}}
{{- $names := list }}
{{- range . }}{{ $names = append $names (contains "." . | ternary . (printf "%s." .)) }}{{ end -}}
(request.resource.resource + '.' + request.resource.group in {{ toJson $names }})
{{- end }}

{{- define "holdfast.cel.label" -}}
{{ . }}.metadata.?labels[?'holdfast.dev/protected'].orValue('false')
{{- end }}

{{/* The label is set, and is not one that a controller copied. */}}
{{- define "holdfast.cel.labelled" -}}
({{ include "holdfast.cel.label" . }} != 'false'
  && !{{ include "holdfast.cel.resourceIn" (list "endpoints" "endpointslices.discovery.k8s.io") }}
  && !{{ . }}.metadata.?ownerReferences.orValue([]).exists(owner, owner.?controller.orValue(false) && (
    {{ include "holdfast.cel.resourceIn" (list "pods" "replicasets.apps" "controllerrevisions.apps" "jobs.batch") }}
    || {{ include "holdfast.cel.resourceIn" (list "persistentvolumeclaims") }} && owner.kind == 'Pod'
      && {{ . }}.metadata.name.startsWith(owner.name + '-') && !{{ . }}.metadata.name.endsWith('-' + owner.name))))
{{- end }}

{{/* The new object carries a confirmation for its own UID. Any other is inert. */}}
{{- define "holdfast.cel.confirmed" -}}
object.metadata.?annotations[?'holdfast.dev/confirm-deletion'].orValue('').startsWith(object.metadata.?uid.orValue('') + '@')
{{- end }}

{{- define "holdfast.cel.byController" -}}
(request.userInfo.username.startsWith('system:serviceaccount:kube-system:') || request.userInfo.username == 'system:kube-controller-manager')
{{- end }}

{{/* The optional field at a path differs between the two objects. */}}
{{- define "holdfast.cel.changed" -}}
object.{{ . }} != oldObject.{{ . }}
{{- end }}

{{/* Takes "object" and "selector". */}}
{{- define "holdfast.cel.selects" -}}
{{- $tests := list }}
{{- range include "holdfast.requirements" .selector | fromJsonArray }}
{{- $label := printf "%s.metadata.?labels[?%s]" $.object (toJson .key) }}
{{- $test := printf "%s.hasValue()" $label }}
{{- /* No label's value is a space. */}}
{{- if .values }}{{ $test = printf "(%s.orValue(' ') in %s)" $label (toJson .values) }}{{ end }}
{{- $tests = append $tests (has .operator (list "In" "Exists") | ternary $test (print "!" $test)) }}
{{- end -}}
({{ join " && " $tests | default "true" }})
{{- end }}

{{/* Holdfast's own objects and Helm's release records, which no rule covers. Takes "root" and "object". */}}
{{- define "holdfast.cel.own" -}}
{{- $here := printf "%s.metadata.?namespace.orValue('') == %s" .object (toJson .root.Release.Namespace) -}}
({{ .object }}.metadata.?labels[?'app.kubernetes.io/name'].orValue('') == 'holdfast' && ({{ $here }}
    || {{ include "holdfast.cel.resourceIn" (list "clusterroles.rbac.authorization.k8s.io" "clusterrolebindings.rbac.authorization.k8s.io") }})
  || {{ include "holdfast.cel.resourceIn" (list "secrets") }} && ({{ .object }}.metadata.name.startsWith('sh.helm.release.v1.')
    || {{ $here }} && {{ .object }}.metadata.name == {{ include "holdfast.tlsSecretName" .root | toJson }}))
{{- end }}

{{/*
A rule covers the object, as far as the object itself tells: CEL cannot see the labels of the namespace
around it. Takes "root", "rule" and "object".
*/}}
{{- define "holdfast.cel.covers" -}}
({{ include "holdfast.cel.resourceIn" .rule.resources }}
{{- with .rule.objectSelector }} && {{ include "holdfast.cel.selects" (dict "object" $.object "selector" .) }}{{ end }}
{{- if and .rule.namespaceSelector (has "namespaces" .rule.resources) }}
  && (!{{ include "holdfast.cel.resourceIn" (list "namespaces") }} || {{ include "holdfast.cel.selects" (dict "object" .object "selector" .rule.namespaceSelector) }})
{{- end }}
  && !{{ include "holdfast.cel.own" . }})
{{- end }}

{{/* A namespace's new labels take it out of one of the rules. */}}
{{- define "holdfast.cel.leavesRule" -}}
(false
{{- range . }}{{ with .namespaceSelector }}
  || {{ include "holdfast.cel.selects" (dict "object" "oldObject" "selector" .) }} && !{{ include "holdfast.cel.selects" (dict "object" "object" "selector" .) }}
{{- end }}{{ end }})
{{- end }}

{{/* An UPDATE that can weaken protection, or that writes or arms a confirmation. Takes "root" and "rules". */}}
{{- define "holdfast.cel.touchesProtection" -}}
({{ include "holdfast.cel.confirmed" . }} && (
    {{ include "holdfast.cel.changed" "metadata.?annotations[?'holdfast.dev/confirm-deletion']" }}
    || {{ include "holdfast.cel.changed" "metadata.?annotations[?'holdfast.dev/confirmed-by']" }}
    || {{ include "holdfast.cel.changed" "metadata.?labels[?'holdfast.dev/protected']" }}
    || {{ include "holdfast.cel.changed" "metadata.?ownerReferences" }} && (
      object.metadata.?annotations[?'holdfast.dev/confirmed-by'].orValue('') == request.userInfo.username
      || !{{ include "holdfast.cel.labelled" "oldObject" }}))
  || {{ include "holdfast.cel.labelled" "oldObject" }} && (
    {{ include "holdfast.cel.label" "object" }} == 'false'
    || {{ include "holdfast.cel.label" "oldObject" }} == 'dual' && {{ include "holdfast.cel.label" "object" }} != 'dual'
    || !{{ include "holdfast.cel.labelled" "object" }}
      && (!{{ include "holdfast.cel.byController" . }}
        || {{ include "holdfast.cel.resourceIn" (list "pods") }} && !has(oldObject.metadata.generateName)))
  || {{ include "holdfast.cel.resourceIn" (list "persistentvolumes") }} && (
    oldObject.spec.persistentVolumeReclaimPolicy == 'Retain' && object.spec.persistentVolumeReclaimPolicy != 'Retain'
    || !(oldObject.?status.?phase.orValue('') in ['Released', 'Failed']) && (
      oldObject.spec.?claimRef.?uid.hasValue()
      || object.spec.?claimRef.?uid.hasValue() && object.spec.persistentVolumeReclaimPolicy != 'Retain'
        && !{{ include "holdfast.cel.byController" . }} && request.userInfo.username != 'system:kube-scheduler'
    ) && (
      {{ include "holdfast.cel.changed" "spec.?claimRef.?uid" }}
      || {{ include "holdfast.cel.changed" "spec.?claimRef.?namespace" }}
      || {{ include "holdfast.cel.changed" "spec.?claimRef.?name" }}))
{{- range .rules }}
{{- $before := include "holdfast.cel.covers" (dict "root" $.root "rule" . "object" "oldObject") }}
{{- $after := include "holdfast.cel.covers" (dict "root" $.root "rule" . "object" "object") }}
  || {{ include "holdfast.cel.changed" "metadata.?labels" }} && (
    {{ $before }} ? !{{ $after }} : {{ include "holdfast.cel.confirmed" . }})
{{- end }})
{{- end }}

{{/* Takes protection.exempt. Judged in the API server, so that it works while Holdfast is down. */}}
{{- define "holdfast.cel.notExempt" -}}
!(request.userInfo.username in {{ toJson (.users | default list) }})
  && !request.userInfo.?groups.orValue([]).exists(group, group in {{ toJson (.groups | default list) }})
{{- end }}
