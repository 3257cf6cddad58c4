CREATE TABLE tower_rabbitmq_dedup (
    queue      text        NOT NULL,
    -- SHA-256 of the key, which may be longer than an index allows, or hold a NUL.
    key_hash   bytea       NOT NULL,
    -- NULL once the message has been handled.
    claim      uuid,
    -- The end of the lease, or of the retention.
    expires_at timestamptz NOT NULL,
    PRIMARY KEY (queue, key_hash)
);

CREATE INDEX tower_rabbitmq_dedup_expiry ON tower_rabbitmq_dedup (expires_at);
