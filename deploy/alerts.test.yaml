# promtool test rules alerts.test.yaml
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'tracer_heap_live_bytes{process="leak"}', values: 0+1048576x180}
      - {series: 'tracer_resident_bytes{process="leak"}', values: 0+1048576x180}
      - {series: 'tracer_heap_live_bytes{process="cache"}', values: 0+1048576x180}
      - {series: 'tracer_resident_bytes{process="cache"}', values: 900000000+0x180}
    alert_rule_test:
      - eval_time: 2h
        alertname: HeapKeepsGrowing
        exp_alerts:
          - exp_labels: {process: leak, severity: warning}
            exp_annotations:
              summary: The heap of leak grows by 60MiB an hour
              description: The agent's page names the stack.
