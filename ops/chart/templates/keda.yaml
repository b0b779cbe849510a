{{- $keda := .Values.consumer.keda }}
{{- if and (eq .Values.mode "kafka") $keda.enabled }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ .Release.Name }}-consumer
spec:
  scaleTargetRef: {name: {{ .Release.Name }}-consumer}
  minReplicaCount: {{ $keda.minReplicas }}
  maxReplicaCount: {{ $keda.maxReplicas }}
  triggers:
    - type: kafka
      metadata:
        bootstrapServers: {{ join "," .Values.settings.kafka_brokers | quote }}
        topic: {{ .Values.settings.kafka_topic | quote }}
        consumerGroup: {{ .Values.settings.kafka_group | quote }}
        lagThreshold: {{ $keda.lagThreshold | int | quote }}
        offsetResetPolicy: earliest
      {{- with $keda.authenticationRef }}
      authenticationRef: {name: {{ . | quote }}}
      {{- end }}
{{- end }}
