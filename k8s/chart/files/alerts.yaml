# The action and the serial are annotations, which look them up. As labels they would make a new alert, and start its
# `for` again, whenever one of them changes: a GPU that falls off the bus stops telling its serial.
groups:
  - name: gpuvalidate
    rules:
      - alert: GpuNodeBroken
        # An upgrade explains a cause, but not one that has closed the node.
        expr: >-
          max by (node, code, subject) (gpuvalidate_findings{kind="cause"})
          unless on (node)
          (gpuvalidate_watch_suspended == 1 unless on (node) gpuvalidate_gate_closed{taint="failed"} == 1)
        # A driver container needs some minutes after a reboot.
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.node }} cannot run GPU work: {{ $labels.code }} ({{ $labels.subject }})"
          description: The Node's condition GPUValidated, or the log of gpuvalidate on that node, has the fix.
          runbook_url: docs/how-to/runbook.md#gpunodebroken
          cause: &finding "{{ $labels.code }} ({{ $labels.subject }})"
          action: &action_of_finding >-
            {{ $finding := printf "node=%q, code=%q, subject=%q" $labels.node $labels.code $labels.subject -}}
            {{ $actions := printf "group by (action) (gpuvalidate_actions{%s})" $finding | query -}}
            {{ range $i, $each := sortByLabel "action" $actions }}{{ if $i }}, {{ end }}{{ .Labels.action }}{{ end }}
          # The board on which the cause was recorded; or the one in that slot; or the last one that was there.
          serial: &serial_of_finding >-
            {{ $gpu := printf "node=%q, subject=%q, serial!=''" $labels.node $labels.subject -}}
            {{ $recorded := printf "gpuvalidate_gate_cause_timestamp_seconds{%s, code=%q}" $gpu $labels.code -}}
            {{ $seen := printf "gpuvalidate_gpu_seen_timestamp_seconds{%s}" $gpu -}}
            {{ $found := printf "topk(1, %s or on () %s)" $recorded $seen | query -}}
            {{ if not $found }}{{ $found = printf "topk(1, max_over_time(%s[7d]))" $seen | query }}{{ end -}}
            {{ range $found }}{{ .Labels.serial }}{{ end }}
      - alert: GpuNodeNeedsService
        expr: max by (node) (gpuvalidate_gate_repair{repair="service"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} needs hardware service"
          description: A reboot cannot fix its cause, or did not. The node stays closed until it is proven fit.
          runbook_url: docs/how-to/runbook.md#gpunodeneedsservice
          cause: &causes_of_node >-
            {{ $causes := printf "gpuvalidate_findings{node=%q, kind='cause'}" $labels.node -}}
            {{ $found := printf "group by (code, subject) (%s)" $causes | query -}}
            {{ range $i, $each := sortByLabel "subject" $found | sortByLabel "code" -}}
            {{ if $i }}, {{ end }}{{ .Labels.code }} ({{ .Labels.subject }}){{ end }}
          action: &actions_of_node >-
            {{ $actions := printf "group by (action) (gpuvalidate_actions{node=%q, kind='cause'})" $labels.node | query -}}
            {{ range $i, $each := sortByLabel "action" $actions }}{{ if $i }}, {{ end }}{{ .Labels.action }}{{ end }}
          # As for one finding, for each GPU that has a cause.
          serial: &serials_of_node >-
            {{ $causes := printf "gpuvalidate_findings{node=%q, kind='cause', subject=~'gpu .*'}" $labels.node -}}
            {{ $comma := "" -}}
            {{ range printf "group by (subject) (%s)" $causes | query | sortByLabel "subject" -}}
            {{ $gpu := printf "node=%q, subject=%q, serial!=''" $labels.node .Labels.subject -}}
            {{ $recorded := printf "gpuvalidate_gate_cause_timestamp_seconds{%s}" $gpu -}}
            {{ $seen := printf "gpuvalidate_gpu_seen_timestamp_seconds{%s}" $gpu -}}
            {{ $found := printf "topk(1, %s or on () %s)" $recorded $seen | query -}}
            {{ if not $found }}{{ $found = printf "topk(1, max_over_time(%s[7d]))" $seen | query }}{{ end -}}
            {{ range $found }}{{ $comma }}{{ .Labels.serial }}{{ $comma = ", " }}{{ end -}}
            {{ end }}
      - alert: GpuTaintWithheld
        expr: max by (node, taint, reason) (gpuvalidate_gate_withheld) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.node }} takes pods, though it should have the taint gpuvalidate.io/{{ $labels.taint }}"
          description: >-
            Reason: {{ $labels.reason }}. Either too many nodes are tainted already (cap), or a DaemonSet that
            the node needs does not tolerate the taint (toleration). The node's events say more.
          runbook_url: docs/how-to/runbook.md#gputaintwithheld
          cause: *causes_of_node
          action: *actions_of_node
          serial: *serials_of_node
      - alert: GpuNodeTaintedLong
        expr: max by (node) (gpuvalidate_gate_closed_seconds{taint="failed"}) > 3600
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} has had the taint gpuvalidate.io/failed for more than an hour"
          description: It is still broken, or no run has proven it healed. Its events name the check that must pass.
          runbook_url: docs/how-to/runbook.md#gpunodetaintedlong
          cause: *causes_of_node
          action: *actions_of_node
          serial: *serials_of_node
      - alert: GpuNodeHeldLong
        expr: max by (node) (gpuvalidate_gate_closed_seconds{taint="pending"}) > 3600
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} has waited for its first full pass for more than an hour"
          description: It takes no new pods meanwhile. The log of gpuvalidate on that node says what it waits for.
          runbook_url: docs/how-to/runbook.md#gpunodeheldlong
          cause: *causes_of_node
          action: *actions_of_node
          serial: *serials_of_node
      - alert: GpuNodeUndecided
        expr: >-
          max by (node) (gpuvalidate_verdict{verdict="undecided"}) == 1
          unless on (node) gpuvalidate_watch_suspended == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "gpuvalidate cannot tell whether {{ $labels.node }} works"
          description: A required check could not look, or the config is wrong. The log on that node says which.
          runbook_url: docs/how-to/runbook.md#gpunodeundecided
      - alert: GpuNodeGatingFails
        expr: max by (node) (gpuvalidate_watch_api_failing) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "gpuvalidate cannot read or mark the Node {{ $labels.node }}"
          description: Its condition and taint may be out of date. The log on that node names the refusal.
          runbook_url: docs/how-to/runbook.md#gpunodegatingfails
          cause: *causes_of_node
          action: *actions_of_node
          serial: *serials_of_node
      - alert: GpuValidationSuspended
        expr: max by (node) (gpuvalidate_watch_suspended) == 1
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: "A driver upgrade or MIG change on {{ $labels.node }} has not finished"
          description: gpuvalidate does not probe or gate the node until the operator's labels say that it is done.
          runbook_url: docs/how-to/runbook.md#gpuvalidationsuspended
          cause: *causes_of_node
          action: *actions_of_node
          serial: *serials_of_node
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
          runbook_url: docs/how-to/runbook.md#gpuvalidationstale
          cause: *causes_of_node
          action: *actions_of_node
          serial: *serials_of_node
      # When each node's watcher last answered, and as which target. It is remembered for a week.
      - record: gpuvalidate:watcher_seen:timestamp_seconds
        expr: >-
          max by (node, job, instance, pod) (timestamp(gpuvalidate_watch_runs_total{node!=""}))
          or on (node) last_over_time(gpuvalidate:watcher_seen:timestamp_seconds[1h]) > time() - 7 * 86400
      - alert: GpuWatcherDown
        expr: |-
          group by (node) (
            # A node should have a working watcher if one answers for it,
            gpuvalidate_watch_runs_total{node!=""}
            # or a target for it does not answer,
            or up{job=~".*gpuvalidate.*", node!=""} == 0
            or gpuvalidate:watcher_seen:timestamp_seconds and on (job, instance, pod) up == 0
            # or the DaemonSet has a pod there,
            or kube_pod_info{created_by_kind="DaemonSet", created_by_name=~".*gpuvalidate.*-watch", node!=""}
            # or it had a watcher, and is not a new node of the same name.
            or gpuvalidate:watcher_seen:timestamp_seconds > on (node) group_left max by (node) (kube_node_created)
          )
          # One that never gets through its first run does not work.
          unless on (node) (gpuvalidate_watch_runs_total > 0 or gpuvalidate_watch_suspended == 1)
          unless on (node) kube_node_status_condition{condition="Ready", status="true"} == 0
        # A rolling update or a reboot takes less.
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} has no working watcher"
          description: >-
            It crashes, it is gone, or Prometheus cannot scrape it. No other alert of gpuvalidate can be relied on for
            that node.
          runbook_url: docs/how-to/runbook.md#gpuwatcherdown
      - alert: GpuValidationAbsent
        expr: absent(gpuvalidate_verdict or gpuvalidate_watch_suspended)
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: No node reports gpuvalidate's metrics
          description: >-
            The watch DaemonSet matches no node (see the chart's gpuNodeLabels and watch.nodeSelector),
            its pods do not start, or Prometheus does not scrape them.
          runbook_url: docs/how-to/runbook.md#gpuvalidationabsent
  # Every GPU of a fleet can have a warning. In a group of their own, their look-ups delay no other alert.
  - name: gpuvalidate-warnings
    rules:
      - alert: GpuNodeWarning
        expr: >-
          max by (node, code, subject) (gpuvalidate_findings{kind="warning"})
          unless on (node) gpuvalidate_watch_suspended == 1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.node }} is slowed, or will break at its next reboot: {{ $labels.code }}"
          description: The log of gpuvalidate on that node has the evidence and the fix.
          runbook_url: docs/how-to/runbook.md#gpunodewarning
          cause: *finding
          action: *action_of_finding
          serial: *serial_of_finding
