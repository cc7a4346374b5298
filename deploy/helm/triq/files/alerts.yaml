# Prometheus rules for a scrape job called triq. The chart puts its release's own job in its place.
groups:
  - name: triq
    rules:
      - alert: TriqQueueStalled
        # Dead letters are meant to wait. A queue moves between nodes, so the node is left out.
        expr: max by (namespace, job, vhost, queue) (triq_queue_stalled{job="triq", queue!~".*::mq:dlq"}) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Queue {{ $labels.queue }} in {{ $labels.vhost }} has messages waiting, and makes no progress"
          description: "`triq queue show` and the dashboard give the likely cause. No name stands for the queues past monitoring.max_queues."

      - alert: TriqGroupNearRetention
        expr: max by (namespace, job, vhost, stream, queue) (triq_stream_group_retention_used_ratio{job="triq"}) > 0.8
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Group {{ $labels.queue }} in {{ $labels.vhost }} is about to lose messages to its stream's retention"
          description: "Add consumers, lengthen the retention, or move or delete the group. `triq stream show` gives its lag."

      - alert: TriqGroupOvertaken
        # By the node's counter, which covers the groups past monitoring.max_queues too.
        expr: sum by (namespace, job) (increase(triq_messages_removed_total{job="triq", reason="overtaken"}[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "A stream removed messages that one of its groups had not finished with"
          description: "triq_queue_removed_total names the groups, under the reason overtaken."

      - alert: TriqDeadLettersGrowing
        # The window is a third of the wait, so a burst or two does not fire it. A delay queue's hops are not counted.
        expr: sum by (namespace, job, reason) (increase(triq_dead_letters_total{job="triq"}[5m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Messages keep being dead-lettered as {{ $labels.reason }}"
          description: "triq_queue_removed_total names the queues. Peek at the dead letters, and redrive them once the cause is gone."

      - alert: TriqDeadLettersDropped
        # A dead letter that expires has been kept for as long as someone chose.
        expr: sum by (namespace, job, reason) (increase(triq_dead_letters_dropped_total{job="triq", reason!="expired"}[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "Dead letters were dropped: {{ $labels.reason }}"
          description: "They had nowhere to go, or their queue refused or dropped them. The log and triq_queue_dead_letters_lost_total name the queue that they died in."

      - alert: TriqStoreUnreachable
        expr: triq_store_reachable{job="triq"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot reach its store"
          description: "It confirms nothing until it can. Its /readyz gives the error."

      - alert: TriqCommitStuck
        expr: triq_store_oldest_commit_seconds{job="triq"} > 10
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has commits that do not finish"
          description: "Their publishers are not confirmed. Its disk hangs, or FoundationDB is full or overloaded, though reads may work."

      - alert: TriqPublishersHeldBack
        expr: triq_alarm{job="triq"} == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} holds publishers back for want of {{ $labels.resource }}"
          description: "Consumers are still served. Drain the queues, or give it more."

      - alert: TriqNodeCutOff
        expr: triq_cluster_links{job="triq"} < triq_cluster_nodes{job="triq"} - 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has no link to some other node"
          description: "Its clients cannot use the queues which that node owns. Check the network between them."

      - alert: TriqDown
        expr: up{job="triq"} == 0 or absent(up{job="triq"})
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "triq cannot be scraped"
          description: "A node is down, has not reached its store since it started, or refuses Prometheus's password."
