{{- define "holdfast.azureGroupsRules" -}}
{{- $writes := not .Values.reconcilers.azureGroups.dryRun -}}
{{- /* RBAC has no wildcard for *.azure.com: these are the operator's usual API groups, and those installed now. */ -}}
{{- $services := list
  "alertsmanagement" "apimanagement" "app" "appconfiguration" "authorization" "batch" "botservice" "cache" "cdn"
  "cognitiveservices" "communication" "compute" "containerinstance" "containerregistry" "containerservice"
  "datafactory" "dataprotection" "dbformariadb" "dbformysql" "dbforpostgresql" "devices" "documentdb" "eventgrid"
  "eventhub" "insights" "keyvault" "kubernetesconfiguration" "kusto" "machinelearningservices" "managedidentity"
  "monitor" "network" "network.frontdoor" "notificationhubs" "operationalinsights" "quota" "redhatopenshift"
  "resources" "search" "servicebus" "signalrservice" "sql" "storage" "synapse" "web" -}}
{{- $groups := list -}}
{{- range $services }}{{ $groups = append $groups (printf "%s.azure.com" .) }}{{ end -}}
{{- range .Capabilities.APIVersions -}}
{{- if regexMatch "^[^/]+\\.azure\\.com/[^/]*[0-9]{8}[^/]*$" . }}{{ $groups = append $groups (dir .) }}{{ end -}}
{{- end -}}
- apiGroups: [infrastructure.cluster.x-k8s.io]
  resources: [azureclusters, azuremanagedcontrolplanes]
  verbs: [list, watch{{ if $writes }}, patch{{ end }}]
{{- if $writes }}
- apiGroups: [infrastructure.cluster.x-k8s.io]
  resources: [azureclusters/status, azuremanagedcontrolplanes/status]
  verbs: [patch]
# An owner reference with blockOwnerDeletion needs this where OwnerReferencesPermissionEnforcement is on.
- apiGroups: [infrastructure.cluster.x-k8s.io]
  resources: [azureclusters/finalizers, azuremanagedcontrolplanes/finalizers]
  verbs: [update]
{{- end }}
- apiGroups: [infrastructure.cluster.x-k8s.io]
  resources: [azuremachines, azuremachinepools, azuremanagedmachinepools]
  verbs: [list]
- apiGroups: [cluster.x-k8s.io]
  resources: [clusters]
  verbs: [list, watch]
- apiGroups: [cluster.x-k8s.io]
  resources: [machines, machinepools]
  verbs: [list]
- apiGroups: [resources.azure.com]
  resources: [resourcegroups]
  verbs: [list, watch{{ if $writes }}, create, patch, delete{{ end }}]
{{- range $group, $resources := dict
  "network" (list "bastionhosts" "natgateways" "privateendpoints" "virtualnetworks" "virtualnetworkssubnets")
  "containerservice" (list "fleetsmembers" "managedclusters")
  "kubernetesconfiguration" (list "extensions") }}
- apiGroups: [{{ $group }}.azure.com]
  resources: {{ toJson $resources }}
  verbs: [list, watch{{ if $writes }}, patch, delete{{ end }}]
{{- end }}
# An object of any kind may lie in a group.
- apiGroups: {{ $groups | uniq | sortAlpha | toJson }}
  resources: ["*"]
  verbs: [list]
# Metadata only: a namespace's reconcile policy, and whether a credential exists.
- apiGroups: [""]
  resources: [namespaces, secrets]
  verbs: [get]
- apiGroups: [apiextensions.k8s.io]
  resources: [customresourcedefinitions]
  resourceNames: [resourcegroups.resources.azure.com]
  verbs: [get]
{{- end }}

{{- if ((.Values.reconcilers).azureGroups).enabled }}
{{- include "holdfast.clusterRbac" (dict "root" $ "name" "azure-groups" "rules" (include "holdfast.azureGroupsRules" $)) }}
{{- end }}
