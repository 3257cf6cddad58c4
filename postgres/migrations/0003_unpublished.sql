-- What a handled message's ack has yet to publish, as JSON. NULL once the broker has confirmed it.
-- Not jsonb, which takes no NUL.
ALTER TABLE tower_rabbitmq_dedup ADD COLUMN unpublished text;
