# For `promtool test rules`. Each test gives series, one sample a minute, and the alerts that fire at some times.
rule_files: [../../deploy/helm/triq/files/alerts.yaml]
evaluation_interval: 1m

tests:
  - name: a stall fires after five minutes, across a change of owner, and not for dead letters
    interval: 1m
    input_series:
      - { series: 'triq_queue_stalled{job="triq", instance="a", vhost="/", queue="jobs"}', values: 1 1 1 stale }
      - { series: 'triq_queue_stalled{job="triq", instance="b", vhost="/", queue="jobs"}', values: _ _ _ 1 1 1 1 0 }
      - { series: 'triq_queue_stalled{job="triq", instance="a", vhost="/", queue="jobs::mq:dlq"}', values: 1+0x10 }
    promql_expr_test:
      - { expr: &stalled 'ALERTS{alertname="TriqQueueStalled", alertstate="firing"}', eval_time: 4m, exp_samples: [] }
      - { expr: *stalled, eval_time: 7m, exp_samples: [] }
    alert_rule_test:
      - alertname: TriqQueueStalled
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: warning, job: triq, vhost: /, queue: jobs }
            exp_annotations:
              summary: Queue jobs in / has messages waiting, and makes no progress
              description: "`triq queue show` and the dashboard give the likely cause. No name stands for the queues past monitoring.max_queues."

  - name: a group fires when it stays near its stream's retention, and again when it is overtaken
    interval: 1m
    input_series:
      - series: 'triq_stream_group_retention_used_ratio{job="triq", vhost="/", stream="s", queue="s::slow"}'
        values: 0.7 0.9+0x7 1+0x3
      - series: 'triq_stream_group_retention_used_ratio{job="triq", vhost="/", stream="s", queue="s::replaying"}'
        values: 1 0.95 0.9 0.5 0+0x8
      - { series: 'triq_messages_removed_total{job="triq", reason="overtaken"}', values: 0+0x8 5+5x3 }
      - { series: 'triq_messages_removed_total{job="triq", reason="expired"}', values: 0+5x12 }
    promql_expr_test:
      - expr: &groups count by (alertname, queue) (ALERTS{alertname=~"TriqGroup.*", alertstate="firing"})
        eval_time: 5m
        exp_samples: []
      - expr: *groups
        eval_time: 7m
        exp_samples: [{ labels: '{alertname="TriqGroupNearRetention", queue="s::slow"}', value: 1 }]
      - expr: *groups
        eval_time: 10m
        exp_samples:
          - { labels: '{alertname="TriqGroupNearRetention", queue="s::slow"}', value: 1 }
          - { labels: '{alertname="TriqGroupOvertaken"}', value: 1 }

  - name: dead letters fire when they keep coming, or at once when one is dropped
    interval: 1m
    input_series:
      - { series: 'triq_dead_letters_total{job="triq", reason="rejected"}', values: 0+1x30 }
      - { series: 'triq_dead_letters_total{job="triq", reason="expired"}', values: 0 5+0x5 9+0x23 }
      - { series: 'triq_dead_letters_dropped_total{job="triq", reason="cycle"}', values: 0 1+0x29 }
      - { series: 'triq_dead_letters_dropped_total{job="triq", reason="refused"}', values: 0 1+0x29 }
      - { series: 'triq_dead_letters_dropped_total{job="triq", reason="expired"}', values: 0+1x30 }
    promql_expr_test:
      - expr: &dead count by (alertname, reason) (ALERTS{alertname=~"TriqDead.*", alertstate="firing"})
        eval_time: 2m
        exp_samples:
          - { labels: '{alertname="TriqDeadLettersDropped", reason="cycle"}', value: 1 }
          - { labels: '{alertname="TriqDeadLettersDropped", reason="refused"}', value: 1 }
      - expr: *dead
        eval_time: 17m
        exp_samples: [{ labels: '{alertname="TriqDeadLettersGrowing", reason="rejected"}', value: 1 }]

  - name: a node's troubles fire when they last, and not when they pass
    interval: 1m
    input_series:
      - { series: 'up{job="triq", instance="well"}', values: 1 1 1 1 0 }
      - { series: 'triq_store_reachable{job="triq", instance="well"}', values: 1 1 1 1 0 }
      - { series: 'triq_alarm{job="triq", instance="well", resource="disk"}', values: 0 0 0 0 1 }
      - { series: 'triq_cluster_nodes{job="triq", instance="well"}', values: 3+0x4 }
      - { series: 'triq_cluster_links{job="triq", instance="well"}', values: 2 2 2 2 1 }
      - { series: 'triq_store_oldest_commit_seconds{job="triq", instance="well"}', values: 0 2 2 2 30 }
      - { series: 'triq_store_oldest_commit_seconds{job="triq", instance="ill"}', values: 0 30+60x3 }
      - { series: 'up{job="triq", instance="ill"}', values: 1 0+0x3 }
      - { series: 'triq_store_reachable{job="triq", instance="ill"}', values: 1 0+0x3 }
      - { series: 'triq_alarm{job="triq", instance="ill", resource="memory"}', values: 0 1+0x3 }
      - { series: 'triq_cluster_nodes{job="triq", instance="ill"}', values: 3+0x4 }
      - { series: 'triq_cluster_links{job="triq", instance="ill"}', values: 2 1+0x3 }
    promql_expr_test:
      - expr: &firing count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 4m
        exp_samples:
          - { labels: '{alertname="TriqStoreUnreachable", instance="ill"}', value: 1 }
          - { labels: '{alertname="TriqCommitStuck", instance="ill"}', value: 1 }
          - { labels: '{alertname="TriqPublishersHeldBack", instance="ill"}', value: 1 }
          - { labels: '{alertname="TriqNodeCutOff", instance="ill"}', value: 1 }
          - { labels: '{alertname="TriqDown", instance="ill"}', value: 1 }

  - name: no target at all is down too
    interval: 1m
    promql_expr_test:
      - { expr: *firing, eval_time: 3m, exp_samples: [{ labels: '{alertname="TriqDown"}', value: 1 }] }
