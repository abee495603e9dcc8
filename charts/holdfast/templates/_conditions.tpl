{{/*
CEL for the entries' match conditions. They decide which requests leave the API server, and so which ones fail while
Holdfast is down. They may let too much through, because the verdict is always the server's. No rule is rendered here.

An "object" argument is the CEL variable to test: "object" or "oldObject".
*/}}

{{/* The request's resource is one of a list of plural.group names. */}}
{{- define "holdfast.cel.resourceIn" -}}
{{- $names := list }}
{{- range . }}{{ $names = append $names (contains "." . | ternary . (printf "%s." .)) }}{{ end -}}
(request.resource.resource + '.' + request.resource.group in {{ toJson $names }})
{{- end }}

{{- define "holdfast.cel.is" -}}
{{ include "holdfast.cel.resourceIn" (list .) }}
{{- end }}

{{- define "holdfast.cel.label" -}}
{{ . }}.metadata.?labels[?'holdfast.dev/protected'].orValue('false')
{{- end }}

{{/* The label is set, and no controller copied it there. The table is src/guard/copied.rs. Takes "root" and "object". */}}
{{- define "holdfast.cel.labelled" -}}
{{- $always := list "endpoints" "endpointslices.discovery.k8s.io" "ciliumidentities.cilium.io" }}
{{- $issued := list "certificates.cert-manager.io" "certificaterequests.cert-manager.io" "orders.acme.cert-manager.io" "challenges.acme.cert-manager.io" }}
{{- $it := printf "%s.metadata" .object -}}
({{ include "holdfast.cel.label" .object }} != 'false'
  && !{{ include "holdfast.cel.resourceIn" (concat $always (.root.Values.copiedLabels | default list)) }}
  && !({{ include "holdfast.cel.is" "backups.velero.io" }} && {{ $it }}.?labels[?'velero.io/schedule-name'].hasValue())
  && !{{ $it }}.?ownerReferences.orValue([]).exists(owner,
    {{ include "holdfast.cel.is" "ciliumendpoints.cilium.io" }} && owner.kind == 'Pod'
    || {{ include "holdfast.cel.resourceIn" $issued }} && owner.kind in ['Ingress', 'Gateway', 'Certificate', 'CertificateRequest', 'Order']
    || owner.?controller.orValue(false) && (
      {{ include "holdfast.cel.resourceIn" (list "pods" "replicasets.apps" "controllerrevisions.apps" "jobs.batch") }}
      || {{ include "holdfast.cel.is" "persistentvolumeclaims" }} && owner.kind == 'Pod'
        && {{ $it }}.name.startsWith(owner.name + '-') && !{{ $it }}.name.endsWith('-' + owner.name))))
{{- end }}

{{/* The optional field at a path differs between the two objects. */}}
{{- define "holdfast.cel.changed" -}}
object.{{ . }} != oldObject.{{ . }}
{{- end }}

{{- define "holdfast.cel.fromKubeSystem" -}}
(request.userInfo.username.startsWith('system:serviceaccount:kube-system:') || request.userInfo.username == 'system:kube-controller-manager')
{{- end }}

{{/* A Pod is preempted, or taken off a tainted node. */}}
{{- define "holdfast.cel.eviction" -}}
(request.operation == 'DELETE' && {{ include "holdfast.cel.is" "pods" }} && (
  request.userInfo.username in ['system:kube-scheduler', 'system:serviceaccount:kube-system:node-controller']
  || request.userInfo.username.startsWith('system:') && oldObject.?status.?conditions.orValue([]).exists(it,
    it.status == 'True' && it.?reason.orValue('') in ['PreemptionByScheduler', 'DeletionByTaintManager', 'DeletionByDeviceTaintManager'])))
{{- end }}

{{- define "holdfast.cel.released" -}}
({{ . }}.?status.?phase.orValue('') in ['Released', 'Failed'])
{{- end }}

{{- define "holdfast.cel.erases" -}}
({{ . }}.spec.?persistentVolumeReclaimPolicy.orValue('') in ['Delete', 'Recycle'])
{{- end }}

{{/* It is a volume that is bound to a claim, and so may have that claim's protection. */}}
{{- define "holdfast.cel.boundVolume" -}}
({{ include "holdfast.cel.is" "persistentvolumes" }} && {{ . }}.spec.?claimRef.?uid.hasValue() && !{{ include "holdfast.cel.released" . }})
{{- end }}

{{/* A volume is created bound, and is erased at once should that claim not exist. */}}
{{- define "holdfast.cel.erasableCreation" -}}
(request.operation == 'CREATE' && {{ include "holdfast.cel.boundVolume" "object" }} && {{ include "holdfast.cel.erases" "object" }})
{{- end }}

