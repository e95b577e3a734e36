# Prometheus alert rules, for a scrape job named p2pd.
groups:
  - name: p2pd
    rules:
      - alert: P2pdDown
        expr: up{job="p2pd"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The daemon on {{ $labels.instance }} does not answer. See `journalctl -u p2pd`.
      - alert: P2pdDiverged
        expr: p2pd_state{state="diverged"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Most peers build on a head that {{ $labels.instance }} refused. Run `p2pd verify` there.
      - alert: P2pdStalled
        expr: >-
          p2pd_tip_age_seconds > 5 * p2pd_window_seconds + 300
          unless ignoring(state) p2pd_state{state="finished"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No new head on {{ $labels.instance }} for several windows. `p2pd status` says why.
      - alert: P2pdAlone
        expr: p2pd_peers == 0 unless ignoring(state) p2pd_state{state="finished"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: No peer is connected to {{ $labels.instance }}. Run `p2pd doctor` there.
      - alert: P2pdLearnerFailing
        expr: increase(p2pd_learner_restarts_total[30m]) > 2
        labels: {severity: warning}
        annotations:
          summary: The learner on {{ $labels.instance }} keeps failing. `p2pd status` shows its last error.
      - alert: P2pdRefusals
        expr: increase(p2pd_refusals_total[1h]) > 2
        labels: {severity: warning}
        annotations:
          summary: Records are refused as {{ $labels.reason }} on {{ $labels.instance }}. See `p2pd peers`.
      - alert: P2pdWorkLost
        expr: delta(p2pd_work_lost[1h]) > 0.01 * increase(p2pd_work_cut_total[1h])
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Training on {{ $labels.instance }} does not reach the head. `p2pd status` says why.
      - alert: P2pdWorkCapped
        expr: increase(p2pd_work_capped_total[1h]) > 0.1 * increase(p2pd_work_cut_total[1h])
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The work of {{ $labels.instance }} is capped, and counts for less. `p2pd status` says why.
      - alert: P2pdWorkLate
        expr: increase(p2pd_work_late_total[1h]) > 0.33 * increase(p2pd_work_cut_total[1h])
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The work of {{ $labels.instance }} comes late, and counts for less. `p2pd status` says why.
      - alert: P2pdAuthorsAbsent
        expr: p2pd_absent_authors > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The run has finished without some trainers. `p2pd status` on {{ $labels.instance }} names them.
      - alert: P2pdDiskLow
        expr: p2pd_disk_free_bytes < 1e9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Under 1 GB is free on {{ $labels.instance }}. The node pauses when its disk is full.
