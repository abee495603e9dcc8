{{- /*
The floor: the entries that hold in any cluster. They are separate so that each has its own failure policy, and
exclusive so that a request is reported once. src/registration copies from them, by name, to fill the second
configuration. docs/architecture.md has the table.
*/ -}}
{{- define "holdfast.floor" }}
{{- $protection := include "holdfast.protection" . | fromJson }}
{{- $roots := include "holdfast.cascadeRoots" . | fromJsonArray }}
{{- $churn := list "pods" "replicasets.apps" "events" "events.events.k8s.io" "leases.coordination.k8s.io" "endpoints" "endpointslices.discovery.k8s.io" }}
{{- /* Gardener and AKS do not stop a cluster in which an update, or a wildcard, fails closed. */}}
{{- $closed := not .Values.webhook.hibernationSafe }}
{{- $hasLabel := list (dict "key" "holdfast.dev/protected" "operator" "Exists") }}
{{- $alive := "!has(oldObject.metadata.deletionTimestamp)" }}
{{- /* A chart's own Pods and Endpoints must stay when its uninstall is refused. */}}
{{- $helmsOwn := "!has(oldObject.metadata.ownerReferences) && oldObject.metadata.?annotations[?'meta.helm.sh/release-name'].hasValue()" }}
{{- $bound := include "holdfast.cel.boundVolume" "oldObject" }}
{{- $notRoot := printf "!%s && !%s" (include "holdfast.cel.resourceIn" $roots) $bound }}
{{- $notEviction := printf "!%s" (include "holdfast.cel.eviction" .) }}
{{- $wasLabelled := include "holdfast.cel.labelled" (dict "root" $ "object" "oldObject") }}
{{- $isLabelled := include "holdfast.cel.labelled" (dict "root" $ "object" "object") }}
{{- $erasable := include "holdfast.cel.erasableCreation" . }}
{{- $touches := include "holdfast.cel.touchesProtection" . -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  {{- include "holdfast.configurationMetadata" (dict "root" $ "suffix" "") | nindent 2 }}
    {{- /* The server and the commands read the configuration here. The first annotation's shape is frozen. */}}
    holdfast.dev/protection: {{ toJson $protection | quote }}
    holdfast.dev/settings: {{ pick .Values "copiedLabels" "safeguards" "undo" | toJson | quote }}
    {{- /* Hundreds of rules outgrow the annotation in which client-side apply keeps its copy. */}}
    argocd.argoproj.io/sync-options: ServerSideApply=true
    {{- if eq .Values.tls.mode "cert-manager" }}
    cert-manager.io/inject-ca-from: {{ printf "%s/%s" .Release.Namespace (include "holdfast.fullname" .) | quote }}
    {{- end }}
webhooks:
{{ include "holdfast.entry" (dict "root" $ "name" "cascade.holdfast.dev" "closed" true
  "conditions" (dict
    "not-terminating" $alive
    "not-an-unbound-volume" (printf "!%s || %s" (include "holdfast.cel.is" "persistentvolumes") $bound))) }}
  rules:
    {{- range append $roots "persistentvolumes" }}
    {{- include "holdfast.resourceRule" (dict "resource" . "operation" "DELETE") | nindent 4 }}
    {{- end }}

{{ include "holdfast.entry" (dict "root" $ "name" "protected.holdfast.dev" "closed" $closed "objectRequirements" $hasLabel
  "conditions" (dict "labelled" $wasLabelled "not-terminating" $alive "not-a-cascade-root" $notRoot "not-an-eviction" $notEviction)) }}
  rules:
    - {apiGroups: ["*"], apiVersions: ["*"], resources: ["*"], operations: [DELETE], scope: "*"}

{{ include "holdfast.entry" (dict "root" $ "name" "owners.holdfast.dev" "closed" false
  "conditions" (dict
    "not-high-churn" (printf "request.?dryRun.orValue(false) || !%s\n|| %s" (include "holdfast.cel.resourceIn" $churn) $helmsOwn)
    "no-other-entry" (printf "request.operation == 'DELETE'\n? %s && !%s && %s\n: %s && !%s" $alive $wasLabelled $notRoot $erasable $isLabelled))) }}
  rules:
    - {apiGroups: ["*"], apiVersions: ["*"], resources: ["*"], operations: [DELETE], scope: "*"}
    {{- include "holdfast.resourceRule" (dict "resource" "persistentvolumes" "operation" "CREATE") | nindent 4 }}

{{ include "holdfast.entry" (dict "root" $ "name" "updates.holdfast.dev" "closed" $closed "objectRequirements" $hasLabel
  "conditions" (dict
    "no-other-entry" (printf "!%s" (include "holdfast.cel.resourceIn" (list "namespaces" "persistentvolumes")))
    "touches-protection" $touches)) }}
  rules:
    - {apiGroups: ["*"], apiVersions: ["*"], resources: ["*/*"], operations: [UPDATE], scope: "*"}

{{ include "holdfast.entry" (dict "root" $ "name" "namespace-updates.holdfast.dev" "closed" $closed "objectRequirements" $hasLabel
  "conditions" (dict "touches-protection" $touches)) }}
  rules:
    {{- include "holdfast.resourceRule" (dict "resource" "namespaces" "operation" "UPDATE") | nindent 4 }}

{{ include "holdfast.entry" (dict "root" $ "name" "volumes.holdfast.dev" "closed" $closed
  "conditions" (dict "touches-protection" (printf "request.operation == 'UPDATE'\n? %s\n: %s && %s" $touches $erasable $isLabelled))) }}
  rules:
    {{- range list "CREATE" "UPDATE" }}
    {{- include "holdfast.resourceRule" (dict "resource" "persistentvolumes" "operation" .) | nindent 4 }}
    {{- end }}

{{- /* Only warns, when a value such as "yes" or "Dual" is written, or when a person labels what ignores it. */}}
{{- $value := include "holdfast.cel.label" "object" }}
{{- $oldValue := include "holdfast.cel.label" "oldObject" }}
{{- $odd := printf "!(%s in ['true', 'dual']) && (request.operation == 'CREATE' ? !%s : %s != %s && !%s)" $value $erasable $oldValue $value $touches }}
{{- $inVain := printf "request.operation == 'UPDATE' && %s == 'false' && !request.userInfo.username.startsWith('system:')" $oldValue }}

{{ include "holdfast.entry" (dict "root" $ "name" "label-values.holdfast.dev" "closed" false
  "objectRequirements" (append $hasLabel (dict "key" "holdfast.dev/protected" "operator" "NotIn" "values" (list "false")))
  "conditions" (dict "worth-a-warning" (printf "%s\n? %s\n: %s != 'false' && %s" $isLabelled $odd $value $inVain))) }}
  rules:
    - {apiGroups: ["*"], apiVersions: ["*"], resources: ["*"], operations: [CREATE, UPDATE], scope: "*"}

{{- /* Stands in for the rules' own entries until Holdfast has written them, so that an upgrade leaves no gap. */}}

{{ include "holdfast.standIn" (dict "root" $ "name" "rules.holdfast.dev" "rules" $protection.rules) }}
{{ include "holdfast.exemptEntries" (dict "root" $ "churn" $churn) }}

{{- if $protection.gardener }}

{{ include "holdfast.entry" (dict "root" $ "name" "crd-deletion-protection.resources.gardener.cloud" "gardener" true "closed" true "conditions" dict
  "objectRequirements" (list (dict "key" "gardener.cloud/deletion-protected" "operator" "In" "values" (list "true")))) }}
  rules:
    - apiGroups: [apiextensions.k8s.io]
      apiVersions: [v1beta1, v1]
      resources: [customresourcedefinitions]
      operations: [DELETE]
      scope: "*"

{{ include "holdfast.entry" (dict "root" $ "name" "cr-deletion-protection.resources.gardener.cloud" "gardener" true "closed" true "conditions" dict) }}
  rules:
    - apiGroups: [druid.gardener.cloud]
      apiVersions: [v1alpha1]
      resources: [etcds]
      operations: [DELETE]
      scope: "*"
    - apiGroups: [extensions.gardener.cloud]
      apiVersions: [v1alpha1]
      resources:
        - backupbuckets
        - backupentries
        - containerruntimes
        - controlplanes
        - dnsrecords
        - extensions
        - infrastructures
        - networks
        - operatingsystemconfigs
        - selfhostedshootexposures
        - workers
      operations: [DELETE]
      scope: "*"
{{- end }}
{{- end }}
{{ include "holdfast.floor" . | include "holdfast.notingEntries" }}
---
{{- /* Holdfast fills this one from the rules. Helm renders it, so that it goes on a rollback or an uninstall. */}}
{{- $metadata := include "holdfast.configurationMetadata" (dict "root" $ "suffix" "-runtime") | fromYaml }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  {{- toYaml $metadata | nindent 2 }}

{{- /*
Switching to warn mode is a way out while Holdfast is down, when nobody rewrites the entries that fail closed. So in
that one upgrade, a hook puts an empty configuration in their place.
*/}}
{{- $closed := false }}
{{- if eq (include "holdfast.protection" . | fromJson).mode "warn" }}
{{- range (lookup "admissionregistration.k8s.io/v1" "ValidatingWebhookConfiguration" "" $metadata.name).webhooks }}
{{- $closed = or $closed (eq .failurePolicy "Fail") }}
{{- end }}
{{- end }}
{{- if $closed }}
{{- $hook := dict "helm.sh/hook" "post-upgrade,post-rollback" "helm.sh/hook-delete-policy" "before-hook-creation" }}
{{- $ours := dict "meta.helm.sh/release-name" .Release.Name "meta.helm.sh/release-namespace" .Release.Namespace }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  {{- merge (dict "annotations" (merge $hook $ours)) $metadata | toYaml | nindent 2 }}
{{- end }}
