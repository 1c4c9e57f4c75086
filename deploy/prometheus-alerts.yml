# Alerting rules for Workbridge. Add this file to `rule_files` in prometheus.yml.
# They expect the scrape job `workbridge`, which scrapes every replica with the admin token.
groups:
  - name: workbridge
    rules:
      - alert: WorkbridgeGatewayDown
        expr: up{job="workbridge"} == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "Gateway {{ $labels.instance }} cannot be scraped"
          description: "Check that it runs, and that Prometheus has the current admin token."

      - alert: WorkbridgeStoreDown
        expr: workbridge_store_up == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "Gateway {{ $labels.instance }} cannot reach its database"
          description: "New calls fail with STORE_UNAVAILABLE. Running commands continue."

      - alert: WorkbridgeStoreErrors
        expr: increase(workbridge_store_errors_total[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "Database calls of gateway {{ $labels.instance }} failed"
          description: "Its log has the cause, in store_failed or dispatcher_stopped."

      - alert: WorkbridgeGatewayDiskSpaceLow
        expr: workbridge_store_free_bytes < 2^30
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Gateway {{ $labels.instance }} has {{ $value | humanize1024 }}B of free disk space"
          description: "It rejects new calls when the disk of its SQLite database is full."

      - alert: WorkbridgeWorkerDiskSpaceLow
        expr: max by (worker) (workbridge_worker_low_disk_space) == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Worker {{ $labels.worker }} has less than 1 GiB of free disk space"
          description: "It starts no operation when the disk of its state directory is full."

      - alert: WorkbridgeWorkerOffline
        expr: max by (worker) (workbridge_worker_online) == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Worker {{ $labels.worker }} is offline"
          description: "Its calls fail with WORKER_OFFLINE. `workbridge worker list` shows its last contact."

      - alert: WorkbridgeOperationQueuedTooLong
        expr: max by (worker, workspace) (workbridge_oldest_queued_seconds) > 240
        labels:
          severity: warning
        annotations:
          summary: "An operation has waited {{ $value | humanizeDuration }} for {{ $labels.worker }}/{{ $labels.workspace }}"
          description: "`workbridge worker list` shows who waits behind whom."

      - alert: WorkbridgeOutcomeUnknown
        expr: sum by (worker) (increase(workbridge_errors_total{code="OUTCOME_UNKNOWN"}[10m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "An operation on worker {{ $labels.worker }} has an unknown outcome"
          description: "It may have run, wholly or partly. Check its effects before it is repeated."
