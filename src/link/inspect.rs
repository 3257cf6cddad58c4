//! Learns the arguments of an existing queue, which AMQP has no way to ask for.
//!
//! RabbitMQ refuses a declaration by naming the first argument that differs, and its value. So we
//! correct that argument and ask again, until nothing differs. It takes the `configure` permission,
//! and the broker logs each refusal as a channel error.

use tower_rabbitmq_layers::HeaderValue;

use crate::{
    topology::{DELIVERY_LIMIT, Declaration, QUEUE_TYPE, Queue},
    transport::Connection,
    wire::{
        Error, ErrorKind, Result,
        said::{Current, Difference, Said},
    },
};

/// Each question has an invalid value for this argument, so that it can never make a queue. The
/// broker compares it after all those that matter here.
const GUARD: &str = "x-queue-leader-locator";
/// More than a queue has arguments that the broker compares.
const MOST_QUESTIONS: usize = 24;

pub(crate) enum Inspected {
    Known(Queue),
    /// The broker's words did not give the value of this argument. It cuts them at 255 bytes.
    Unreadable {
        argument: String,
    },
}

/// The type that an exchange has, if a declaration of it was refused for having another.
pub(crate) fn found_type(refusal: &Error) -> Option<String> {
    match refusal.difference()?.clone() {
        Difference { argument, current: Current::Value(kind) } if argument == "type" => Some(kind),
        _ => None,
    }
}

/// The queue with the name of `guess`, as it is. A good guess saves questions.
pub(crate) async fn inspect(connection: &dyn Connection, guess: &Queue) -> Result<Inspected> {
    // A broker can be set to let `classic` pass for a quorum queue, but not the reverse.
    // Where the first refusal ends the connection, classic is the likelier guess.
    let first_type = if connection.can_refuse(&guess.name) { "quorum" } else { "classic" };
    let mut guess = guess.clone().argument(QUEUE_TYPE, first_type);
    let mut refused = Vec::new();
    loop {
        let Some(difference) = compare(connection, &guess).await? else {
            return Ok(Inspected::Known(guess));
        };
        refused.push(guess.clone());
        difference.correct(&mut guess);
        if refused.contains(&guess) || refused.len() == MOST_QUESTIONS {
            return Ok(Inspected::Unreadable { argument: difference.argument });
        }
    }
}

/// `None` if the queue exists just as `queue` describes it.
pub(super) async fn compare(
    connection: &dyn Connection,
    queue: &Queue,
) -> Result<Option<Difference>> {
    let question = Declaration::Queue(queue.clone().argument(GUARD, "only-asking"));
    let Err(refusal) = connection.declare(&question).await else { return Ok(None) };
    match refusal.difference().cloned() {
        Some(difference) => Ok(Some(difference).filter(|it| it.argument != GUARD)),
        None if matches!(refusal.said(), Some(Said::InvalidArgument { .. })) => {
            Err(Error::new(ErrorKind::NotFound, format_args!("there is no queue {:?}", queue.name)))
        }
        None => Err(refusal),
    }
}

impl Difference {
    /// Where the value was cut off, this tries the likeliest. The next answer shows if that was wrong.
    fn correct(&self, queue: &mut Queue) {
        let argument = self.argument.as_str();
        let was_sent = queue.arguments.remove(argument);
        match (argument, &self.current) {
            ("durable", _) => queue.durable = !queue.durable,
            ("auto_delete", _) => queue.auto_delete = !queue.auto_delete,
            (_, Current::Value(text)) => {
                drop(queue.arguments.insert(argument, typed(argument, text)))
            }
            (QUEUE_TYPE, _) => drop(queue.arguments.insert(argument, "classic")),
            (DELIVERY_LIMIT, Current::CutOff) if was_sent.is_none() => {
                queue.arguments.insert(argument, -1);
            }
            _ => {}
        }
    }
}

fn typed(argument: &str, text: &str) -> HeaderValue {
    match (text.parse::<i64>(), text.parse::<bool>()) {
        _ if argument.starts_with("x-dead-letter-") => text.into(),
        (Ok(number), _) => number.into(),
        (_, Ok(flag)) => flag.into(),
        _ => text.into(),
    }
}
