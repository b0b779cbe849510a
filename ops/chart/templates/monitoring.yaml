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
