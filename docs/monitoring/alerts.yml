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
