//! Which failures an address asks for.
//!
//! An action has these in its address and not in its form, where a browser would change their line ends.

use serde::Deserialize;
use url::form_urlencoded::Serializer;

use crate::{
    failed::{Failed, Result},
    selection::{HeaderTest, Selection},
};

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(super) struct Wanted {
    pub(super) queue: String,
    pub(super) group: String,
    /// With the hash of its body, this names one message.
    pub(super) id: String,
    pub(super) hash: String,
    /// What is searched for, and where.
    pub(super) text: String,
    pub(super) field: Field,
}

#[derive(Clone, Copy, Default, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub(super) enum Field {
    #[default]
    Reason,
    Body,
    Header,
    Id,
    Type,
}

impl Field {
    /// With its name in an address, and in words.
    pub(super) const ALL: [(Self, &str, &str); 5] = [
        (Self::Reason, "reason", "Reason contains"),
        (Self::Body, "body", "Body contains"),
        (Self::Header, "header", "Has header (name=value)"),
        (Self::Id, "id", "Id is"),
        (Self::Type, "type", "Type is"),
    ];
}

impl Wanted {
    pub(super) fn of(queue: &str) -> Self {
        Self { queue: queue.to_owned(), ..Self::default() }
    }

    /// Those of `all` that it wants.
    pub(super) fn narrow(&self, mut all: Selection) -> Result<Selection> {
        let given = |text: &String| Some(text.clone()).filter(|it| !it.is_empty());
        all.group = given(&self.group);
        match (given(&self.id), given(&self.text), self.field) {
            (Some(id), ..) => {
                (all.id, all.body_hash, all.limit) = (vec![id], given(&self.hash), Some(1))
            }
            (_, None, _) => {}
            (_, text, Field::Reason) => all.reason = text,
            (_, text, Field::Body) => all.body = text,
            (_, Some(text), Field::Header) => {
                all.header = vec![HeaderTest::parse(&text).map_err(Failed::bad_input)?]
            }
            (_, Some(text), Field::Id) => all.id = vec![text],
            (_, Some(text), Field::Type) => all.types = vec![text],
        }
        Ok(all)
    }

    /// Whether it wants nothing that `other` does not.
    pub(super) fn is_within(&self, other: &Self) -> bool {
        (other.group.is_empty() || other.group == self.group)
            && (other.text.is_empty() || (&other.text, other.field) == (&self.text, self.field))
    }

    pub(super) fn at(&self, page: &str) -> String {
        let field = Field::ALL
            .iter()
            .find(|it| it.0 == self.field && !self.text.is_empty())
            .map_or("", |it| it.1);
        address(
            page,
            [
                ("queue", &*self.queue),
                ("group", &self.group),
                ("id", &self.id),
                ("hash", &self.hash),
                ("text", &self.text),
                ("field", field),
            ],
        )
    }
}

/// It leaves out the parameters that are empty.
pub(super) fn address<'a>(
    page: &str,
    parameters: impl IntoIterator<Item = (&'a str, &'a str)>,
) -> String {
    let given = parameters.into_iter().filter(|(_, value)| !value.is_empty());
    format!("{page}?{}", Serializer::new(String::new()).extend_pairs(given).finish())
}
