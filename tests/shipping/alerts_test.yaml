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
  - name: an upgrade does not silence the cause of a node that is tainted
    interval: 1m
    input_series:
      - {series: 'gpuvalidate_findings{node="tainted",code="cuda.wrong-result",kind="cause",subject="node"}', values: 1x20}
      - {series: 'gpuvalidate_watch_suspended{node="tainted"}', values: 1x20}
      - {series: 'gpuvalidate_gate_closed{node="tainted",taint="failed"}', values: 1x20}
      - {series: 'gpuvalidate_findings{node="held",code="driver.nvml",kind="cause",subject="node"}', values: 1x20}
      - {series: 'gpuvalidate_watch_suspended{node="held"}', values: 1x20}
      - {series: 'gpuvalidate_gate_closed{node="held",taint="failed"}', values: 0x20}
      - {series: 'gpuvalidate_gate_closed{node="held",taint="pending"}', values: 1x20}
    promql_expr_test:
      - expr: count by (alertname, node) (ALERTS{alertstate="firing"})
        eval_time: 14m
        exp_samples:
          - {labels: '{alertname="GpuNodeBroken",node="tainted"}', value: 1}
  - name: an alert names the faulty board, and its time runs on when the serial or the action changes
    interval: 1m
    input_series:
      # The slot had another board before this one, which falls off the bus. A textfile repeats the finding.
      - {series: 'gpuvalidate_gpu_seen_timestamp_seconds{node="a",subject="gpu 1",serial="earlier"}', values: 0+60x3 stale}
      - {series: 'gpuvalidate_gpu_seen_timestamp_seconds{node="a",subject="gpu 1",serial="fallen"}', values: _x4 240+60x8 stale}
      - {series: 'gpuvalidate_gpu_seen_timestamp_seconds{node="a",subject="gpu 1"}', values: _x13 780+60x10}
      - {series: 'gpuvalidate_findings{node="a",code="x",kind="cause",subject="gpu 1"}', values: _x10 1x15}
      - {series: 'gpuvalidate_findings{node="a",code="x",kind="cause",subject="gpu 1",job="textfile"}', values: _x10 1x15}
      - {series: 'gpuvalidate_actions{node="a",code="x",kind="cause",subject="gpu 1",action="reset-gpu"}', values: _x10 1x3 stale}
      - {series: 'gpuvalidate_actions{node="a",code="x",kind="cause",subject="gpu 1",action="reboot"}', values: _x14 1x11}
      # Here the board was replaced, and its cause still waits for proof.
      - {series: 'gpuvalidate_findings{node="a",code="y",kind="cause",subject="gpu 2"}', values: 1x25}
      - {series: 'gpuvalidate_gate_cause_timestamp_seconds{node="a",code="y",subject="gpu 2",serial="removed"}', values: 0x25}
      - {series: 'gpuvalidate_gpu_seen_timestamp_seconds{node="a",subject="gpu 2",serial="spare"}', values: 0+60x25}
      - {series: 'gpuvalidate_gpu_seen_timestamp_seconds{node="a",subject="gpu 3",serial="sound"}', values: 0+60x25}
      - {series: 'gpuvalidate_gate_repair{node="a",repair="service"}', values: 1x25}
      # This subject must not break the query that it is put in.
      - {series: 'gpuvalidate_findings{node="b",code="x",kind="cause",subject="root /\"}\\"}', values: 1x25}
      - {series: 'gpuvalidate_actions{node="b",code="x",kind="cause",subject="root /\"}\\",action="wait"}', values: 1x25}
      - {series: 'gpuvalidate_gate_repair{node="b",repair="service"}', values: 0x25}
      - {series: 'gpuvalidate_gate_repair{node="b",repair="reboot"}', values: 1x25}
    alert_rule_test:
      - alertname: GpuNodeBroken
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, node: a, code: x, subject: gpu 1}
            exp_annotations:
              summary: "a cannot run GPU work: x (gpu 1)"
              description: &broken The Node's condition GPUValidated, or the log of gpuvalidate on that node, has the fix.
              runbook_url: docs/how-to/runbook.md#gpunodebroken
              cause: x (gpu 1)
              action: reboot
              serial: fallen
          - exp_labels: {severity: critical, node: a, code: "y", subject: gpu 2}
            exp_annotations:
              summary: "a cannot run GPU work: y (gpu 2)"
              description: *broken
              runbook_url: docs/how-to/runbook.md#gpunodebroken
              cause: y (gpu 2)
              action: ""
              serial: removed
          - exp_labels: {severity: critical, node: b, code: x, subject: 'root /"}\'}
            exp_annotations:
              summary: 'b cannot run GPU work: x (root /"}\)'
              description: *broken
              runbook_url: docs/how-to/runbook.md#gpunodebroken
              cause: 'x (root /"}\)'
              action: wait
              serial: ""
      - alertname: GpuNodeNeedsService
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, node: a}
            exp_annotations:
              summary: a needs hardware service
              description: A reboot cannot fix its cause, or did not. The node stays closed until it is proven fit.
              runbook_url: docs/how-to/runbook.md#gpunodeneedsservice
              cause: x (gpu 1), y (gpu 2)
              action: reboot
              serial: fallen, removed
  - name: one dead watcher among many, without kube-state-metrics
    interval: 1m
    input_series:
      - {series: 'gpuvalidate_watch_runs_total{node="fine",job="j",instance="1"}', values: 1+1x130}
      - {series: 'up{job="j",instance="1"}', values: 1x130}
      # A plain target, which has no label for its node.
      - {series: 'gpuvalidate_watch_runs_total{node="died",job="j",instance="2"}', values: 1+1x9 stale}
      - {series: 'up{job="j",instance="2"}', values: 1x9 0x120}
      - {series: 'up{node="never-started",job="ns/gpuvalidate-watch",instance="3",pod="a"}', values: 0x130}
      - {series: 'up{node="crashing",job="ns/gpuvalidate-watch",instance="4",pod="b"}', values: 0x19 1 0x110}
      - {series: 'gpuvalidate_watch_runs_total{node="crashing",job="ns/gpuvalidate-watch",instance="4",pod="b"}', values: _x20 0 stale}
      # An autoscaler removes this node, and its address goes to the pod of the next.
      - {series: 'gpuvalidate_watch_runs_total{node="removed",job="ns/gpuvalidate-watch",instance="3",pod="c"}', values: 1+1x5 stale}
      - {series: 'up{node="removed",job="ns/gpuvalidate-watch",instance="3",pod="c"}', values: 1x5 0x3 stale}
      - {series: 'up{node="fine",job="kubelet",instance="6"}', values: 0x130}
      - {series: 'up{node="cpu",job="kubelet",instance="7"}', values: 0x130}
    promql_expr_test:
      - expr: count by (node) (ALERTS{alertname="GpuWatcherDown", alertstate="firing"})
        eval_time: 26m
        exp_samples: &dead
          - {labels: '{node="died"}', value: 1}
          - {labels: '{node="never-started"}', value: 1}
          - {labels: '{node="crashing"}', value: 1}
      - expr: count by (node) (last_over_time(ALERTS{alertname="GpuWatcherDown", alertstate="firing"}[3h]))
        eval_time: 125m
        exp_samples: *dead
      - expr: count by (node) (ALERTS{alertname="GpuWatcherDown", alertstate="firing"})
        eval_time: 125m
        exp_samples: *dead
  - name: one dead watcher among many, with kube-state-metrics
    interval: 1m
    input_series:
      - {series: 'kube_node_created{node="pod-gone"}', values: 0x40}
      - {series: 'gpuvalidate_watch_runs_total{node="pod-gone",pod="a"}', values: 1+1x5 stale}
      - {series: 'kube_node_status_condition{node="pod-gone",condition="Ready",status="true"}', values: 1x40}
      - {series: 'kube_node_status_condition{node="pod-gone",condition="Ready",status="false"}', values: 0x40}
      - {series: 'kube_pod_info{node="never-scraped",created_by_kind="DaemonSet",created_by_name="gpuvalidate-watch"}', values: 1x40}
      - {series: 'kube_pod_info{node="first-run-dies",created_by_kind="DaemonSet",created_by_name="gpuvalidate-watch"}', values: 1x40}
      - {series: 'gpuvalidate_watch_runs_total{node="first-run-dies",pod="b"}', values: 0x40}
      - {series: 'kube_pod_info{node="suspended",created_by_kind="DaemonSet",created_by_name="gpuvalidate-watch"}', values: 1x40}
      - {series: 'gpuvalidate_watch_runs_total{node="suspended",pod="c"}', values: 0x40}
      - {series: 'gpuvalidate_watch_suspended{node="suspended",pod="c"}', values: 1x40}
      - {series: 'kube_node_created{node="rolling"}', values: 0x40}
      - {series: 'kube_pod_info{node="rolling",created_by_kind="DaemonSet",created_by_name="gpuvalidate-watch"}', values: 1x40}
      - {series: 'gpuvalidate_watch_runs_total{node="rolling",pod="old"}', values: 1+1x5 stale}
      - {series: 'gpuvalidate_watch_runs_total{node="rolling",pod="new"}', values: _x12 0+1x28}
      - {series: 'kube_node_created{node="removed"}', values: 0x8 stale}
      - {series: 'gpuvalidate_watch_runs_total{node="removed",pod="d"}', values: 1+1x5 stale}
      - {series: 'kube_node_created{node="name-reused"}', values: 0x8 540x31}
      - {series: 'gpuvalidate_watch_runs_total{node="name-reused",pod="e"}', values: 1+1x5 stale}
      - {series: 'kube_node_created{node="switched-off"}', values: 0x40}
      - {series: 'kube_node_status_condition{node="switched-off",condition="Ready",status="true"}', values: 1x6 0x33}
      - {series: 'gpuvalidate_watch_runs_total{node="switched-off",pod="f"}', values: 1+1x5 stale}
      - {series: 'kube_node_created{node="cpu"}', values: 0x40}
      - {series: 'kube_pod_info{node="cpu",created_by_kind="DaemonSet",created_by_name="kube-proxy"}', values: 1x40}
      - {series: 'kube_pod_info{created_by_kind="DaemonSet",created_by_name="gpuvalidate-watch"}', values: 1x40}
    promql_expr_test:
      - expr: count by (node) (last_over_time(ALERTS{alertname="GpuWatcherDown", alertstate="firing"}[1h]))
        eval_time: 38m
        exp_samples:
          - {labels: '{node="pod-gone"}', value: 1}
          - {labels: '{node="never-scraped"}', value: 1}
          - {labels: '{node="first-run-dies"}', value: 1}
  - name: a watcher that was taken off its node is forgotten after a week
    interval: 1m
    input_series:
      - {series: 'kube_node_created{node="a"}', values: -700000x10}
      - {series: 'gpuvalidate:watcher_seen:timestamp_seconds{node="a"}', values: -604500}
    promql_expr_test:
      - expr: count by (node) (ALERTS{alertname="GpuWatcherDown"})
        eval_time: 4m
        exp_samples:
          - {labels: '{node="a"}', value: 1}
      - expr: count by (node) (ALERTS{alertname="GpuWatcherDown"})
        eval_time: 6m
        exp_samples: []
