rule_files: [../chart/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: histvault goes down and its metrics vanish
    interval: 1m
    input_series:
      - {series: 'archival_oldest_unarchived_age_seconds{namespace="shop"}', values: 60x10 stale}
      - {series: 'archival_retention_seconds{namespace="shop"}', values: 259200x10 stale}
    alert_rule_test:
      - {eval_time: 47h, alertname: HistvaultRetentionAtRisk, exp_alerts: []}
      - eval_time: 49h
        alertname: HistvaultRetentionAtRisk
        exp_alerts:
          - exp_labels: {severity: critical, namespace: shop}
            exp_annotations:
              summary: The oldest unarchived run of shop has used two thirds of its retention.
      - eval_time: 30m
        alertname: HistvaultDown
        exp_alerts:
          - {exp_labels: {severity: warning}, exp_annotations: {summary: No histvault producer reports.}}

  - name: a backlog grows, and is then cleared
    interval: 1m
    input_series:
      - {series: 'archival_oldest_unarchived_age_seconds{namespace="shop"}', values: 0+60x59 60x30}
      - {series: 'archival_retention_seconds{namespace="shop"}', values: 3600x90}
    promql_expr_test:
      - {expr: count(ALERTS), eval_time: 35m, exp_samples: []}
      - expr: ALERTS
        eval_time: 55m
        exp_samples:
          - labels: 'ALERTS{alertname="HistvaultRetentionAtRisk", alertstate="firing", namespace="shop", severity="critical"}'
            value: 1
      - {expr: count(ALERTS), eval_time: 65m, exp_samples: []}

  - name: everything else goes wrong after twenty good minutes
    interval: 1m
    input_series:
      - {series: 'archival_retention_seconds{namespace="shop"}', values: 3600x60}
      - {series: 'archival_lost_runs{namespace="shop"}', values: 0x20 1x40}
      - {series: 'archival_runs{namespace="shop", state="RETRY_EXHAUSTED"}', values: 0x20 3x40}
      - {series: archival_storage_write_errors_total, values: 0x20 1+5x40}
      - {series: archival_search_index_write_errors_total, values: 0x20 1+5x40}
      - {series: archival_dead_letters_total, values: 0x20 1x40}
      - {series: archival_verify_problems, values: 0x20 2x40}
      - {series: 'archival_open_gaps{namespace="shop"}', values: 0x20 1x40}
      - {series: 'archival_namespace_refused{namespace="shop"}', values: 0x20 1x40}
      - {series: 'archival_scanned_until_timestamp_seconds{namespace="shop"}', values: 0+60x20 1200x40}
      - {series: archival_unreachable_stores, values: 0x20 1x40}
      - {series: 'archival_copy_lag_seconds{copy="slow"}', values: 10x20 4000x40}
      - {series: 'archival_copy_lag_seconds{copy="gone"}', values: 10x20 stale}
    promql_expr_test:
      - {expr: count(ALERTS), eval_time: 19m, exp_samples: []}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 50m
        exp_samples:
          - {labels: '{alertname="HistvaultRunsLost"}', value: 1}
          - {labels: '{alertname="HistvaultRunsExhausted"}', value: 1}
          - {labels: '{alertname="HistvaultStoreErrors"}', value: 1}
          - {labels: '{alertname="HistvaultIndexErrors"}', value: 1}
          - {labels: '{alertname="HistvaultDeadLetters"}', value: 1}
          - {labels: '{alertname="HistvaultVerificationFailed"}', value: 1}
          - {labels: '{alertname="HistvaultGap"}', value: 1}
          - {labels: '{alertname="HistvaultNamespaceRefused"}', value: 1}
          - {labels: '{alertname="HistvaultStoreUnreachable"}', value: 1}
          - {labels: '{alertname="HistvaultCopyBehind"}', value: 2}
          - {labels: '{alertname="HistvaultStalled"}', value: 1}
