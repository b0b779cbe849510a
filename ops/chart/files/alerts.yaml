# Prometheus rules. docs/runbook.md has a section for each alert.
groups:
  - name: histvault
    rules:
      # These two fall back on their own last value, so they outlive histvault's metrics.
      - record: namespace:archival_oldest_unarchived:timestamp_seconds
        expr: |
          time() - max by (namespace) (archival_oldest_unarchived_age_seconds)
          or max by (namespace) (last_over_time(namespace:archival_oldest_unarchived:timestamp_seconds[1d]))
      - record: namespace:archival_retention:seconds
        expr: |
          max by (namespace) (archival_retention_seconds)
          or max by (namespace) (last_over_time(namespace:archival_retention:seconds[1d]))

      - alert: HistvaultRetentionAtRisk
        expr: |
          time() - namespace:archival_oldest_unarchived:timestamp_seconds
          > 2 / 3 * namespace:archival_retention:seconds
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The oldest unarchived run of {{ $labels.namespace }} has used two thirds of its retention.
      - alert: HistvaultDown
        expr: absent(archival_retention_seconds)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: No histvault producer reports.
      - alert: HistvaultStalled
        expr: max by (namespace) (changes(archival_scanned_until_timestamp_seconds[10m])) == 0
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: Archiving of {{ $labels.namespace }} has not moved on for ten minutes.
      - alert: HistvaultRunsLost
        expr: max by (namespace) (archival_lost_runs) > 0
        labels: {severity: critical}
        annotations:
          summary: Temporal deleted runs of {{ $labels.namespace }} before they were archived.
      - alert: HistvaultGap
        expr: max by (namespace) (archival_open_gaps) > 0
        labels: {severity: critical}
        annotations:
          summary: Runs of {{ $labels.namespace }} may be missing, and nobody has acknowledged that.
      - alert: HistvaultNamespaceRefused
        expr: max by (namespace) (archival_namespace_refused) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: The namespace {{ $labels.namespace }} is not being scanned.
      - alert: HistvaultStoreUnreachable
        expr: max(archival_unreachable_stores) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: A store of the archive cannot be read.
      - alert: HistvaultCopyBehind
        # The second line keeps it firing for a week after the copier has gone.
        expr: |
          max by (copy) (archival_copy_lag_seconds) > 3600
          or max by (copy) (last_over_time(archival_copy_lag_seconds[7d])) unless max by (copy) (archival_copy_lag_seconds)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The copy {{ $labels.copy }} is not keeping up.
      - alert: HistvaultRunsExhausted
        expr: |
          max by (namespace) (archival_runs{state="RETRY_EXHAUSTED"})
          - max by (namespace) (archival_lost_runs) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Runs of {{ $labels.namespace }} have run out of attempts.
      - alert: HistvaultStoreErrors
        expr: sum(increase(archival_storage_write_errors_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Writes to the store keep failing.
      - alert: HistvaultIndexErrors
        expr: sum(increase(archival_search_index_write_errors_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Writes to the catalog keep failing.
      - alert: HistvaultDeadLetters
        expr: sum(increase(archival_dead_letters_total[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: Messages in the topic were not close events.
      - alert: HistvaultVerificationFailed
        expr: max(archival_verify_problems) > 0
        labels: {severity: critical}
        annotations:
          summary: The archive has damage that has not been mended.
