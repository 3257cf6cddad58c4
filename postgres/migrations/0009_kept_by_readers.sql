-- What the message at that offset has yet to publish, as JSON, after its effects were committed.
ALTER TABLE tower_rabbitmq_checkpoints ADD COLUMN unpublished text, ADD COLUMN unpublished_offset bigint;

-- An earlier release would run that message again. It does not set this, and so cannot take over meanwhile.
ALTER TABLE tower_rabbitmq_checkpoints ADD COLUMN informed_holder text,
    ADD CONSTRAINT only_0_2_or_later_can_send_what_is_unpublished
    CHECK (unpublished IS NULL OR holder = informed_holder);
