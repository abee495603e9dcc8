{{- /* The Secrets get no instance label: Argo CD would take them for its own, and prune them. */}}
{{- if eq .Values.tls.mode "cert-manager" }}
{{- $name := include "holdfast.fullname" . }}
{{- $issuerRef := .Values.tls.issuerRef }}
{{- if not $issuerRef }}
{{- /* A self-signed serving certificate would change the caBundle at each renewal, before the Pods see the new key. */}}
{{- $issuerRef = dict "kind" "Issuer" "name" (printf "%s-ca" $name) }}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: {{ $name }}-self-signed
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "holdfast.labels" . | nindent 4 }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: {{ $name }}-ca
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "holdfast.labels" . | nindent 4 }}
spec:
  isCA: true
  commonName: holdfast-ca
  duration: 87600h
  privateKey: {algorithm: ECDSA, rotationPolicy: Never}
  secretName: {{ $name }}-ca
  secretTemplate:
    labels: {app.kubernetes.io/name: holdfast}
  issuerRef:
    kind: Issuer
    name: {{ $name }}-self-signed
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: {{ $name }}-ca
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "holdfast.labels" . | nindent 4 }}
spec:
  ca:
    secretName: {{ $name }}-ca
{{- end }}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "holdfast.metadata" . | nindent 2 }}
spec:
  dnsNames: [{{ printf "%s.%s.svc" $name .Release.Namespace | quote }}]
  usages: [digital signature, server auth]
  privateKey: {algorithm: ECDSA, rotationPolicy: Always}
  secretName: {{ include "holdfast.tlsSecretName" . | quote }}
  secretTemplate:
    labels: {app.kubernetes.io/name: holdfast}
  issuerRef:
    {{- toYaml $issuerRef | nindent 4 }}
{{- end }}
