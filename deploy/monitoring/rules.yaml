groups:
  - name: tidelane-recording
    rules:
      - record: job:tidelane_gpu_allocated:ratio_rate5m
        expr: >-
          sum by (job) (rate(tidelane_gpu_allocated_seconds_total[5m]))
          / sum by (job) (rate(tidelane_gpu_capacity_seconds_total[5m]))
      - record: job:tidelane_gpu_busy:ratio_rate5m
        expr: >-
          sum by (job) (rate(tidelane_gpu_busy_seconds_total[5m]))
          / sum by (job) (rate(tidelane_gpu_capacity_seconds_total[5m]))
      - record: job:tidelane_gpu_useful:ratio_rate5m
        expr: >-
          sum by (job) (rate(tidelane_gpu_useful_seconds_total[5m]))
          / sum by (job) (rate(tidelane_gpu_capacity_seconds_total[5m]))
      # Training on GPUs that a fleet without lending would keep for the week's peak of replicas.
      - record: job:tidelane_reclaimed_gpus:sum
        expr: >-
          clamp_min(
            sum by (job) (tidelane_gpus{use="training"})
            - clamp_min(
                sum by (job) (tidelane_gpus{use!="down"})
                - max by (job) (max_over_time(tidelane_replica_gpus[7d])),
              0),
          0)
      - record: job_rung:tidelane_handover_seconds:p99_rate5m
        expr: >-
          histogram_quantile(0.99, sum by (job, rung, le) (rate(tidelane_handover_seconds_bucket[5m])))
      - record: job_service:tidelane_gateway_latency_seconds:p99_rate5m
        expr: >-
          histogram_quantile(0.99,
            sum by (job, service, le) (rate(tidelane_gateway_latency_seconds_bucket[5m])))
      - record: job_service:tidelane_gateway_failures:ratio_rate5m
        expr: >-
          sum by (job, service) (rate(tidelane_gateway_failures_total[5m]))
          / sum by (job, service) (rate(tidelane_gateway_requests_total[5m]))

  - name: tidelane-alerts
    rules:
      - alert: TidelaneHasNoLeader
        expr: absent(up{job="tidelane"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No server answers, so nothing is scheduled. Running work goes on.
      - alert: TidelaneCannotCommit
        expr: tidelane_commit_failing == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The server cannot commit its decisions. Check its database and its log.
      - alert: TidelaneRequestsFail
        expr: job_service:tidelane_gateway_failures:ratio_rate5m > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.service }} fail."
      - alert: TidelaneServiceIsShort
        expr: tidelane_service_demand_replicas > tidelane_service_ready_replicas
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.service }} has too few replicas. Ask "tidelane why {{ $labels.service }}".'
      - alert: TidelaneNodesAreSilent
        expr: sum by (job) (tidelane_nodes{state="silent"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'Nodes not responding: {{ $value }}. Their jobs wait until they return, or "tidelane drain --force".'
      - alert: TidelanePausesAreSlow
        expr: job_rung:tidelane_handover_seconds:p99_rate5m{rung="pause"} > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Jobs take more than half a second to pause, and requests wait for them.
      - alert: TidelaneLosesWork
        expr: >-
          sum by (job) (increase(tidelane_lost_work_gpu_seconds_total[6h]))
          / sum by (job) (increase(tidelane_gpu_allocated_seconds_total[6h])) > 0.05
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: More than 5% of GPU time is thrown away. Let jobs offload, or checkpoint more often.
      - alert: TidelaneQueueIsBelowItsGuarantee
        expr: >-
          tidelane_queue_used_gpus < 0.5 * tidelane_queue_guaranteed_gpus
          and tidelane_queue_waiting_jobs > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.queue }} has jobs waiting, and less than half of its guarantee."
      - alert: TidelanePoolIsTroubled
        expr: tidelane_pool_troubled == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: 'The pool {{ $labels.pool }} cannot get nodes. "tidelane pools" says why.'
      - alert: TidelaneBudgetIsNearlySpent
        expr: tidelane_budget_spent_ratio > 0.9
        labels: {severity: info}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the budget {{ $labels.budget }} is spent."
