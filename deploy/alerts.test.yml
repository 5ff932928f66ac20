# promtool test rules deploy/alerts.test.yml
#
# Samples are 15 s apart. Each test lists all that fires: before the fault, during it, and after the mend.
rule_files: [alerts.yml]
evaluation_interval: 10s
tests:
  - name: a healthy outbox, with a takeover, a short restart and a few failures, never fires
    interval: 15s
    input_series:
      - &up {series: 'outbox_database_up{instance="a"}', values: 1x80}
      - {series: 'outbox_database_up{instance="b"}', values: 1x3 stale _x3 1x70}
      - {series: 'outbox_kafka_up{instance="a"}', values: 1x3 0 1x75}
      - {series: 'outbox_relay_active{instance="a"}', values: 1x3 0 1x75}
      - {series: 'outbox_oldest_unsent_seconds{topic="orders"}', values: 0x3 7 0x75}
      - {series: 'outbox_relay_dead_letters{topic="orders"}', values: 0x80}
      - {series: 'outbox_consumer_processes{consumer="billing"}', values: 1x3 0 1x75}
      - {series: 'outbox_consumer_lag_seconds{consumer="billing"}', values: 1x3 16 1x75}
      - {series: 'outbox_consumer_dead_letters{consumer="billing"}', values: 0x80}
      - {series: 'outbox_consumer_paused{consumer="billing"}', values: 0x80}
      - {series: 'outbox_consumer_events_total{consumer="billing", outcome="processed"}', values: 0+100x40 0+100x39}
      - {series: 'outbox_consumer_events_total{consumer="billing", outcome="failures"}', values: 0+1x40 0+1x39}
      - {series: 'outbox_consumer_events_total{consumer="quiet", outcome="processed"}', values: 0x3 1x76}
      - {series: 'outbox_consumer_events_total{consumer="quiet", outcome="failures"}', values: 0x3 1x76}
      - {series: 'outbox_handler_breaker_open{consumer="billing", handler="charge"}', values: 0x80}
      - {series: 'outbox_handler_slow{consumer="billing", handler="charge"}', values: 0x3 1x3 0x72}
      - {series: 'outbox_schedule_overdue{schedule="nightly"}', values: 0x80}
      - {series: outbox_old_transaction_seconds, values: 15+15x15 0x64}
      - {series: outbox_old_transaction_xids, values: 0+200000x15 0x64}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', eval_time: 19m, exp_samples: []}

  # The worst case: the event is recorded at 0 s, and the scrape at 30 s finds it just too young.
  - name: a stuck topic fires once within a minute, whoever exports it
    interval: 15s
    input_series:
      - *up
      - {series: 'outbox_oldest_unsent_seconds{instance="a", topic="orders"}', values: 0+15x7 0x20}
      - {series: 'outbox_oldest_unsent_seconds{instance="b", topic="orders"}', values: 0+15x7 0x20}
    alert_rule_test:
      - alertname: OutboxUnsentEvents
        eval_time: 55s
        exp_alerts:
          - exp_labels: {severity: critical, topic: orders}
            exp_annotations:
              summary: Topic orders has an event unsent for 45s.
              runbook_url: docs/runbook.md#outboxunsentevents
    promql_expr_test:
      - &quiet_before
        expr: &firing 'count by (alertname) (ALERTS{alertstate="firing"})'
        eval_time: 20s
        exp_samples: []
      - &quiet_after {expr: *firing, eval_time: 6m, exp_samples: []}

  - name: no relay has the lease
    interval: 15s
    input_series:
      - *up
      - {series: 'outbox_relay_active', values: 1 0x7 1x20}
    promql_expr_test:
      - *quiet_before
      - expr: *firing
        eval_time: 55s
        exp_samples:
          - {labels: '{alertname="OutboxRelayAbsent"}', value: 1}
      - *quiet_after

  - name: one consumer has no process
    interval: 15s
    input_series:
      - *up
      - {series: 'outbox_consumer_processes{consumer="billing"}', values: 1 0x7 1x20}
      - {series: 'outbox_consumer_processes{consumer="mail"}', values: 2x30}
    promql_expr_test:
      - *quiet_before
      - expr: *firing
        eval_time: 55s
        exp_samples:
          - {labels: '{alertname="OutboxConsumerAbsent"}', value: 1}
      - *quiet_after

  - name: every exporter has gone
    interval: 15s
    input_series:
      - {series: 'outbox_database_up', values: 1 stale _x7 1x20}
    promql_expr_test:
      - *quiet_before
      - expr: *firing
        eval_time: 55s
        exp_samples:
          - {labels: '{alertname="OutboxExportersAbsent"}', value: 1}
      - *quiet_after

  - name: every exporter of one outbox among two has gone
    interval: 15s
    input_series:
      - *up
      - {series: 'outbox_database_up{outbox="shop"}', values: 1 stale _x7 1x20}
    promql_expr_test:
      - *quiet_before
      - expr: *firing
        eval_time: 55s
        exp_samples:
          - {labels: '{alertname="OutboxExportersAbsent"}', value: 1}
      - *quiet_after

  - name: nothing has ever been scraped
    interval: 15s
    input_series:
      - {series: 'outbox_database_up', values: _x8 1x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 55s
        exp_samples:
          - {labels: '{alertname="OutboxExportersAbsent"}', value: 1}
      - *quiet_after

  - name: one process cannot read the database
    interval: 15s
    input_series:
      - *up
      - {series: 'outbox_database_up{instance="b"}', values: 1 0x7 1x20}
    promql_expr_test:
      - *quiet_before
      - expr: *firing
        eval_time: 55s
        exp_samples:
          - {labels: '{alertname="OutboxDatabaseUnreadable"}', value: 1}
      - *quiet_after

  - name: no broker answers
    interval: 15s
    input_series:
      - *up
      - {series: 'outbox_kafka_up{instance="a"}', values: 1 0x7 1x20}
      - {series: 'outbox_kafka_up{instance="b"}', values: 1 0x7 1x20}
    promql_expr_test:
      - *quiet_before
      - expr: *firing
        eval_time: 55s
        exp_samples:
          - {labels: '{alertname="OutboxBrokerUnreachable"}', value: 1}
      - *quiet_after

  - name: an incident fires once with its range and its fix, whoever exports it, until it is repaired or dismissed
    interval: 15s
    input_series:
      - *up
      - series: outbox_incidents{instance="a",consumer="billing",topic="orders",partition="3",kind="removed",offsets="100-199"}
        values: _ 1x7 stale
      - series: outbox_incidents{instance="b",consumer="billing",topic="orders",partition="3",kind="removed",offsets="100-199"}
        values: _ 1x7 stale
      - series: outbox_incidents{consumer="mail",topic="orders",partition="0",kind="type missed",offsets="5-9"}
        values: _ 1x7 stale
      - series: outbox_incidents{consumer="mail",topic="orders",partition="1",kind="listener failed",offsets="0-0"}
        values: _ 1x7 stale
    promql_expr_test:
      - *quiet_before
      - *quiet_after
    alert_rule_test:
      - alertname: OutboxIncident
        eval_time: 55s
        exp_alerts:
          - exp_labels: {severity: critical, consumer: billing, topic: orders, partition: 3, kind: removed, offsets: 100-199}
            exp_annotations:
              summary: "Consumer billing, partition 3 of orders: removed, at offsets 100-199."
              description: Run `outbox audit --repair` while the consumer runs. `outbox status` prints the commands.
              runbook_url: docs/runbook.md#outboxincident
          - exp_labels: {severity: critical, consumer: mail, topic: orders, partition: 0, kind: type missed, offsets: 5-9}
            exp_annotations:
              summary: "Consumer mail, partition 0 of orders: type missed, at offsets 5-9."
              description: >-
                Stop the consumer, and move its group's offset back to the first of these.
                `outbox status` prints the commands.
              runbook_url: docs/runbook.md#outboxincident
          - exp_labels: {severity: critical, consumer: mail, topic: orders, partition: 1, kind: listener failed, offsets: 0-0}
            exp_annotations:
              summary: "Consumer mail, partition 1 of orders: listener failed."
              description: Check the effects, and dismiss it. `outbox status` prints the commands.
              runbook_url: docs/runbook.md#outboxincident

  - name: the relay and a consumer have dead letters that are not growing
    interval: 15s
    input_series:
      - *up
      - {series: 'outbox_consumer_dead_letters{consumer="billing"}', values: 0x1 9x7 0x20}
      - {series: 'outbox_relay_dead_letters{topic="orders"}', values: 0x1 1x7 0x20}
    promql_expr_test:
      - *quiet_before
      - expr: *firing
        eval_time: 55s
        exp_samples:
          - {labels: '{alertname="OutboxDeadLetters"}', value: 2}
      - *quiet_after
    alert_rule_test:
      - alertname: OutboxDeadLetters
        eval_time: 55s
        exp_alerts:
          - exp_labels: {severity: warning, consumer: billing}
            exp_annotations: {summary: "Dead letters of billing: 9.", runbook_url: docs/runbook.md#outboxdeadletters}
          - exp_labels: {severity: warning, topic: orders}
            exp_annotations:
              summary: "Dead letters of the relay, for orders: 1."
              runbook_url: docs/runbook.md#outboxdeadletters

  - name: dead letters grow, across an exporter's restart, and then only stay
    interval: 15s
    input_series:
      - *up
      - {series: 'outbox_consumer_dead_letters{instance="a", consumer="billing"}', values: 0 0 stale}
      - {series: 'outbox_consumer_dead_letters{instance="b", consumer="billing"}', values: _ _ 12x78}
      - {series: 'outbox_relay_dead_letters{topic="orders"}', values: 0 0 10x78}
    promql_expr_test:
      - *quiet_before
      - expr: *firing
        eval_time: 55s
        exp_samples:
          - {labels: '{alertname="OutboxDeadLetters"}', value: 2}
          - {labels: '{alertname="OutboxDeadLettersGrowing"}', value: 2}
      - {expr: *firing, eval_time: 17m, exp_samples: [{labels: '{alertname="OutboxDeadLetters"}', value: 2}]}

  - name: a tenth of the attempts of two processes fail
    interval: 15s
    input_series:
      - *up
      - {series: 'outbox_consumer_events_total{instance="a", consumer="billing", outcome="processed"}', values: 0+50x60}
      - {series: 'outbox_consumer_events_total{instance="b", consumer="billing", outcome="processed"}', values: 0+40x60}
      - {series: 'outbox_consumer_events_total{instance="b", consumer="billing", outcome="failures"}', values: 0+10x12 120x47}
    promql_expr_test:
      - *quiet_before
      - expr: *firing
        eval_time: 2m
        exp_samples:
          - {labels: '{alertname="OutboxFailureRate"}', value: 1}
      - {expr: *firing, eval_time: 8m, exp_samples: []}

  - name: a breaker is open
    interval: 15s
    input_series:
      - *up
      - {series: 'outbox_handler_breaker_open{consumer="billing", handler="charge"}', values: 0 1x7 0x20}
    promql_expr_test:
      - *quiet_before
      - expr: *firing
        eval_time: 55s
        exp_samples:
          - {labels: '{alertname="OutboxBreakerOpen"}', value: 1}
      - *quiet_after

  - name: a quiet handler fails every call
    interval: 15s
    input_series:
      - *up
      - {series: 'outbox_handler_failing{consumer="billing", handler="charge"}', values: 0 1x7 0x20}
    promql_expr_test:
      - *quiet_before
      - expr: *firing
        eval_time: 55s
        exp_samples:
          - {labels: '{alertname="OutboxHandlerFailing"}', value: 1}
      - *quiet_after

  - name: a consumer falls behind
    interval: 15s
    input_series:
      - *up
      - {series: 'outbox_consumer_lag_seconds{consumer="billing"}', values: 0+15x7 0x20}
    promql_expr_test:
      - *quiet_before
      - expr: *firing
        eval_time: 55s
        exp_samples:
          - {labels: '{alertname="OutboxConsumerLag"}', value: 1}
      - *quiet_after

  - name: a consumer's lag cannot be read
    interval: 15s
    input_series:
      - *up
      - {series: 'outbox_consumer_lag_known{consumer="billing"}', values: 1 0x7 1x20}
    promql_expr_test:
      - *quiet_before
      - expr: *firing
        eval_time: 55s
        exp_samples:
          - {labels: '{alertname="OutboxConsumerLagUnknown"}', value: 1}
      - *quiet_after

  - name: a consumer is at its cap
    interval: 15s
    input_series:
      - *up
      - {series: 'outbox_consumer_paused{consumer="billing"}', values: 0 1x7 0x20}
    promql_expr_test:
      - *quiet_before
      - expr: *firing
        eval_time: 55s
        exp_samples:
          - {labels: '{alertname="OutboxConsumerPaused"}', value: 1}
      - *quiet_after

  - name: a handler stays slow
    interval: 15s
    input_series:
      - *up
      - {series: 'outbox_handler_slow{consumer="billing", handler="charge"}', values: 0 1x7 0x20}
    promql_expr_test:
      - *quiet_before
      - expr: *firing
        eval_time: 90s
        exp_samples:
          - {labels: '{alertname="OutboxSlowHandler"}', value: 1}
      - *quiet_after

  - name: a schedule is overdue
    interval: 15s
    input_series:
      - *up
      - {series: 'outbox_schedule_overdue{schedule="nightly"}', values: 0 0 1x7 0x20}
    promql_expr_test:
      - *quiet_before
      - expr: *firing
        eval_time: 55s
        exp_samples:
          - {labels: '{alertname="OutboxScheduleOverdue"}', value: 1}
      - *quiet_after

  - name: moved keys wait for their old partition
    interval: 15s
    input_series:
      - *up
      - series: 'outbox_partition_wait_seconds{consumer="billing", topic="orders", partition="3"}'
        values: 30+15x7 stale
    alert_rule_test:
      - alertname: OutboxPartitionAwaited
        eval_time: 55s
        exp_alerts:
          - exp_labels: {severity: warning, consumer: billing, topic: orders, partition: "3"}
            exp_annotations:
              summary: Consumer billing has waited 1m 15s for partition 3 of orders, from which keys have moved.
              runbook_url: docs/runbook.md#outboxpartitionawaited
    promql_expr_test:
      - *quiet_before
      - *quiet_after

  - name: a relay cannot fence some topics
    interval: 15s
    input_series:
      - *up
      - {series: outbox_relay_unfenced_topics, values: 0 2x7 0x20}
    promql_expr_test:
      - *quiet_before
      - expr: *firing
        eval_time: 90s
        exp_samples:
          - {labels: '{alertname="OutboxUnfencedTopics"}', value: 1}
      - *quiet_after

  - name: a transaction is old by its age, or by its distance where its age is hidden
    interval: 15s
    input_series:
      - *up
      - {series: 'outbox_old_transaction_seconds{outbox="shop"}', values: 290+15x8 0x20}
      - {series: 'outbox_old_transaction_seconds{outbox="bank"}', values: 0x30}
      - {series: 'outbox_old_transaction_xids{outbox="bank"}', values: 900000+200000x8 0x20}
    promql_expr_test:
      - *quiet_before
      - expr: *firing
        eval_time: 90s
        exp_samples:
          - {labels: '{alertname="OutboxOldTransaction"}', value: 2}
      - *quiet_after
