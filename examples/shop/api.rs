//! The shop as other teams see it: `cargo run --features asyncapi --example shop -- asyncapi`.

use tower_rabbitmq::{
    asyncapi::{AsyncApi, Messages},
    saga::MemorySagas,
};

use super::{
    checkout::checkout,
    messages::*,
    services::{Bookkeeper, SLOW_PAYMENT, payments, shipping, stock},
};

pub(crate) fn describe(books: &impl Bookkeeper) -> AsyncApi {
    let of_checkout = Messages::new()
        .receives::<Placed>()
        .receives::<Cancelled>()
        .receives::<Paid>()
        .receives::<Declined>()
        .receives::<Reserved>()
        .receives::<SoldOut>()
        .receives::<Shipped>()
        .receives::<NotShipped>()
        .publishes::<Charge>(EXCHANGE)
        .publishes::<Refund>(EXCHANGE)
        .publishes::<Reserve>(EXCHANGE)
        .publishes::<Release>(EXCHANGE)
        .publishes::<Ship>(EXCHANGE);
    let of_payments = Messages::new()
        .receives::<Charge>()
        .receives::<Refund>()
        .publishes::<Paid>(EXCHANGE)
        .publishes::<Declined>(EXCHANGE);
    let of_stock = Messages::new()
        .receives::<Reserve>()
        .receives::<Release>()
        .publishes::<Reserved>(EXCHANGE)
        .publishes::<SoldOut>(EXCHANGE);
    let of_shipping = Messages::new()
        .receives::<Ship>()
        .publishes::<Shipped>(EXCHANGE)
        .publishes::<NotShipped>(EXCHANGE);
    AsyncApi::new("Shop", "1.0.0")
        .worker(&checkout(MemorySagas::new(), SLOW_PAYMENT).worker("checkout"), of_checkout)
        .worker(&payments(books), of_payments)
        .worker(&stock(books), of_stock)
        .worker(&shipping(books), of_shipping)
}
