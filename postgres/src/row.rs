//! A message as the outbox and the schedules store it.

use sqlx::{Connection, PgConnection};
use tower_rabbitmq::{Bytes, Message, Outgoing};

use crate::sql::Statement;

const NO_TRANSACTION: &str = "this connection is in no transaction, so the message would be sent even if the work \
    failed; pass the connection of the handler's `Transaction`, or of one from `begin`";

const FOR_WHOM: &str = "several virtual hosts have relays on these tables; name one with `outbox::record_for`, \
    `schedule::set_for` or `schedule::cancel_for`, or delete those that are gone from tower_rabbitmq_relays";

pub(crate) struct Row {
    exchange: String,
    routing_key: String,
    properties: String,
    body: Bytes,
    is_mandatory: bool,
    order_key: Option<Vec<u8>>,
}

impl Row {
    pub(crate) fn of(message: Outgoing) -> Result<Self, sqlx::Error> {
        let (is_mandatory, order_key) =
            (message.is_mandatory(), message.order_key().map(Vec::from));
        let (exchange, routing_key, properties, body) =
            message.into_parts().map_err(|error| sqlx::Error::Encode(error.into()))?;
        let limit = Message::current().map_or(usize::MAX, |it| it.source().max_message_size());
        if body.len() > limit {
            let why = format!("its body has {} bytes, and the limit is {limit}", body.len());
            return Err(sqlx::Error::Encode(why.into()));
        }
        let properties = serde_json::to_string(&properties)
            .map_err(|error| sqlx::Error::Encode(error.into()))?;
        Ok(Self { exchange, routing_key, properties, body, is_mandatory, order_key })
    }

    pub(crate) fn order_key(&self) -> Option<&[u8]> {
        self.order_key.as_deref()
    }

    /// Gives `statement` its next six values, in the order of this type's fields.
    pub(crate) fn bind<'a>(&self, statement: Statement<'a>) -> Statement<'a> {
        let addressed = statement.bind(&self.exchange).bind(&self.routing_key);
        let whole = addressed.bind(&self.properties).bind(&self.body[..]).bind(self.is_mandatory);
        whole.bind(self.order_key())
    }
}

pub(crate) fn require_a_transaction(connection: &PgConnection) -> Result<(), sqlx::Error> {
    match connection.is_in_transaction() {
        true => Ok(()),
        false => Err(sqlx::Error::InvalidArgument(NO_TRANSACTION.to_owned())),
    }
}

pub(crate) fn handled_virtual_host() -> Option<String> {
    Message::current().map(|handled| handled.source().virtual_host().to_owned())
}

pub(crate) fn unknown_virtual_host() -> sqlx::Error {
    sqlx::Error::InvalidArgument(FOR_WHOM.to_owned())
}
