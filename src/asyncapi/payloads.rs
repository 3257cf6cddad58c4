//! The JSON schemas of bodies.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, generate::SchemaSettings};
use serde_json::{Map, Value, json};
use tower_rabbitmq_layers::Contract;

const AS_SENT: &str = "as-sent";

#[derive(Clone, Debug)]
pub(super) struct Typed {
    pub(super) name: &'static str,
    pub(super) version: u16,
    /// A consumer may read a message into a type of its own, with fewer fields.
    pub(super) schema_id: Cow<'static, str>,
    schema: fn(&mut SchemaGenerator) -> Schema,
}

/// serde may write a type otherwise than it reads it. Such a type has a second schema, under [`AS_SENT`].
#[derive(Debug)]
pub(super) struct Payloads {
    as_read: SchemaGenerator,
    as_sent: SchemaGenerator,
}

/// AsyncAPI's schemas are those of draft 7.
fn settings(definitions_path: String) -> SchemaSettings {
    SchemaSettings::draft07().with(|it| it.definitions_path = definitions_path.into())
}

impl Typed {
    pub(super) fn of<M: Contract + JsonSchema>() -> Self {
        Self {
            name: M::TYPE,
            version: M::VERSION,
            schema_id: M::schema_id(),
            schema: SchemaGenerator::subschema_for::<M>,
        }
    }

    pub(super) fn is_sent_as_it_is_read(&self) -> bool {
        let whole = |settings: SchemaSettings| {
            let mut generator = settings.into_generator();
            ((self.schema)(&mut generator), generator.take_definitions(false))
        };
        whole(SchemaSettings::draft07().for_serialize()) == whole(SchemaSettings::draft07())
    }
}

impl Payloads {
    pub(super) fn new() -> Self {
        let as_sent =
            settings(format!("/components/schemas/{AS_SENT}/definitions")).for_serialize();
        Self {
            as_read: settings("/components/schemas".into()).into_generator(),
            as_sent: as_sent.into_generator(),
        }
    }

    pub(super) fn schema(&mut self, typed: &Typed, as_sent: bool) -> Value {
        (typed.schema)(if as_sent { &mut self.as_sent } else { &mut self.as_read }).into()
    }

    pub(super) fn definitions(&self) -> Map<String, Value> {
        let mut definitions = self.as_read.clone().take_definitions(true);
        let as_sent = self.as_sent.clone().take_definitions(true);
        if !as_sent.is_empty() {
            definitions.insert(AS_SENT.into(), json!({ "definitions": as_sent }));
        }
        definitions
    }
}
