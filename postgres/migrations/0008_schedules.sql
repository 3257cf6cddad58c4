CREATE TABLE tower_rabbitmq_schedules (
    key          text        NOT NULL,
    -- Empty if it was set outside a handler, before any relay had run.
    virtual_host text        NOT NULL,
    due_at       timestamptz NOT NULL,
    -- The rest is as in the outbox.
    exchange     text        NOT NULL,
    routing_key  text        NOT NULL,
    properties   text        NOT NULL,
    body         bytea       NOT NULL,
    mandatory    boolean     NOT NULL,
    key_hash     bytea,
    PRIMARY KEY (key, virtual_host)
);

CREATE INDEX tower_rabbitmq_schedules_due ON tower_rabbitmq_schedules (due_at);

CREATE TABLE tower_rabbitmq_recurring (
    virtual_host  text        NOT NULL,
    name          text        NOT NULL,
    -- The cron expression and the zone. Only a replica that has the same sends ticks.
    rule          text        NOT NULL DEFAULT '',
    next_at       timestamptz NOT NULL DEFAULT now(),
    -- The rules that were replaced.
    earlier_rules text[]      NOT NULL DEFAULT '{}',
    -- A replica with one of those counts this up once a second, and one with the current rule clears it.
    unanswered    integer     NOT NULL DEFAULT 0,
    asked_at      timestamptz NOT NULL DEFAULT '-infinity',
    PRIMARY KEY (virtual_host, name)
);
