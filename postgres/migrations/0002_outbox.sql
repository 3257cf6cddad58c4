CREATE TABLE tower_rabbitmq_outbox (
    id              bigint      GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    exchange        text        NOT NULL,
    routing_key     text        NOT NULL,
    -- JSON, as in an export file. Not jsonb, which takes no NUL.
    properties      text        NOT NULL,
    body            bytea       NOT NULL,
    created_at      timestamptz NOT NULL DEFAULT clock_timestamp(),
    attempts        integer     NOT NULL DEFAULT 0,
    last_error      text,
    next_attempt_at timestamptz NOT NULL DEFAULT '-infinity',
    published_at    timestamptz
);

CREATE INDEX tower_rabbitmq_outbox_waiting ON tower_rabbitmq_outbox (id) WHERE published_at IS NULL;
CREATE INDEX tower_rabbitmq_outbox_published ON tower_rabbitmq_outbox (published_at) WHERE published_at IS NOT NULL;
