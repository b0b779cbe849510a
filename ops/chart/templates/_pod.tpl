{{/* Each takes a dict of the chart's `root` and a `role`; the pod also takes `args`. */}}
{{- define "histvault.selector" -}}
app.kubernetes.io/name: histvault
app.kubernetes.io/instance: {{ .root.Release.Name }}
app.kubernetes.io/component: {{ .role }}
{{- end }}

{{- define "histvault.pod" -}}
{{- $values := .root.Values -}}
{{- $isJob := not .port -}}
metadata:
  labels: {{- include "histvault.selector" . | nindent 4 }}
    {{- range $name, $value := $values.podLabels }}
    {{ $name | quote }}: {{ $value | quote }}
    {{- end }}
  annotations:
    {{- range $name, $value := $values.podAnnotations }}
    {{ $name | quote }}: {{ $value | quote }}
    {{- end }}
    checksum/settings: {{ toJson $values.settings | sha256sum }}
spec:
  serviceAccountName: {{ .root.Release.Name }}
  {{- with $values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ . | quote }}
    {{- end }}
  {{- end }}
  enableServiceLinks: false
  restartPolicy: {{ $isJob | ternary "Never" "Always" }}
  terminationGracePeriodSeconds: 40
  securityContext:
    runAsNonRoot: true
    runAsUser: 10001
    fsGroup: 10001
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: {{ .role }}
      image: "{{ $values.image.repository }}:{{ $values.image.tag | default .root.Chart.AppVersion }}"
      imagePullPolicy: {{ $values.image.pullPolicy }}
      args: {{ toJson .args }}
      env:
        - {name: TEMPORAL_ADDRESS, value: {{ $values.temporal.address | quote }}}
        - {name: HISTVAULT_AUDIT_FILE, value: "-"}
        - {name: HISTVAULT_METRICS_ADDRESS, value: "0.0.0.0:9464"}
        {{- range $name, $value := $values.env }}
        - {name: {{ $name | quote }}, value: {{ $value | quote }}}
        {{- end }}
      envFrom:
        - configMapRef: {name: {{ .root.Release.Name }}}
        {{- range $values.envFromSecrets }}
        - secretRef: {name: {{ . | quote }}}
        {{- end }}
      {{- if not $isJob }}
      ports:
        - {name: {{ eq .role "server" | ternary "http" "metrics" }}, containerPort: {{ .port }}}
      {{- $scheme := and (eq .role "server") $values.settings.serve_cert_file | empty | ternary "HTTP" "HTTPS" }}
      startupProbe:
        httpGet: {path: /healthz, port: {{ .port }}, scheme: {{ $scheme }}}
        periodSeconds: 5
        failureThreshold: 60
      # Fails when work has stalled, but not while waiting out an outage.
      livenessProbe:
        httpGet: {path: /healthz, port: {{ .port }}, scheme: {{ $scheme }}}
        periodSeconds: 30
        timeoutSeconds: 10
      readinessProbe:
        httpGet: {path: /readyz, port: {{ .port }}, scheme: {{ $scheme }}}
        timeoutSeconds: 5
      {{- end }}
      resources: {{ toJson $values.resources }}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
        - {name: tmp, mountPath: /data, subPath: data}
        {{- range $values.fileSecrets }}
        - {name: {{ . | quote }}, mountPath: "/secrets/{{ . }}", readOnly: true}
        {{- end }}
  volumes:
    - {name: tmp, emptyDir: {}}
    {{- range $values.fileSecrets }}
    - {name: {{ . | quote }}, secret: {secretName: {{ . | quote }}}}
    {{- end }}
{{- end }}

{{- define "histvault.deployment" -}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .root.Release.Name }}-{{ .role }}
spec:
  {{- if not (kindIs "invalid" .replicas) }}
  replicas: {{ .replicas }}
  {{- end }}
  {{- if eq .role "producer" }}
  # A second producer does no harm, but doubles the load on Temporal's visibility store.
  strategy: {type: Recreate}
  {{- else if eq .role "copier" }}
  strategy: {type: Recreate}
  {{- end }}
  selector:
    matchLabels: {{- include "histvault.selector" . | nindent 6 }}
  template: {{- include "histvault.pod" . | nindent 4 }}
{{- end }}

{{- define "histvault.cronjob" -}}
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: {{ .root.Release.Name }}-{{ .role }}
spec:
  schedule: {{ get .root.Values.schedules .role | quote }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 1
      activeDeadlineSeconds: {{ get .root.Values.deadlines .role | int64 }}
      template: {{- include "histvault.pod" . | nindent 8 }}
{{- end }}
