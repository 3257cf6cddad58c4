//! What the shop's services say to one another. Each message has the number of an order.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tower_rabbitmq::Contract;

pub(crate) const EXCHANGE: &str = "shop";

macro_rules! about_an_order {
    ($($name:ident = $type:literal,)*) => {$(
        #[derive(Deserialize, JsonSchema, Serialize)]
        pub(crate) struct $name(pub(crate) i32);

        impl Contract for $name {
            const TYPE: &str = $type;
        }
    )*};
}

about_an_order! {
    Placed = "order.placed",
    Cancelled = "order.cancelled",
    Charge = "payment.charge",
    Refund = "payment.refund",
    Paid = "order.paid",
    Declined = "order.declined",
    Reserve = "stock.reserve",
    Release = "stock.release",
    Reserved = "order.reserved",
    SoldOut = "order.sold-out",
    Ship = "shipping.ship",
    Shipped = "order.shipped",
    NotShipped = "order.not-shipped",
}
