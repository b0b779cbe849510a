{{- if and .Values.monitoring.enabled (eq .Values.mode "kafka") }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}
  labels: {{ toJson .Values.monitoring.labels }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: histvault
      app.kubernetes.io/instance: {{ .Release.Name }}
  podMetricsEndpoints:
    # Or the pod's Kubernetes namespace would replace the label that names Temporal's.
    - {port: metrics, honorLabels: true}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}
  labels: {{ toJson .Values.monitoring.labels }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.enabled }}
{{- $jobs := printf `namespace="%s", cronjob=~"%s-(archive|compact|status|verify|expire|export)"` .Release.Namespace .Release.Name }}
{{- $archive := printf `namespace="%s", cronjob="%s-archive"` .Release.Namespace .Release.Name }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}-jobs
  labels: {{ toJson .Values.monitoring.labels }}
spec:
  groups:
    - name: histvault-jobs
      rules:
        - alert: HistvaultJobFailed
          # The last job has ended, and no success is as recent as its start.
          expr: |
            max by (cronjob) (kube_cronjob_status_last_schedule_time{ {{- $jobs -}} })
            > max by (cronjob) ({__name__=~"kube_cronjob_(created|status_last_successful_time)", {{ $jobs }}})
            unless max by (cronjob) (kube_cronjob_status_active{ {{- $jobs -}} }) > 0
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: {{ "The last job of {{ $labels.cronjob }} failed. Its log says why." | quote }}
        {{- if eq .Values.mode "cronjob" }}
        - alert: HistvaultArchiveJobLate
          expr: |
            time() - max({__name__=~"kube_cronjob_(created|status_last_successful_time)", {{ $archive }}})
            > {{ .Values.monitoring.archiveLateSeconds | int64 }}
            or absent(kube_cronjob_created{ {{- $archive -}} })
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: No archive job has succeeded lately, or nothing reports on them.
        {{- end }}
{{- end }}
