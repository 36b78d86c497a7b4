groups:
  - name: memplane
    rules:
      - alert: MemplaneDown
        expr: up{job="memplane"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "/metrics does not answer. Look at the head's pod."
      - alert: MemplaneNoReplica
        expr: memplane_replicas == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} has no replica. Look at the workers' pods, and at Serve's logs."
      - alert: MemplaneDatabaseDown
        expr: memplane_database_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The database does not answer. Workflows wait, and memory cannot be used."
      - alert: MemplaneRequestsFail
        expr: sum by (model) (rate(memplane_requests_total{status=~"5..|429"}[5m])) / sum by (model) (rate(memplane_requests_total[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 2% of the requests for {{ $labels.model }} fail or are turned away. Add replicas, or read the ingress's log."
      - alert: MemplaneSlowFirstToken
        expr: histogram_quantile(0.95, sum by (model, le) (rate(memplane_time_to_first_token_seconds_bucket[10m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} is slow to begin. memplane_request_seconds_total says in which phase."
      - alert: MemplanePoolTooSmall
        expr: sum by (model) (rate(memplane_reused_tokens_total[30m])) / sum by (model) (rate(memplane_attainable_tokens_total[30m])) < 0.7
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} reuses under 70% of what it could. See memplane_misses_total; for `evicted`, add DRAM or disk."
      - alert: MemplanePoolFaults
        expr: sum by (model) (rate(memplane_misses_total{cause=~"load_failed|pool_unavailable"}[10m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Loads from the pool fail. Run `memplane status` and `memplane cache verify`."
      - alert: MemplanePoolOff
        expr: memplane_pool_enabled == 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The pool is out of the path. `memplane cache on` puts it back."
      - alert: MemplaneDiskFaults
        expr: sum by (node, tier) (increase(memplane_disk_faults_total[15m])) > 3
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.tier }} of {{ $labels.node }} fails, stalls or is full. Run `memplane doctor` there."
      - alert: MemplaneTransfersFail
        expr: sum by (node) (increase(memplane_transfer_failures_total[15m])) > 10
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} cannot read from other nodes. Run `memplane doctor` there."
      - alert: MemplaneFragmented
        expr: memplane_tier_fragmented_bytes / memplane_tier_capacity_bytes > 0.2
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "A fifth of {{ $labels.tier }} on {{ $labels.node }} lies in gaps. Give models with unlike chunks their own nodes."
      - alert: MemplaneManyDenials
        expr: sum(increase(memplane_denials_total{by=~"oracle|token"}[15m])) > 20
        for: 0m
        labels: {severity: warning}
        annotations:
          summary: "The gate denies many calls. Read the audit log: agents may be under attack, or a template too narrow."
      - alert: MemplaneApprovalsWait
        expr: memplane_approvals_waiting > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Actions have awaited approval for half an hour. Open /console."
