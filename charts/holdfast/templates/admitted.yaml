{{- /* Holdfast notes here which deletions it admitted, so that any replica lets controllers finish them. */ -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "holdfast.fullname" . }}-admitted
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "holdfast.labels" . | nindent 4 }}
