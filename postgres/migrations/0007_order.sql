-- When a relay next looks at the row: '-infinity' at first, and 'infinity' while it waits behind another.
-- Earlier releases go by next_attempt_at, and know nothing of order. So that follows due_at, except in
-- a row that has a key, where it is 'infinity'.
ALTER TABLE tower_rabbitmq_outbox ADD COLUMN due_at timestamptz NOT NULL DEFAULT '-infinity';
-- SHA-256 of the key that the row is ordered by.
ALTER TABLE tower_rabbitmq_outbox ADD COLUMN key_hash bytea;
CREATE INDEX tower_rabbitmq_outbox_due ON tower_rabbitmq_outbox (coalesce(virtual_host, ''), due_at, id)
    WHERE published_at IS NULL;
CREATE INDEX tower_rabbitmq_outbox_order ON tower_rabbitmq_outbox (key_hash, id)
    WHERE published_at IS NULL AND key_hash IS NOT NULL;

-- These rows are only there to be locked, and can be deleted at any time.
CREATE TABLE tower_rabbitmq_outbox_keys (key_hash bytea PRIMARY KEY);
