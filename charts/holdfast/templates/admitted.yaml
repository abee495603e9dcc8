{{- /* Holdfast notes here which deletions it admitted, so that any replica lets controllers finish them. */ -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "holdfast.fullname" . }}-admitted
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "holdfast.labels" . | nindent 4 }}
  {{- /* It also notes the last configuration, to report an upgrade that covers less. The first release did not. */}}
  {{- $floor := lookup "admissionregistration.k8s.io/v1" "ValidatingWebhookConfiguration" "" (include "holdfast.fullname" .) }}
  {{- $noted := dig "metadata" "annotations" dict $floor }}
  {{- if and (hasKey $noted "holdfast.dev/protection") (not (hasKey $noted "holdfast.dev/entries")) }}
  annotations:
    holdfast.dev/covered-before: {{ printf `{"protection": %s}` (get $noted "holdfast.dev/protection") | quote }}
  {{- end }}
