//! `content_encoding`, as producers write it.

use super::algorithm::Algorithm;
use crate::{Message, Properties, format::names};

/// Celery names its compression in a header. Any producer may use that name, so the body must agree.
pub(super) fn of_celery(message: &Message) -> Option<Algorithm> {
    let algorithm = match message.header(names::CELERY_COMPRESSION)?.as_str()? {
        "application/x-gzip" => Algorithm::Zlib,
        "application/zstd" => Algorithm::Zstd,
        _ => return None,
    };
    algorithm.begins(message.body()).then_some(algorithm)
}

/// A list of names in any case, between commas or, as Spring AMQP has it, colons.
pub(super) struct Encodings {
    pub(super) compressions: Vec<Algorithm>,
    /// Character sets, and whatever else we cannot undo.
    others: Vec<String>,
}

impl Encodings {
    pub(super) fn of(properties: &Properties) -> Self {
        let mut this = Self { compressions: Vec::new(), others: Vec::new() };
        let list = properties.content_encoding.as_deref().unwrap_or_default();
        for name in list.split([',', ':']).map(str::trim) {
            match name.to_ascii_lowercase().as_str() {
                "" | "identity" => {}
                "gzip" | "x-gzip" => this.compressions.push(Algorithm::Gzip),
                "zstd" => this.compressions.push(Algorithm::Zstd),
                _ => this.others.push(name.to_owned()),
            }
        }
        this
    }

    /// HTTP lists the outermost encoding last and Spring lists it first, so the body has to tell.
    pub(super) fn take_outermost(&mut self, body: &[u8]) -> Option<Algorithm> {
        let index = self.compressions.iter().position(|algorithm| algorithm.begins(body))?;
        Some(self.compressions.remove(index))
    }

    /// What is left once the compressions are undone.
    pub(super) fn rest(&self) -> Option<String> {
        (!self.others.is_empty()).then(|| self.others.join(", "))
    }

    /// In the form that Spring reads.
    pub(super) fn with(&self, algorithm: Algorithm) -> String {
        let name = algorithm.name();
        self.rest().map_or_else(|| name.to_owned(), |rest| format!("{name}:{rest}"))
    }
}
