apiVersion: v1
kind: Service
metadata:
  {{- include "holdfast.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "holdfast.selectorLabels" . | nindent 4 }}
  ports:
    - name: webhook
      port: {{ .Values.service.port }}
      targetPort: webhook
      appProtocol: https
    - name: metrics
      port: 8080
      targetPort: admin
      appProtocol: http
