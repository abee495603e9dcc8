{{- /* Undo's rights, the policy that narrows them, the gate for volumes, and the note that outlives it. */ -}}

{{- define "holdfast.undoOwnRules" }}
- apiGroups: [""]
  resources: [secrets]
  verbs: [create, list, delete]
{{- /* The leader's Lease, and one for each replica. */}}
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create, get, list, update, patch, delete]
{{- end }}

{{- /* Even with no retention, the volumes that were kept earlier must expire. */ -}}
{{- define "holdfast.undoVolumeRules" }}
- apiGroups: [""]
  resources: [persistentvolumes]
  verbs: [create, patch]
{{- if and (include "holdfast.keepsVolumes" .) (eq .Values.tls.mode "self-managed") }}
- apiGroups: [admissionregistration.k8s.io]
  resources: [validatingwebhookconfigurations]
  resourceNames: [{{ printf "%s-volumes" (include "holdfast.fullname" .) | quote }}]
  verbs: [patch]
{{- end }}
{{- end }}

{{- if (.Values.undo).enabled }}
{{- $name := printf "%s-undo" (include "holdfast.fullname" .) }}
{{ include "holdfast.namespacedRbac" (dict "root" $ "name" "undo" "namespace" .Release.Namespace "rules" (include "holdfast.undoOwnRules" .)) }}
{{ include "holdfast.clusterRbac" (dict "root" $ "name" "undo" "rules" (include "holdfast.undoVolumeRules" .)) }}
---
{{- /* Patching or creating any volume is close to an administrator's right, and RBAC cannot say less. */}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name | quote }}
  labels:
    {{- include "holdfast.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [persistentvolumes], operations: [CREATE, UPDATE]}
  matchConditions:
    - name: by-holdfast
      expression: {{ printf "request.userInfo.username == 'system:serviceaccount:%s:%s'" .Release.Namespace (include "holdfast.serviceAccountName" .) | quote }}
  variables:
    - name: retained
      expression: object.spec.persistentVolumeReclaimPolicy == 'Retain'
    - name: kept
      expression: object.metadata.?labels[?'holdfast.dev/kept'].orValue('') == 'true'
  validations:
    - message: Holdfast may create only a kept volume, for a claim that was deleted.
      expression: oldObject != null || variables.kept && variables.retained && object.spec.?claimRef.?uid.hasValue()
    - message: Holdfast may not change a volume's claim.
      expression: oldObject == null || object.spec.?claimRef == oldObject.spec.?claimRef
    - message: Holdfast may only keep a volume that would be erased, or erase a released one that it has kept.
      expression: >-
        oldObject == null || variables.kept && (variables.retained
          ? oldObject.spec.persistentVolumeReclaimPolicy != 'Retain'
          : oldObject.metadata.?labels[?'holdfast.dev/kept'].hasValue() && oldObject.status.phase in ['Released', 'Failed'])
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name | quote }}
  labels:
    {{- include "holdfast.labels" . | nindent 4 }}
spec:
  policyName: {{ $name | quote }}
  validationActions: [Deny]
---
{{- /*
Applying the old manifests is most people's first answer to a deletion. If they hold the volume, with the policy Delete,
that would erase it. Expiry and `holdfast forget` show that they mean it by removing an annotation in the same write.
*/}}
{{- $keptVolumes := printf "%s-kept-volumes" (include "holdfast.fullname" .) }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $keptVolumes | quote }}
  labels:
    {{- include "holdfast.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    objectSelector:
      matchLabels: {holdfast.dev/kept: "true"}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [persistentvolumes], operations: [UPDATE]}
  matchConditions:
    - name: leaves-retain
      expression: >-
        oldObject.spec.persistentVolumeReclaimPolicy == 'Retain' && object.spec.persistentVolumeReclaimPolicy != 'Retain'
    - name: has-no-claim
      expression: >-
        oldObject.metadata.?labels[?'holdfast.dev/kept'].hasValue()
        && (oldObject.status.phase in ['Released', 'Failed']
          || oldObject.spec.?claimRef.?uid.orValue('') == oldObject.metadata.?annotations[?'holdfast.dev/kept-for'].orValue('-'))
  validations:
    - reason: Forbidden
      message: >-
        this would erase the data that Holdfast keeps for a deleted claim. See `holdfast history -A`, and then undo or
        forget that deletion. To take the volume over yourself, first remove its label holdfast.dev/kept.
      expression: >-
        object.metadata.?labels[?'holdfast.dev/kept'].hasValue()
        && !object.metadata.?annotations[?'holdfast.dev/reclaim-policy'].hasValue()
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $keptVolumes | quote }}
  labels:
    {{- include "holdfast.labels" . | nindent 4 }}
spec:
  policyName: {{ $keptVolumes | quote }}
  validationActions: [{{ eq (include "holdfast.protection" . | fromJson).mode "warn" | ternary "Warn" "Deny" }}]
---
{{- /* `helm uninstall` prints no notes, but it does name what it leaves. */}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-leaves-records-and-kept-volumes
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "holdfast.labels" . | nindent 4 }}
    app.kubernetes.io/component: undo
  annotations:
    helm.sh/resource-policy: keep
data:
  README: |
    Turning undo off, or uninstalling Holdfast, leaves its records and kept volumes, and they no longer expire.
    `holdfast history -A` lists them, `holdfast undo` restores them, and `holdfast forget` erases them.

      kubectl get pv -l holdfast.dev/kept=true
      kubectl -n {{ .Release.Namespace }} get secrets -l app.kubernetes.io/component=undo
{{- end }}

{{- /*
Kubernetes erases a volume only after it has marked it Released, and Holdfast keeps it before it lets that happen.
The gate has a configuration of its own, so that deleting the others in an emergency erases nothing. It holds no
user up, so it fails closed in every mode and for everyone.
*/}}
{{- define "holdfast.volumeGate" }}
{{- $gate := include "holdfast.entry" (dict "root" $ "name" "kept-volumes.holdfast.dev" "closed" true "conditions" dict) | fromYamlArray | first }}
{{- $_ := set $gate.clientConfig.service "path" "/webhooks/enforce" }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  {{- include "holdfast.configurationMetadata" (dict "root" $ "suffix" "-volumes") | nindent 2 }}
    {{- if eq .Values.tls.mode "cert-manager" }}
    cert-manager.io/inject-ca-from: {{ printf "%s/%s" .Release.Namespace (include "holdfast.fullname" .) | quote }}
    {{- end }}
webhooks:
{{ omit $gate "failurePolicy" "matchConditions" | list | toYaml }}
  failurePolicy: Fail
  matchConditions:
    - name: about-to-be-erased
      expression: >-
        object.spec.persistentVolumeReclaimPolicy != 'Retain'
        && object.?status.?phase.orValue('') in ['Released', 'Failed']
        && !(oldObject.?status.?phase.orValue('') in ['Released', 'Failed'])
  rules:
    - {apiGroups: [""], apiVersions: [v1], resources: [persistentvolumes/status], operations: [UPDATE], scope: "*"}
{{- end }}

{{- if include "holdfast.keepsVolumes" . }}
---
{{ include "holdfast.volumeGate" . | include "holdfast.notingEntries" }}
{{- else }}
{{- include "holdfast.refuseToEraseWaitingVolumes" . }}
{{- end }}
