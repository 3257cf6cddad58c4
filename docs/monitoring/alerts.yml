# Prometheus alert rules for services that use tower-rabbitmq.
groups:
  - name: tower-rabbitmq
    rules:
      - alert: MessagesSetAside
        expr: sum by (queue, outcome) (increase(acemq_messages_dead_lettered_total[10m])) > 0
        annotations:
          summary: 'Messages of {{ $labels.queue }} were {{ $labels.outcome }}.'
      - alert: ForwardsFailing
        expr: sum by (queue, target) (rate(acemq_messages_set_aside_failed[5m])) > 0
        for: 5m
        annotations:
          summary: 'Messages of {{ $labels.queue }} cannot be forwarded to {{ $labels.target }}.'
      - alert: MessagesStuck
        expr: sum by (queue) (acemq_consume_held) > 0
        for: 5m
        annotations:
          summary: 'Messages of {{ $labels.queue }} are held. The health route names them and the cause.'
      # A rung that was not known at the start has no series until it is first missed.
      - alert: RungMissing
        expr: sum by (rung) (increase(acemq_retry_rung_missing[15m]) > 0 or (acemq_retry_rung_missing > 0 unless acemq_retry_rung_missing offset 15m))
        annotations:
          summary: 'The rung {{ $labels.rung }} cannot be used, so retries wait in the consumer.'
      - alert: MessagesGrowingOld
        expr: rate(acemq_consume_message_age_sum[10m]) / rate(acemq_consume_message_age_count[10m]) > 900
        for: 10m
        annotations:
          summary: 'Messages of {{ $labels.queue }} are over 15 minutes old on average when they run.'
      - alert: PublishesFailing
        expr: sum by (exchange) (rate(acemq_publish_total{outcome!="confirmed"}[5m])) > 0
        for: 5m
        annotations:
          summary: 'Publishes to the exchange "{{ $labels.exchange }}" are not being confirmed.'
      - alert: ConnectionDown
        expr: acemq_connection_down > 0
        for: 2m
        annotations:
          summary: 'The {{ $labels.role }} connection of {{ $labels.instance }} is down.'
      - alert: ConnectionFlapping
        expr: increase(acemq_connection_lost_total[15m]) > 3
        annotations:
          summary: 'The {{ $labels.role }} connection of {{ $labels.instance }} keeps being lost.'
      - alert: PublishingBlocked
        expr: acemq_connection_blocked > 0
        for: 2m
        annotations:
          summary: 'The broker has blocked {{ $labels.instance }}. It is short of memory or disk.'
      - alert: ConsumerUnready
        expr: sum by (queue) (acemq_consume_paused{reason="unready"}) > 0
        for: 10m
        annotations:
          summary: 'A consumer of {{ $labels.queue }} is paused because its service is not ready.'
      - alert: BreakerOpen
        expr: sum by (queue) (acemq_breaker_open) > 0
        for: 5m
        annotations:
          summary: 'A circuit breaker of {{ $labels.queue }} is open.'
      - alert: ConsumerDown
        expr: sum by (queue) (acemq_consume_down) > 0
        for: 5m
        annotations:
          summary: 'A consumer of {{ $labels.queue }} cannot subscribe, or has failed.'
      # A Worker's handler may take 15 minutes.
      - alert: QueueNotMoving
        expr: (max by (queue) (acemq_queue_depth{part="ready"}) > 0 or sum by (queue) (acemq_consume_in_flight) > 0 or sum by (queue) (acemq_consume_unsettled) > 0) unless sum by (queue) (increase(acemq_consume_total{outcome!~"in_progress|requeued"}[5m])) > 0 unless sum by (queue) (acemq_consume_paused{reason="user"}) > 0
        for: 16m
        annotations:
          summary: '{{ $labels.queue }} has messages, and none is being finished.'
      - alert: DeadLettersWaiting
        expr: max by (queue, part) (acemq_queue_depth{part!="ready"}) > 0
        for: 15m
        annotations:
          summary: 'Messages of {{ $labels.queue }} wait for a person, among its {{ $labels.part }}.'
      - alert: ReaderStopped
        expr: acemq_stream_stopped > 0
        annotations:
          summary: 'The reader {{ $labels.reader }} of {{ $labels.queue }} has stopped. The health route says where.'
      - alert: ReaderFallingBehind
        expr: acemq_stream_lag > 100 and delta(acemq_stream_lag[5m]) > 0
        for: 15m
        annotations:
          summary: 'The reader {{ $labels.reader }} is slower than the writers of {{ $labels.queue }}.'
      - alert: OffsetsMissed
        expr: increase(acemq_stream_missed_total[15m]) > 0
        annotations:
          summary: 'Retention removed messages of {{ $labels.queue }} before {{ $labels.reader }} had read them.'
      - alert: CheckpointStoreFailing
        expr: rate(acemq_stream_store_failures_total[2m]) > 0
        for: 5m
        annotations:
          summary: 'The reader {{ $labels.reader }} of {{ $labels.queue }} cannot reach its store.'
      - alert: DelaysOverdue
        expr: sum by (exchange, routing_key) (rate(acemq_delay_total{outcome="overdue"}[5m])) > 0
        for: 10m
        annotations:
          summary: 'Delayed messages for "{{ $labels.exchange }}" and {{ $labels.routing_key }} are due, and are not taken.'
      - alert: DelaysNotRelayed
        expr: sum(acemq_publish_total{routing_key="tower-rabbitmq.delay", outcome="confirmed"}) > 0 unless count(acemq_consume_in_flight{queue="tower-rabbitmq.delay"})
        for: 5m
        annotations:
          summary: 'Delayed messages have been sent, and no relay is scraped.'
      - alert: OutboxRowsWaiting
        expr: max by (virtual_host) (acemq_outbox_oldest_age) > 300
        annotations:
          summary: 'A row of the outbox for {{ $labels.virtual_host }} has waited over 5 minutes. The health route has its last error.'
      - alert: SchedulesOverdue
        expr: max by (virtual_host, kind) (acemq_outbox_overdue) > 300
        annotations:
          summary: 'A {{ $labels.kind }} message for {{ $labels.virtual_host }} is over 5 minutes overdue.'
      - alert: OutboxDatabaseFailing
        expr: sum by (virtual_host) (rate(acemq_outbox_database_failures_total[2m])) > 0
        for: 5m
        annotations:
          summary: 'A relay of the outbox for {{ $labels.virtual_host }} cannot reach its database.'
      - alert: RequestsFailing
        expr: sum by (routing_key) (rate(acemq_request_total{outcome=~"timed_out|failed"}[5m])) / sum by (routing_key) (rate(acemq_request_total[5m])) > 0.1
        for: 5m
        annotations:
          summary: 'Over a tenth of the requests to {{ $labels.routing_key }} get no answer.'
