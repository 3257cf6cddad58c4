use tower_rabbitmq::{PublishError, PublishErrorKind};

pub fn publish_failure(result: Result<(), PublishError>) -> Option<PublishErrorKind> {
    result.err().map(|error| error.kind())
}
