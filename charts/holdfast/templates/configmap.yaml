{{- /* The one check of the configuration that a JSON schema cannot express. */ -}}
{{- $seen := dict }}
{{- range (.Values.protection).rules }}
{{- if hasKey $seen .name }}{{ fail (printf "protection.rules: two rules are named %q" .name) }}{{ end }}
{{- $_ := set $seen .name true }}
{{- end }}
{{- $data := dict "config.yaml" (printf "%s\n" (pick .Values "protection" "copiedLabels" "reconcilers" "safeguards" "undo" | toYaml)) }}
{{- with .Values.tls.clientCA }}{{ $_ := set $data "client-ca.crt" . }}{{ end -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "holdfast.metadata" . | nindent 2 }}
data:
  {{- toYaml $data | nindent 2 }}
