# Input for `promtool test rules`.
rule_files: [../../k8s/chart/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a lasting cause fires, but not a reboot's or an upgrade's
    interval: 1m
    input_series:
      - {series: 'gpuvalidate_findings{node="broken",code="driver.nvml",kind="cause",subject="node"}', values: 1x20}
      - {series: 'gpuvalidate_findings{node="booting",code="driver.nvml",kind="cause",subject="node"}', values: _x7 1x7 stale}
      - {series: 'gpuvalidate_findings{node="upgrading",code="driver.nvml",kind="cause",subject="node"}', values: 1x20}
      - {series: 'gpuvalidate_watch_suspended{node="upgrading"}', values: 1x20}
      - {series: 'gpuvalidate_watch_suspended{node="broken"}', values: 0x20}
    promql_expr_test:
      - expr: count by (alertname, node) (ALERTS{alertstate="firing"})
        eval_time: 14m
        exp_samples:
          - {labels: '{alertname="GpuNodeBroken",node="broken"}', value: 1}
  - name: the slower alerts
    interval: 1m
    input_series:
      - {series: 'gpuvalidate_findings{node="slow",code="health.pcie",kind="warning",subject="node"}', values: 1x130}
      - {series: 'gpuvalidate_findings{node="fine",code="health.pcie",kind="ignored",subject="node"}', values: 1x130}
      - {series: 'gpuvalidate_verdict{node="blind",verdict="undecided"}', values: 1x130}
      - {series: 'gpuvalidate_verdict{node="fine",verdict="undecided"}', values: 0x130}
      - {series: 'gpuvalidate_watch_suspended{node="stuck"}', values: 1x130}
      - {series: 'gpuvalidate_watch_api_failing{node="refused"}', values: 1x130}
      - {series: 'gpuvalidate_watch_api_failing{node="fine"}', values: 0x130}
      - {series: 'gpuvalidate_last_run_timestamp_seconds{node="fine"}', values: 0+60x130}
      - {series: 'gpuvalidate_last_run_timestamp_seconds{node="stuck"}', values: 0x130}
      - {series: 'gpuvalidate_last_run_timestamp_seconds{node="textfile"}', values: 0x130}
      - {series: 'gpuvalidate_last_run_timestamp_seconds{node="hung"}', values: 5400x130}
      - {series: 'gpuvalidate_watch_interval_seconds{node="hung"}', values: 60x130}
      - {series: 'gpuvalidate_last_run_timestamp_seconds{node="daily"}', values: 0x130}
      - {series: 'gpuvalidate_watch_interval_seconds{node="daily"}', values: 86400x130}
    promql_expr_test:
      - expr: count by (alertname, node) (ALERTS{alertstate="firing"})
        eval_time: 125m
        exp_samples:
          - {labels: '{alertname="GpuNodeWarning",node="slow"}', value: 1}
          - {labels: '{alertname="GpuNodeUndecided",node="blind"}', value: 1}
          - {labels: '{alertname="GpuValidationSuspended",node="stuck"}', value: 1}
          - {labels: '{alertname="GpuNodeGatingFails",node="refused"}', value: 1}
          - {labels: '{alertname="GpuValidationStale",node="textfile"}', value: 1}
          - {labels: '{alertname="GpuValidationStale",node="hung"}', value: 1}
  - name: a taint that is withheld, and nodes that stay closed
    interval: 1m
    input_series:
      - {series: 'gpuvalidate_verdict{node="fine",verdict="pass"}', values: 1x70}
      - {series: 'gpuvalidate_gate_withheld{node="fine",taint="failed",reason="cap"}', values: 0x70}
      - {series: 'gpuvalidate_gate_withheld{node="capped",taint="failed",reason="cap"}', values: 1x70}
      - {series: 'gpuvalidate_gate_withheld{node="unheld",taint="pending",reason="toleration"}', values: 1x70}
      - {series: 'gpuvalidate_gate_withheld{node="just-now",taint="failed",reason="cap"}', values: 0x63 1x6}
      - {series: 'gpuvalidate_gate_closed_seconds{node="tainted",taint="failed"}', values: 0+60x70}
      - {series: 'gpuvalidate_gate_closed_seconds{node="tainted",taint="pending"}', values: 0x70}
      - {series: 'gpuvalidate_gate_closed_seconds{node="held",taint="pending"}', values: 0+60x70}
      - {series: 'gpuvalidate_gate_closed_seconds{node="upgrading",taint="pending"}', values: 0x40 0+60x29}
    promql_expr_test:
      - expr: count by (alertname, node) (ALERTS{alertstate="firing"})
        eval_time: 65m
        exp_samples:
          - {labels: '{alertname="GpuTaintWithheld",node="capped"}', value: 1}
          - {labels: '{alertname="GpuTaintWithheld",node="unheld"}', value: 1}
          - {labels: '{alertname="GpuNodeTaintedLong",node="tainted"}', value: 1}
          - {labels: '{alertname="GpuNodeHeldLong",node="held"}', value: 1}
  - name: a watch that matches no node, until one appears
    interval: 1m
    input_series:
      - {series: 'gpuvalidate_watch_suspended{node="new"}', values: _x40 0x10}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 35m
        exp_samples:
          - {labels: '{alertname="GpuValidationAbsent"}', value: 1}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 45m
        exp_samples: []
