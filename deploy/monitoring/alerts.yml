groups:
  - name: senic
    rules:
      - alert: SenicRailDown
        expr: senic_rail_up == 0 unless senic_rail_enabled == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Rail {{ $labels.rail }} of {{ $labels.instance }} has no link, or is absent"
      - alert: SenicPeerDown
        expr: senic_peer_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot reach {{ $labels.peer }}; senicctl status says why"
      - alert: SenicPathDown
        expr: senic_path_up == 0 and on (instance, peer) senic_peer_up == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach {{ $labels.peer }} by rail {{ $labels.rail }}"
      - alert: SenicRailSlow
        expr: avg by (instance, rail) (avg_over_time(senic_path_slow[5m])) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Most paths of rail {{ $labels.rail }} of {{ $labels.instance }} are slow"
      - alert: SenicRailLossy
        expr: avg by (instance, rail) (avg_over_time(senic_path_lossy[5m])) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Most paths of rail {{ $labels.rail }} of {{ $labels.instance }} lose packets"
      - alert: SenicPathSlowOrLossy
        expr: senic_path_slow + senic_path_lossy > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "Rail {{ $labels.rail }} of {{ $labels.instance }} is slow or lossy towards {{ $labels.peer }}; run senicctl cluster status"
      - alert: SenicRailLosesPackets
        expr: >-
          rate(senic_rail_lost_bytes_total[5m]) > 0.01 * rate(senic_rail_sent_bytes_total[5m])
          and rate(senic_rail_sent_bytes_total[5m]) > 1e5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Rail {{ $labels.rail }} of {{ $labels.instance }} loses over 1% of its bytes"
      - alert: SenicNicErrors
        expr: rate(senic_rail_nic_errors_total[5m]) > 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The NIC of rail {{ $labels.rail }} of {{ $labels.instance }} counts errors; check its cable"
      - alert: SenicRingOverflows
        expr: rate(senic_rail_ring_drops_total[5m]) > 100
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The workers of rail {{ $labels.rail }} of {{ $labels.instance }} do not keep up"
      - alert: SenicSmallPackets
        expr: senic_path_packet_size_bytes < senic_path_max_packet_size_bytes and senic_path_up == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "An MTU between rail {{ $labels.rail }} of {{ $labels.instance }} and {{ $labels.peer }} is too small"
      - alert: SenicForgedPackets
        expr: rate(senic_dropped_packets_total{reason=~"bad_tag|wrong_.*"}[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} drops packets as {{ $labels.reason }}"
      - alert: SenicPeerListsDiffer
        expr: senic_peer_list_differs == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} and {{ $labels.peer }} have different lists of peers"
      - alert: SenicMistake
        expr: senic_mistakes > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has a mistake in its configuration or list; senicctl status names it"
