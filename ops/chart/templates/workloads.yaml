{{- if eq .Values.mode "kafka" }}
{{ include "histvault.deployment" (dict "root" . "role" "producer" "args" (list "produce") "port" 9464 "replicas" 1) }}
{{- $consumer := dict "root" . "role" "consumer" "args" (list "consume") "port" 9464 }}
{{- if not .Values.consumer.keda.enabled }}{{ $_ := set $consumer "replicas" .Values.consumer.replicas }}{{ end }}
{{ include "histvault.deployment" $consumer }}
{{- else }}
{{ include "histvault.cronjob" (dict "root" . "role" "archive" "args" (list "archive")) }}
{{ include "histvault.cronjob" (dict "root" . "role" "compact" "args" (list "compact" "--yes")) }}
{{- if .Values.schedules.status }}
{{ include "histvault.cronjob" (dict "root" . "role" "status" "args" (list "status")) }}
{{- end }}
{{- end }}
{{- if .Values.schedules.verify }}
{{ include "histvault.cronjob" (dict "root" . "role" "verify" "args" (list "verify" "--sample" (toString .Values.verify.sample))) }}
{{- end }}
{{- if .Values.schedules.expire }}
{{- $expire := list "expire" "--yes" }}
{{- with .Values.expire.acceptRules }}
{{- if not (regexMatch "^[0-9a-f]{16}$" (toString .)) }}{{ fail "expire.acceptRules is the quoted id that `histvault expire --dry-run` prints" }}{{ end }}
{{- $expire = append $expire (printf "--accept-rules=%s" .) }}
{{- end }}
{{ include "histvault.cronjob" (dict "root" . "role" "expire" "args" $expire) }}
{{- end }}
{{- if .Values.export.url }}
{{ include "histvault.cronjob" (dict "root" . "role" "export" "args" (list "export" .Values.export.url)) }}
{{- end }}
{{- if .Values.copy.url }}
{{- if not (regexMatch "^(s3|az|gs)://" .Values.copy.url) }}{{ fail "copy.url must be an s3://, az:// or gs:// URL" }}{{ end }}
{{ include "histvault.deployment" (dict "root" . "role" "copier" "args" (list "copy" "--follow" "--to" .Values.copy.url) "port" 9464 "replicas" 1) }}
{{- end }}
{{- if .Values.server.enabled }}
{{ include "histvault.deployment" (dict "root" . "role" "server" "args" (list "serve" "--host" "0.0.0.0" "--http-port" "8240" "--grpc-port" "7240") "port" 8240 "replicas" .Values.server.replicas) }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
spec:
  # A browser's session lives in the pod that it signed in to.
  sessionAffinity: ClientIP
  selector: {{- include "histvault.selector" (dict "root" . "role" "server") | nindent 4 }}
  ports:
    - {name: http, port: 8240}
    - {name: grpc, port: 7240, appProtocol: grpc}
{{- end }}