{{/* An UPDATE that can get a volume's data erased, as in src/guard/volume.rs. */}}
{{- define "holdfast.cel.volumeChange" -}}
{{- $erases := include "holdfast.cel.erases" "object" }}
{{- $byPerson := printf "!%s" (include "holdfast.cel.fromKubeSystem" .) -}}
({{ include "holdfast.cel.is" "persistentvolumes" }} && (
  {{ $erases }} && !{{ include "holdfast.cel.erases" "oldObject" }}
  || !{{ include "holdfast.cel.released" "oldObject" }} && ({{ include "holdfast.cel.released" "object" }}
    ? oldObject.spec.?claimRef.?uid.hasValue() && {{ $erases }} && {{ $byPerson }}
    : (oldObject.spec.?claimRef.?uid.hasValue()
        || object.spec.?claimRef.?uid.hasValue() && {{ $erases }} && {{ $byPerson }} && request.userInfo.username != 'system:kube-scheduler')
      && ({{ include "holdfast.cel.changed" "spec.?claimRef.?uid" }}
        || {{ include "holdfast.cel.changed" "spec.?claimRef.?namespace" }}
        || {{ include "holdfast.cel.changed" "spec.?claimRef.?name" }}))))
{{- end }}

{{/* The new object carries a confirmation for its own UID. Any other is inert. */}}
{{- define "holdfast.cel.confirmed" -}}
object.metadata.?annotations[?'holdfast.dev/confirm-deletion'].orValue('').startsWith(object.metadata.?uid.orValue('') + '@')
{{- end }}

{{/* An UPDATE that writes a confirmation, or in which its signer changes the owners. */}}
{{- define "holdfast.cel.confirms" -}}
({{ include "holdfast.cel.confirmed" . }} && (
  {{ include "holdfast.cel.changed" "metadata.?annotations[?'holdfast.dev/confirm-deletion']" }}
  || {{ include "holdfast.cel.changed" "metadata.?annotations[?'holdfast.dev/confirmed-by']" }}
  || {{ include "holdfast.cel.changed" "metadata.?ownerReferences" }}
    && object.metadata.?annotations[?'holdfast.dev/confirmed-by'].orValue('') == request.userInfo.username))
{{- end }}

{{/* An UPDATE that can weaken the label's protection or a bound volume's, or that writes or arms a confirmation. */}}
{{- define "holdfast.cel.touchesProtection" -}}
{{- $was := include "holdfast.cel.labelled" (dict "root" . "object" "oldObject") }}
{{- $is := include "holdfast.cel.labelled" (dict "root" . "object" "object") }}
{{- $old := include "holdfast.cel.label" "oldObject" }}
{{- $new := include "holdfast.cel.label" "object" }}
{{- $bound := include "holdfast.cel.boundVolume" "oldObject" -}}
((!has(oldObject.metadata.deletionTimestamp) || {{ $bound }}) && ({{ $was }}
  ? {{ include "holdfast.cel.confirms" . }}
    || {{ include "holdfast.cel.confirmed" . }} && {{ $old }} != {{ $new }}
    || {{ $new }} == 'false'
    || {{ $old }}.lowerAscii() == 'dual' && {{ $new }}.lowerAscii() != 'dual'
    || !{{ $is }} && (!{{ include "holdfast.cel.fromKubeSystem" . }}
      || {{ include "holdfast.cel.is" "pods" }} && !has(oldObject.metadata.generateName))
    || {{ include "holdfast.cel.volumeChange" . }}
  : {{ include "holdfast.cel.confirmed" . }} && {{ $is }}
    || {{ $bound }} && {{ include "holdfast.cel.volumeChange" . }}))
{{- end }}

{{/* Holdfast's own objects and Helm's release records, which no rule covers. */}}
{{- define "holdfast.cel.own" -}}
{{- $here := printf "oldObject.metadata.?namespace.orValue('') == %s" (toJson .Release.Namespace) -}}
(oldObject.metadata.?labels[?'app.kubernetes.io/name'].orValue('') == 'holdfast' && ({{ $here }}
    || {{ include "holdfast.cel.resourceIn" (list "clusterroles.rbac.authorization.k8s.io" "clusterrolebindings.rbac.authorization.k8s.io") }})
  || {{ include "holdfast.cel.is" "secrets" }} && (oldObject.metadata.name.startsWith('sh.helm.release.v1.')
    || {{ $here }} && oldObject.metadata.name == {{ include "holdfast.tlsSecretName" . | toJson }}))
{{- end }}

{{/* Takes protection.exempt. Judged in the API server, so that it works while Holdfast is down. */}}
{{- define "holdfast.cel.notExempt" -}}
!(request.userInfo.username in {{ toJson (.users | default list) }})
  && !request.userInfo.?groups.orValue([]).exists(group, group in {{ toJson (.groups | default list) }})
{{- end }}
