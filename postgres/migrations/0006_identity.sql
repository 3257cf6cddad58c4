-- Every column that is added here is NULL in the rows of earlier releases, which go on working beside this one.

-- SHA-256 of the key with its virtual host and type. A row without it stands for all of those.
-- key_hash stays that of the bare key, which earlier releases look for, unless another identity has that.
ALTER TABLE tower_rabbitmq_dedup ADD COLUMN identity bytea;
CREATE UNIQUE INDEX tower_rabbitmq_dedup_identity ON tower_rabbitmq_dedup (queue, identity) WHERE identity IS NOT NULL;
-- The reply to a request, as JSON.
ALTER TABLE tower_rabbitmq_dedup ADD COLUMN answer text;
-- Where a stream's reader first committed this message.
ALTER TABLE tower_rabbitmq_dedup ADD COLUMN stream_offset bigint;

-- The first virtual host to claim a reader's row keeps it. Any other has a row whose stream is
-- `amq."{virtual host}"/{stream}`, which no real stream can be named.
ALTER TABLE tower_rabbitmq_checkpoints ADD COLUMN virtual_host text;

-- A row without it goes out only while a single virtual host has relays.
ALTER TABLE tower_rabbitmq_outbox ADD COLUMN virtual_host text;
CREATE TABLE tower_rabbitmq_relays (virtual_host text PRIMARY KEY);
