-- False for a message that may go to no queue. The default serves the rows and writers from before.
ALTER TABLE tower_rabbitmq_outbox ADD COLUMN mandatory boolean NOT NULL DEFAULT true;
