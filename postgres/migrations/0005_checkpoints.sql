CREATE TABLE tower_rabbitmq_checkpoints (
    stream      text   NOT NULL,
    reader      text   NOT NULL,
    -- The only one who may write here. Clearing it makes a running reader start over from this row.
    holder      text,
    -- Where reading goes on. NULL until the reader has a place.
    next_offset bigint CHECK (next_offset >= 0),
    -- A hash of the message before that. Clear it when you set next_offset yourself.
    fingerprint bigint,
    PRIMARY KEY (stream, reader)
);

-- Apart from the checkpoints, so that a renewal does not conflict with a handler's transaction.
CREATE TABLE tower_rabbitmq_leases (
    stream     text        NOT NULL,
    reader     text        NOT NULL,
    holder     text        NOT NULL,
    expires_at timestamptz NOT NULL,
    PRIMARY KEY (stream, reader)
);
