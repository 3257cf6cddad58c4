CREATE TABLE tower_rabbitmq_sagas (
    -- A hash of the virtual host, the name and the whole key.
    id            bytea       PRIMARY KEY,
    virtual_host  text        NOT NULL,
    name          text        NOT NULL,
    -- For people: at most its first 1,000 characters, and with no NUL. NULL if the body came encoded.
    key           text,
    -- JSON, as text because jsonb takes no NUL. NULL until the instance starts.
    state         text,
    version       integer     NOT NULL DEFAULT 0,
    is_ended      boolean     NOT NULL DEFAULT false,
    -- JSON: by the name of each armed timer, the id of its message and when it is due.
    timers        text        NOT NULL DEFAULT '{}',
    next_timer_at timestamptz,
    -- When it is deleted. NULL while it is running.
    expires_at    timestamptz DEFAULT now()
);

CREATE INDEX tower_rabbitmq_sagas_timers ON tower_rabbitmq_sagas (virtual_host, next_timer_at)
    WHERE next_timer_at IS NOT NULL;
CREATE INDEX tower_rabbitmq_sagas_expiry ON tower_rabbitmq_sagas (expires_at) WHERE expires_at IS NOT NULL;

-- A row for each message that an instance has handled, with the state after it.
CREATE TABLE tower_rabbitmq_saga_journal (
    saga         bytea       NOT NULL REFERENCES tower_rabbitmq_sagas ON DELETE CASCADE,
    -- A hash of the message's whole id and type.
    message      bytea       NOT NULL,
    message_id   text        NOT NULL,
    message_type text        NOT NULL,
    is_late      boolean     NOT NULL,
    state        text,
    version      integer     NOT NULL,
    handled_at   timestamptz NOT NULL DEFAULT clock_timestamp(),
    PRIMARY KEY (saga, message)
);

-- The instance for which a message is held.
ALTER TABLE tower_rabbitmq_schedules ADD COLUMN held_for bytea;
CREATE INDEX tower_rabbitmq_schedules_held ON tower_rabbitmq_schedules (held_for) WHERE held_for IS NOT NULL;
