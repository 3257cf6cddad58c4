//! A shop whose checkout is a saga. It needs no server: `cargo run --example shop`.
//!
//! Order 1 is shipped. The card of 2 is declined, 3 is paid after the deadline, 4 is sold out, 5 has a
//! wrong address, and 6 is cancelled before it is even placed.

#[cfg(feature = "asyncapi")]
mod api;
mod checkout;
mod messages;
mod services;

use std::collections::BTreeSet;

use tokio::sync::watch;
use tower_rabbitmq::{BoxError, prelude::*, saga::MemorySagas};

use self::{
    checkout::{checkout, send},
    messages::{Cancelled, Placed},
    services::{Bookkeeper, Books, SLOW_PAYMENT, add_services},
};

impl Bookkeeper for watch::Sender<Books> {
    async fn write(&self, book: fn(&mut Books) -> &mut BTreeSet<i32>, order: i32) {
        self.send_modify(|books| book(books).extend([order]));
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let (books, mut watched) = watch::channel(Books::default());
    #[cfg(feature = "asyncapi")]
    if std::env::args().any(|argument| argument == "asyncapi") {
        println!("{:#}", api::describe(&books).to_json());
        return Ok(());
    }

    let broker = Broker::connect("memory://", &Shutdown::on_signal()?).await?;
    let saga = checkout(MemorySagas::new(), SLOW_PAYMENT / 2);
    let shop = tokio::spawn(
        add_services(Supervisor::new(&broker), &books).worker(saga.worker("checkout")).run(),
    );
    broker.subscribed().await?;

    broker.publisher().send(send(Cancelled(6))).await?;
    for order in 1..=6 {
        broker.publisher().send(send(Placed(order))).await?;
    }
    drop(watched.wait_for(|books| books.refunded.contains(&3) && books.are_in_balance()).await?);
    broker.shutdown().trigger();
    shop.await??;
    println!("The books are in balance: {:?}", *watched.borrow());
    Ok(())
}
