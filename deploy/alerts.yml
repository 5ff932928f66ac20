# Prometheus alert rules for the relays' and consumers' /metrics, scraped every 15 s.
#
# Several processes export the same database-wide gauges, so the rules take the max. If one Prometheus watches several
# databases, give each one's targets a label named `outbox`. Put your copy's address in front of each runbook_url.
#
# A stuck outbox fires within 55 s: 30 s of age, one scrape and one evaluation.
groups:
  - name: outbox
    interval: 10s
    rules:
      - alert: OutboxUnsentEvents
        expr: max by (outbox, topic) (outbox_oldest_unsent_seconds) > 30
        labels: {severity: critical}
        annotations:
          summary: Topic {{ $labels.topic }} has an event unsent for {{ $value | humanizeDuration }}.
          runbook_url: docs/runbook.md#outboxunsentevents

      - alert: OutboxRelayAbsent
        expr: max by (outbox) (outbox_relay_active) == 0
        for: 20s
        labels: {severity: critical}
        annotations:
          summary: No relay is active.
          runbook_url: docs/runbook.md#outboxrelayabsent

      - alert: OutboxConsumerAbsent
        expr: max by (outbox, consumer) (outbox_consumer_processes) == 0
        for: 20s
        labels: {severity: critical}
        annotations:
          summary: Consumer {{ $labels.consumer }} has no live process.
          runbook_url: docs/runbook.md#outboxconsumerabsent

      # Every other rule is blind while this one holds. Its first half names the outbox that has gone, for a day.
      - alert: OutboxExportersAbsent
        expr: |
          (group by (outbox) (last_over_time(outbox_database_up[1d])) unless group by (outbox) (outbox_database_up))
          or absent_over_time(outbox_database_up[1d])
        for: 20s
        labels: {severity: critical}
        annotations:
          summary: No relay or consumer answers Prometheus.
          runbook_url: docs/runbook.md#outboxexportersabsent

      - alert: OutboxDatabaseUnreadable
        expr: count by (outbox) (outbox_database_up == 0)
        for: 20s
        labels: {severity: critical}
        annotations:
          summary: PostgreSQL cannot be read by {{ $value }} of the processes.
          runbook_url: docs/runbook.md#outboxdatabaseunreadable

      - alert: OutboxBrokerUnreachable
        expr: count by (outbox) (outbox_kafka_up == 0)
        for: 20s
        labels: {severity: critical}
        annotations:
          summary: No Kafka broker answers {{ $value }} of the processes.
          runbook_url: docs/runbook.md#outboxbrokerunreachable

      # It lasts until the incident is repaired or dismissed. A gap that grows has new offsets, and so fires anew.
      - alert: OutboxIncident
        expr: max by (outbox, consumer, topic, partition, kind, offsets) (outbox_incidents) > 0
        for: 20s
        labels: {severity: critical}
        annotations:
          summary: >-
            Consumer {{ $labels.consumer }}, partition {{ $labels.partition }} of {{ $labels.topic }}:
            {{ $labels.kind }}{{ if ne $labels.kind "listener failed" }}, at offsets {{ $labels.offsets }}{{ end }}.
          description: >-
            {{ if match "removed|log truncated|topic recreated" $labels.kind }}Run `outbox audit --repair`
            while the consumer runs.{{ else if match "type missed|not reread" $labels.kind }}Stop the consumer,
            and move its group's offset back to the first of these.{{ else }}Check the effects, and dismiss
            it.{{ end }} `outbox status` prints the commands.
          runbook_url: docs/runbook.md#outboxincident

      - alert: OutboxDeadLetters
        expr: |
          max by (outbox, consumer) (outbox_consumer_dead_letters) > 0
          or max by (outbox, topic) (outbox_relay_dead_letters) > 0
        labels: {severity: warning}
        annotations:
          summary: 'Dead letters of {{ or $labels.consumer (print "the relay, for " $labels.topic) }}: {{ $value }}.'
          runbook_url: docs/runbook.md#outboxdeadletters

      # From the lowest point, so that a replay that fails again counts, and a restarted exporter does not.
      - alert: OutboxDeadLettersGrowing
        expr: |
          max by (outbox, consumer) (outbox_consumer_dead_letters)
            - min by (outbox, consumer) (min_over_time(outbox_consumer_dead_letters[15m])) >= 10
          or max by (outbox, topic) (outbox_relay_dead_letters)
            - min by (outbox, topic) (min_over_time(outbox_relay_dead_letters[15m])) >= 10
        labels: {severity: critical}
        annotations:
          summary: >-
            Dead letters of {{ or $labels.consumer (print "the relay, for " $labels.topic) }}:
            {{ $value }} more in 15 minutes.
          runbook_url: docs/runbook.md#outboxdeadlettersgrowing

      # Each process counts its own events, so these are summed. One failure on a quiet day is not a rate.
      - alert: OutboxFailureRate
        expr: |
          sum by (outbox, consumer) (rate(outbox_consumer_events_total{outcome="failures"}[5m]))
            / sum by (outbox, consumer) (rate(outbox_consumer_events_total{outcome=~"failures|processed"}[5m])) > 0.05
          and sum by (outbox, consumer) (increase(outbox_consumer_events_total{outcome="failures"}[5m])) >= 5
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: Consumer {{ $labels.consumer }} fails {{ $value | humanizePercentage }} of its attempts.
          runbook_url: docs/runbook.md#outboxfailurerate

      - alert: OutboxBreakerOpen
        expr: max by (outbox, consumer, handler) (outbox_handler_breaker_open) == 1
        for: 20s
        labels: {severity: critical}
        annotations:
          summary: Handler {{ $labels.handler }} of {{ $labels.consumer }} keeps failing, and has paused.
          runbook_url: docs/runbook.md#outboxbreakeropen

      # A handler with little traffic has too few failures for a rate, or for its breaker.
      - alert: OutboxHandlerFailing
        expr: |
          max by (outbox, consumer, handler) (outbox_handler_failing) == 1
          unless max by (outbox, consumer, handler) (outbox_handler_breaker_open) == 1
        for: 20s
        labels: {severity: warning}
        annotations:
          summary: The latest calls of handler {{ $labels.handler }} of {{ $labels.consumer }} have all failed.
          runbook_url: docs/runbook.md#outboxhandlerfailing

      - alert: OutboxConsumerLag
        expr: max by (outbox, consumer) (outbox_consumer_lag_seconds) > 30
        labels: {severity: warning}
        annotations:
          summary: Consumer {{ $labels.consumer }} is {{ $value | humanizeDuration }} behind.
          runbook_url: docs/runbook.md#outboxconsumerlag

      - alert: OutboxPartitionAwaited
        expr: max by (outbox, consumer, topic, partition) (outbox_partition_wait_seconds) > 60
        labels: {severity: warning}
        annotations:
          summary: >-
            Consumer {{ $labels.consumer }} has waited {{ $value | humanizeDuration }} for partition
            {{ $labels.partition }} of {{ $labels.topic }}, from which keys have moved.
          runbook_url: docs/runbook.md#outboxpartitionawaited

      - alert: OutboxConsumerLagUnknown
        expr: |
          max by (outbox, consumer) (outbox_consumer_lag_known) == 0
          unless on (outbox) outbox_kafka_up == 0
        for: 20s
        labels: {severity: warning}
        annotations:
          summary: No process can read all of the lag of consumer {{ $labels.consumer }}.
          runbook_url: docs/runbook.md#outboxconsumerlagunknown

      - alert: OutboxConsumerPaused
        expr: max by (outbox, consumer) (outbox_consumer_paused) == 1
        for: 20s
        labels: {severity: critical}
        annotations:
          summary: Consumer {{ $labels.consumer }} is at max_parked_bytes, and has paused some of its partitions.
          runbook_url: docs/runbook.md#outboxconsumerpaused

      - alert: OutboxSlowHandler
        expr: max by (outbox, consumer, handler) (outbox_handler_slow) == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: Handler {{ $labels.handler }} of {{ $labels.consumer }} takes over half of its timeout.
          runbook_url: docs/runbook.md#outboxslowhandler

      - alert: OutboxUnfencedTopics
        expr: max by (outbox) (outbox_relay_unfenced_topics) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The relay cannot fence {{ $value }} of its topics.
          runbook_url: docs/runbook.md#outboxunfencedtopics

      - alert: OutboxScheduleOverdue
        expr: max by (outbox, schedule) (outbox_schedule_overdue) == 1
        labels: {severity: warning}
        annotations:
          summary: Schedule {{ $labels.schedule }} is overdue.
          runbook_url: docs/runbook.md#outboxscheduleoverdue

      # The age is 0 for a replication slot, and for a session that the exporter's role may not look into.
      - alert: OutboxOldTransaction
        expr: |
          max by (outbox) (outbox_old_transaction_seconds) > 300
          or (max by (outbox) (outbox_old_transaction_xids) > 1e6
            and max by (outbox) (outbox_old_transaction_seconds) == 0)
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: An old transaction is holding back vacuum.
          runbook_url: docs/runbook.md#outboxoldtransaction
