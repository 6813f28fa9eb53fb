groups:
  - name: gpuvalidate
    rules:
      - alert: GpuNodeBroken
        expr: >-
          max by (node, code, subject) (gpuvalidate_findings{kind="cause"})
          unless on (node) gpuvalidate_watch_suspended == 1
        # A driver container needs some minutes after a reboot.
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.node }} cannot run GPU work: {{ $labels.code }} ({{ $labels.subject }})"
          description: The log of gpuvalidate on that node has the evidence and the fix.
      - alert: GpuNodeWarning
        expr: >-
          max by (node, code, subject) (gpuvalidate_findings{kind="warning"})
          unless on (node) gpuvalidate_watch_suspended == 1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.node }} is slowed, or will break at its next reboot: {{ $labels.code }}"
          description: The log of gpuvalidate on that node has the evidence and the fix.
      - alert: GpuNodeUndecided
        expr: >-
          max by (node) (gpuvalidate_verdict{verdict="undecided"}) == 1
          unless on (node) gpuvalidate_watch_suspended == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "gpuvalidate cannot tell whether {{ $labels.node }} works"
          description: A required check could not look, or the config is wrong. The log on that node says which.
      - alert: GpuValidationStale
        expr: >-
          time() - max by (node) (gpuvalidate_last_run_timestamp_seconds)
          > on (node) (3 * max by (node) (gpuvalidate_watch_interval_seconds) + 900
          or max by (node) (gpuvalidate_last_run_timestamp_seconds) * 0 + 3600)
          unless on (node) gpuvalidate_watch_suspended == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} is no longer being validated"
          description: The watcher has missed three runs, or the textfile is more than an hour old.
      - alert: GpuValidationSuspended
        expr: max by (node) (gpuvalidate_watch_suspended) == 1
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: "A driver upgrade or MIG change on {{ $labels.node }} has not finished"
          description: gpuvalidate does not probe or gate the node until the operator's labels say that it is done.
      - alert: GpuNodeGatingFails
        expr: max by (node) (gpuvalidate_watch_api_failing) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "gpuvalidate cannot read or mark the Node {{ $labels.node }}"
          description: Its condition and taint may be out of date. The log on that node names the refusal.
      - alert: GpuTaintWithheld
        expr: max by (node, taint, reason) (gpuvalidate_gate_withheld) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.node }} takes pods, though it should have the taint gpuvalidate.io/{{ $labels.taint }}"
          description: >-
            Reason: {{ $labels.reason }}. Either too many nodes are tainted already (cap), or a DaemonSet that
            the node needs does not tolerate the taint (toleration). The node's events say more.
      - alert: GpuNodeTaintedLong
        expr: max by (node) (gpuvalidate_gate_closed_seconds{taint="failed"}) > 3600
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} has had the taint gpuvalidate.io/failed for more than an hour"
          description: It is still broken, or no run has proven it healed. Its events name the check that must pass.
      - alert: GpuNodeHeldLong
        expr: max by (node) (gpuvalidate_gate_closed_seconds{taint="pending"}) > 3600
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} has waited for its first full pass for more than an hour"
          description: It takes no new pods meanwhile. The log of gpuvalidate on that node says what it waits for.
      - alert: GpuValidationAbsent
        expr: absent(gpuvalidate_verdict or gpuvalidate_watch_suspended)
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: No node reports gpuvalidate's metrics
          description: >-
            The watch DaemonSet matches no node (see the chart's gpuNodeLabels and watch.nodeSelector),
            its pods do not start, or Prometheus does not scrape them.
