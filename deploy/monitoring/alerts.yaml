groups:
  - name: hostler
    rules:
      - alert: HostlerGatewayDown
        expr: up{job="hostler"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The gateway does not answer, or refuses the token. Running jobs go on."
      - alert: HostlerBusDown
        expr: hostler_bus_connected == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The gateway cannot reach NATS, so nothing can be submitted or started."
      - alert: HostlerServiceDown
        expr: hostler_processes == 0 and on (instance) hostler_bus_connected == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No {{ $labels.part }} answers."
      - alert: HostlerPartRestarting
        expr: count by (part) (count_over_time(hostler_process_start_time_seconds{part!="agent"}[15m])) > 5 or max by (part) (changes(hostler_process_start_time_seconds[15m])) > 4
        for: 0m
        labels: {severity: warning}
        annotations:
          summary: "A process of {{ $labels.part }} keeps starting again; see its log."
      - alert: HostlerLedgerDiskLow
        expr: hostler_ledger_disk_free_bytes < 2^30
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The ledger's disk has {{ $value | humanize1024 }}B free. Submissions stop at 64MiB."
      - alert: HostlerNodeSilent
        expr: hostler_node_silent == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} is silent, and its GPUs stay booked until it is back or declared dead."
      - alert: HostlerGpuFenced
        expr: hostler_gpu_fenced == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.node }} is faulty or drained."
      - alert: HostlerGpuHeldButIdle
        expr: min_over_time(hostler_gpu_memory_booked_bytes[2h]) > 0 and max_over_time(hostler_gpu_utilisation_ratio[2h]) == 0
        for: 2h
        labels: {severity: info}
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.node }} has been booked for hours, and has computed nothing."
      - alert: HostlerServiceShortOfReplicas
        expr: hostler_service_replicas_healthy < hostler_service_replicas
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Service {{ $labels.service }} has only {{ $value }} healthy replicas."
      - alert: HostlerSlowPasses
        expr: rate(hostler_pass_seconds_total[10m]) / rate(hostler_passes_total[10m]) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A scheduling pass takes {{ $value | humanizeDuration }} on average."
      - alert: HostlerRequestsFailing
        expr: rate(hostler_request_failures_total[10m]) / rate(hostler_requests_total[10m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the gateway's answers are errors."
      - alert: HostlerWebhooksFailing
        expr: hostler_webhooks_waiting > 0 and on (instance) sum by (instance) (increase(hostler_webhook_failures_total[15m])) > 3
        for: 10m
        labels: {severity: info}
        annotations:
          summary: "{{ $value }} webhooks have not been told of their jobs' ends."
