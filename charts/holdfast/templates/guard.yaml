{{- /*
The safeguard `holdfast`. A webhook cannot guard its own configuration, but a policy can. No policy can guard its own
binding, so deleting that is a way out that always works.

It names only what every release has: Helm must stay free to delete what an upgrade or a rollback drops.
*/ -}}
{{- define "holdfast.guardsItself" }}
{{- with .Values.safeguards }}{{ if and .enabled (not (has "holdfast" (.except | default list))) }}true{{ end }}{{ end }}
{{- end }}

{{- if include "holdfast.guardsItself" . }}
{{- $protection := include "holdfast.protection" . | fromJson }}
{{- $name := include "holdfast.fullname" . }}
{{- $warns := or (eq $protection.mode "warn") (eq (.Values.safeguards.mode | default "enforce") "warn") }}
{{- $hook := printf "%s-uninstall-guard" $name }}
{{- $metadata := dict "name" (printf "%s-guard" $name) "labels" (include "holdfast.labels" . | fromYaml) }}
{{- $erases := include "holdfast.keepsVolumes" . | empty | ternary "" "It also erases any volume that `holdfast history -A` shows as waiting for Holdfast. " }}
{{- $wayOut := printf "If you mean to, and this is the right cluster, first run: kubectl delete validatingadmissionpolicybinding %s" $metadata.name -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- toYaml $metadata | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    # Objects outside any namespace always match.
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ .Release.Namespace | quote }}}
    resourceRules:
      - {apiGroups: [admissionregistration.k8s.io], apiVersions: ["*"], resources: [validatingwebhookconfigurations], operations: [DELETE]}
      - {apiGroups: [rbac.authorization.k8s.io], apiVersions: ["*"], resources: [clusterroles, clusterrolebindings], operations: [DELETE]}
      - {apiGroups: [apps], apiVersions: ["*"], resources: [deployments], operations: [DELETE]}
      - {apiGroups: [""], apiVersions: ["*"], resources: [services, serviceaccounts, configmaps], operations: [DELETE]}
      - {apiGroups: [""], apiVersions: ["*"], resources: [configmaps], operations: [CREATE]}
      - {apiGroups: [""], apiVersions: ["*"], resources: [secrets], operations: [UPDATE]}
  matchConditions:
    # Only an exempt user can have deleted Holdfast's namespace, and that deletion must finish.
    - name: not-the-namespace-controller
      expression: "!(request.userInfo.username in ['system:serviceaccount:kube-system:namespace-controller', 'system:kube-controller-manager'])"
    {{- with $protection.exempt }}{{ if or .users .groups }}
    - name: not-exempt
      expression: {{ include "holdfast.cel.notExempt" . | toJson }}
    {{- end }}{{ end }}
  validations:
    - reason: Forbidden
      message: {{ printf "Holdfast cannot work without this, so the safeguard holdfast refuses to delete it. %s" $wayOut | quote }}
      expression: >-
        request.operation != 'DELETE' || !(oldObject.metadata.name in (request.resource.group == 'rbac.authorization.k8s.io'
        ? {{ list (printf "%s-read" $name) (printf "%s-server" $name) | toJson }} : {{ list $name | toJson }}))
    {{- /* Helm's note that the release is being uninstalled would block upgrades, so that is refused too. */}}
    - reason: Forbidden
      message: {{ printf "Uninstalling Holdfast ends all protection, so the safeguard holdfast refuses it. %s%s" $erases $wayOut | quote }}
      expression: >-
        request.operation == 'DELETE' || !(object.metadata.?name.orValue('') == {{ toJson $hook }}
        || object.metadata.?name.orValue('').startsWith({{ printf "sh.helm.release.v1.%s.v" .Release.Name | toJson }})
        && object.metadata.?labels[?'status'].orValue('') == 'uninstalling')
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- toYaml $metadata | nindent 2 }}
spec:
  policyName: {{ $metadata.name | quote }}
  validationActions: [{{ $warns | ternary "Warn" "Deny" }}]
---
{{- /* Helm hides a refused deletion, and carries on with the rest. A refused hook stops it first, and is shown. */}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $hook | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- toYaml $metadata.labels | nindent 4 }}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}
