//! A user's implementation of each public trait, with only the released items and bounds.

use std::{cell::Cell, rc::Rc};

use super::*;

/// Neither `Send`, `Sync`, `Clone`, `Debug` nor `'static`, so a new supertrait would refuse it.
struct Bare<'a>(Rc<&'a str>);

impl Encode for Bare<'_> {
    fn content_type(&self) -> &str { unimplemented!() }
    fn encode(self) -> Result<Bytes, BoxError> { unimplemented!() }
}

impl<S> FromMessage<S> for Bare<'_> {
    fn from_message(_: &Message, _: &S) -> Result<Self, BoxError> { unimplemented!() }
}

impl handler::HandlerOutput for Bare<'_> {
    fn into_result(self) -> Result<Outcome, BoxError> { unimplemented!() }
}

impl batch::BatchOutput for Bare<'_> {
    fn into_results(self, _: usize) -> Result<Vec<Result<Outcome, BoxError>>, BoxError> { unimplemented!() }
}

/// It leaves the trait's parameter to its default.
struct Stateless;

impl FromMessage for Stateless {
    fn from_message(_: &Message, _: &()) -> Result<Self, BoxError> { unimplemented!() }
}

#[derive(Clone)]
struct NotSync(Cell<u8>);

impl<'a> handler::Handler<Bare<'a>> for NotSync {
    type Future = Pin<Box<dyn Future<Output = Bare<'static>> + Send>>;

    fn call(self, _: Bare<'a>) -> Self::Future { unimplemented!() }
}

struct Store;

struct Token(Cell<u8>);

impl dedup::DedupStore for Store {
    type Token = Token;

    async fn claim(&self, _: &str, _: Duration, _: &mut Message) -> Result<dedup::Claim<Token>, BoxError> { unimplemented!() }
    async fn commit(&self, _: Token) -> Result<(), BoxError> { unimplemented!() }
    async fn release(&self, _: Token) -> Result<(), BoxError> { unimplemented!() }
}
