{{- /*
Without a level of its own, Holdfast's reads queue behind the very deletions that wait for its verdict.
Values from before this key existed get the level too.
*/ -}}
{{- if dig "enabled" true (.Values.priorityLevel | default dict) -}}
{{- $metadata := omit (include "holdfast.metadata" . | fromYaml) "namespace" -}}
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: PriorityLevelConfiguration
metadata:
  {{- toYaml $metadata | nindent 2 }}
spec:
  type: Limited
  limited:
    nominalConcurrencyShares: 20
    # Lent seats come back only every ten seconds, which is as long as a review may take.
    lendablePercent: 0
    limitResponse:
      type: Queue
      # One client, so one queue: long enough for a replica that starts to watch a thousand resources.
      queuing: {queues: 1, handSize: 1, queueLengthLimit: 1000}
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  {{- toYaml $metadata | nindent 2 }}
spec:
  priorityLevelConfiguration:
    name: {{ $metadata.name | quote }}
  # Ahead of every schema that Kubernetes has for ServiceAccounts in general.
  matchingPrecedence: 700
  rules:
    - subjects:
        - kind: ServiceAccount
          serviceAccount:
            namespace: {{ .Release.Namespace | quote }}
            name: {{ include "holdfast.serviceAccountName" . | quote }}
      resourceRules:
        - {verbs: ["*"], apiGroups: ["*"], resources: ["*"], namespaces: ["*"], clusterScope: true}
      nonResourceRules:
        - {verbs: ["*"], nonResourceURLs: ["*"]}
{{- end }}
