{{- $settings := .Values.settings }}
{{- if not (has .Values.mode (list "kafka" "cronjob")) }}{{ fail "mode is kafka or cronjob" }}{{ end }}
{{- /* A pod's own disk would lose the archive with the pod. */}}
{{- if not (regexMatch "^(s3|az|gs)://" $settings.store) }}{{ fail "settings.store must be an s3://, az:// or gs:// URL" }}{{ end }}
{{- if not (hasPrefix "http" $settings.catalog) }}{{ fail "settings.catalog must be OpenSearch's URL" }}{{ end }}
{{- if and (eq .Values.mode "kafka") (not $settings.kafka_brokers) }}{{ fail "settings.kafka_brokers is required in the mode kafka" }}{{ end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}
data:
  {{- range $name, $value := $settings }}
  {{- if has $name (list "opensearch_password" "kafka_password" "codec_auth" "tokens" "run_logs") }}
  {{- fail (printf "settings.%s is secret: put HISTVAULT_%s into one of envFromSecrets" $name (upper $name)) }}
  {{- else if and (eq $name "all_namespaces") $settings.namespaces }}
  {{- else if kindIs "string" $value }}
  HISTVAULT_{{ upper $name }}: {{ $value | quote }}
  {{- else if and (kindIs "slice" $value) (not (has $name (list "rules" "fields"))) }}
  HISTVAULT_{{ upper $name }}: {{ join "," $value | quote }}
  {{- else }}
  HISTVAULT_{{ upper $name }}: {{ toJson $value | quote }}
  {{- end }}
  {{- end }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name }}
  annotations: {{ toJson .Values.serviceAccount.annotations }}
automountServiceAccountToken: false
