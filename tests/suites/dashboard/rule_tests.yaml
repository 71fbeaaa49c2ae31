# Read by `promtool test rules`.
rule_files: [../../../deploy/monitoring/rules.yaml]
evaluation_interval: 1m

tests:
  - name: allocated, busy and useful time are kept apart
    interval: 1m
    input_series:
      - {series: 'tidelane_gpu_capacity_seconds_total{job="tidelane"}', values: 0+480x10}
      - {series: 'tidelane_gpu_allocated_seconds_total{job="tidelane"}', values: 0+480x10}
      - {series: 'tidelane_gpu_busy_seconds_total{job="tidelane"}', values: 0+360x10}
      - {series: 'tidelane_gpu_useful_seconds_total{job="tidelane",use="serving"}', values: 0+60x10}
      - {series: 'tidelane_gpu_useful_seconds_total{job="tidelane",use="training"}', values: 0+180x10}
    promql_expr_test:
      - expr: '{__name__=~"job:tidelane_gpu_.*"}'
        eval_time: 10m
        exp_samples:
          - {labels: 'job:tidelane_gpu_allocated:ratio_rate5m{job="tidelane"}', value: 1}
          - {labels: 'job:tidelane_gpu_busy:ratio_rate5m{job="tidelane"}', value: 0.75}
          - {labels: 'job:tidelane_gpu_useful:ratio_rate5m{job="tidelane"}', value: 0.5}

  - name: only training on the GPUs of the peak is reclaimed
    interval: 1m
    input_series:
      - {series: 'tidelane_replica_gpus{job="tidelane"}', values: 6 1 1}
      - {series: 'tidelane_gpus{job="tidelane",use="serving"}', values: 6 1 1}
      - {series: 'tidelane_gpus{job="tidelane",use="training"}', values: 2 7 7}
    promql_expr_test:
      - expr: sum(job:tidelane_reclaimed_gpus:sum)
        eval_time: 0m
        exp_samples: [{labels: "{}", value: 0}]
      - expr: sum(job:tidelane_reclaimed_gpus:sum)
        eval_time: 2m
        exp_samples: [{labels: "{}", value: 5}]

  - name: a standby that does not answer is no outage, and a leader that does not is
    interval: 1m
    input_series:
      - {series: 'up{job="tidelane",instance="a"}', values: 1+0x5 0+0x5}
      - {series: 'up{job="tidelane",instance="b"}', values: 0+0x11}
    alert_rule_test:
      - {alertname: TidelaneHasNoLeader, eval_time: 5m, exp_alerts: []}
      - alertname: TidelaneHasNoLeader
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No server answers, so nothing is scheduled. Running work goes on."}

  - name: only the service in trouble is named
    interval: 1m
    input_series:
      - {series: 'tidelane_gateway_requests_total{service="ada/chat"}', values: 0+600x20}
      - {series: 'tidelane_gateway_failures_total{service="ada/chat"}', values: 0+30x20}
      - {series: 'tidelane_gateway_requests_total{service="ada/code"}', values: 0+600x20}
      - {series: 'tidelane_gateway_failures_total{service="ada/code"}', values: 0+1x20}
      - {series: 'tidelane_service_demand_replicas{service="ada/chat"}', values: 5+0x20}
      - {series: 'tidelane_service_ready_replicas{service="ada/chat"}', values: 2+0x20}
      - {series: 'tidelane_service_demand_replicas{service="ada/code"}', values: 5+0x20}
      - {series: 'tidelane_service_ready_replicas{service="ada/code"}', values: 2 2 5+0x18}
    alert_rule_test:
      - alertname: TidelaneRequestsFail
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, service: ada/chat}
            exp_annotations: {summary: 5% of the requests to ada/chat fail.}
      - alertname: TidelaneServiceIsShort
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, service: ada/chat}
            exp_annotations: {summary: 'ada/chat has too few replicas. Ask "tidelane why ada/chat".'}

  - name: slow pauses and lost work are reported, and slow evictions are not
    interval: 1m
    input_series:
      - {series: 'tidelane_handover_seconds_bucket{rung="pause",le="0.5"}', values: 0+90x60}
      - {series: 'tidelane_handover_seconds_bucket{rung="pause",le="1.0"}', values: 0+100x60}
      - {series: 'tidelane_handover_seconds_bucket{rung="pause",le="+Inf"}', values: 0+100x60}
      - {series: 'tidelane_handover_seconds_bucket{rung="evict",le="30.0"}', values: 0+1x60}
      - {series: 'tidelane_handover_seconds_bucket{rung="evict",le="+Inf"}', values: 0+1x60}
      - {series: tidelane_lost_work_gpu_seconds_total, values: 0+48x60}
      - {series: tidelane_gpu_allocated_seconds_total, values: 0+480x60}
    alert_rule_test:
      - alertname: TidelanePausesAreSlow
        eval_time: 1h
        exp_alerts:
          - exp_labels: {severity: warning, rung: pause}
            exp_annotations: {summary: "Jobs take more than half a second to pause, and requests wait for them."}
      - alertname: TidelaneLosesWork
        eval_time: 1h
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "More than 5% of GPU time is thrown away. Let jobs offload, or checkpoint more often."}

  - name: a queue that leaves its guarantee unused by choice is no fault
    interval: 1m
    input_series:
      - {series: 'tidelane_queue_guaranteed_gpus{queue="starved"}', values: 8+0x70}
      - {series: 'tidelane_queue_used_gpus{queue="starved"}', values: 1+0x70}
      - {series: 'tidelane_queue_waiting_jobs{queue="starved"}', values: 3+0x70}
      - {series: 'tidelane_queue_guaranteed_gpus{queue="quiet"}', values: 8+0x70}
      - {series: 'tidelane_queue_used_gpus{queue="quiet"}', values: 1+0x70}
      - {series: 'tidelane_queue_waiting_jobs{queue="quiet"}', values: 0+0x70}
    alert_rule_test:
      - alertname: TidelaneQueueIsBelowItsGuarantee
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning, queue: starved}
            exp_annotations: {summary: "starved has jobs waiting, and less than half of its guarantee."}

  - name: faults of the server, nodes, pools and budgets alert once they last
    interval: 1m
    input_series:
      - {series: tidelane_commit_failing, values: 1+0x20}
      - {series: 'tidelane_nodes{state="silent"}', values: 2+0x20}
      - {series: 'tidelane_nodes{state="ready"}', values: 9+0x20}
      - {series: 'tidelane_pool_troubled{pool="burst"}', values: 1+0x20}
      - {series: 'tidelane_budget_spent_ratio{budget="lab"}', values: 0.5 0.95+0x19}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 0m, exp_samples: []}
      - expr: 'count by (alertname) (ALERTS{alertstate="firing", alertname!="TidelaneHasNoLeader"})'
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="TidelaneCannotCommit"}', value: 1}
          - {labels: '{alertname="TidelaneNodesAreSilent"}', value: 1}
          - {labels: '{alertname="TidelanePoolIsTroubled"}', value: 1}
          - {labels: '{alertname="TidelaneBudgetIsNearlySpent"}', value: 1}
