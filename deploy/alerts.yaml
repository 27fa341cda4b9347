# Prometheus rules for the agent's metrics. alerts.test.yaml tests them.
groups:
  - name: tracer
    rules:
      - alert: HeapKeepsGrowing
        # Both metrics must rise: if tracing starts late, a cache that replaces its entries looks
        # like heap growth.
        expr: >
          deriv(tracer_heap_live_bytes[1h]) * 3600 > 50 * 1024 * 1024
          and deriv(tracer_resident_bytes[1h]) * 3600 > 25 * 1024 * 1024
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The heap of {{ $labels.process }} grows by {{ $value | humanize1024 }}B an hour"
          description: "The agent's page names the stack."

      - alert: UnseenHeapKeepsGrowing
        expr: deriv(tracer_resident_bytes[1h]) * 3600 > 50 * 1024 * 1024 and tracer_processes_without_heap > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.process }} grows, and its heap is not traced"
          description: "The agent's page says why."

      - alert: NothingIsTraced
        expr: tracer_traced_processes == 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "The agent is waiting for its target"
          description: "The target has ended, or never matched."

      - alert: TargetKilledForMemory
        expr: increase(tracer_process_ends_total{cause="oom"}[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "The OOM killer ended a traced process"
          description: "Its last state is the newest recording with the cause oom in /recordings."

      - alert: HeapNoLongerTraced
        expr: tracer_processes_relieved > 0
        for: 10m
        labels: {severity: info}
        annotations:
          summary: "The heap of {{ $labels.process }} is no longer traced"
          description: "Its probes cost more than --max-overhead, or its gate turned off. Its memory is still watched."

      - alert: TracerLosesData
        expr: >
          increase(tracer_lost_total{kind!~"stacks|samples|late_frees"}[15m]) > 0
          or increase(tracer_push_dropped_total[15m]) > 0
          or increase(tracer_recording_errors_total[15m]) > 0
        labels: {severity: info}
        annotations:
          summary: "The agent is losing events, profiles or recordings"
          description: "Its log and the trust line of its page say which, and what helps."
