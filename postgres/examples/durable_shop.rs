//! The example `shop` on real servers. Start several, and kill them as you like.
//!
//! It reads `ACEMQ_URL` and `DATABASE_URL`. Publish the number of an order to the exchange `shop`, under the
//! key `order.placed` and with a message id.

#[path = "../../examples/shop/checkout.rs"]
mod checkout;
#[path = "../../examples/shop/messages.rs"]
mod messages;

use std::{
    env,
    time::{Duration, SystemTime},
};

use sqlx::PgPool;
use tower_rabbitmq::{BoxError, Router, dead_letter::announce, prelude::*};
use tower_rabbitmq_postgres::{PgSagas, Transaction, WorkerExt, migrate, outbox, schedule};

use self::{
    checkout::{checkout, send},
    messages::*,
};

const DEADLINE: Duration = Duration::from_secs(10);

/// The lock keeps replicas that start together from making the table twice.
const CREATE_BOOKS: &str = "
    SELECT pg_advisory_xact_lock(1);
    CREATE TABLE IF NOT EXISTS books (book text NOT NULL, order_id integer NOT NULL, amount integer NOT NULL)";

/// Nothing here guards against a repeat, since each message's transaction is committed only once.
async fn write(
    transaction: &Transaction,
    book: &str,
    order: i32,
    amount: i32,
) -> Result<(), BoxError> {
    let entry =
        sqlx::query("INSERT INTO books VALUES ($1, $2, $3)").bind(book).bind(order).bind(amount);
    entry.execute(&mut *transaction.connection().await?).await?;
    Ok(())
}

async fn answer(transaction: &Transaction, event: impl Contract) -> Result<(), BoxError> {
    Ok(outbox::record(&mut *transaction.connection().await?, send(event)).await?)
}

async fn charge(db: Transaction, Charge(order): Charge) -> Result<(), BoxError> {
    if order % 10 == 2 {
        return answer(&db, Declined(order)).await;
    }
    write(&db, "money", order, 1).await?;
    if order % 10 != 3 {
        return answer(&db, Paid(order)).await;
    }
    let too_late = SystemTime::now() + DEADLINE + Duration::from_secs(2);
    let (mut connection, key) = (db.connection().await?, format!("payment/{order}"));
    Ok(schedule::set(&mut connection, &key, too_late, send(Paid(order))).await?)
}

async fn reserve(db: Transaction, Reserve(order): Reserve) -> Result<(), BoxError> {
    if order % 10 == 4 {
        return answer(&db, SoldOut(order)).await;
    }
    write(&db, "stock", order, 1).await?;
    answer(&db, Reserved(order)).await
}

async fn ship(db: Transaction, Ship(order): Ship) -> Result<(), BoxError> {
    if order % 10 == 5 {
        return Err(fatal("there is no such address").into());
    }
    write(&db, "parcels", order, 1).await?;
    answer(&db, Shipped(order)).await
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let pool = PgPool::connect(&env::var("DATABASE_URL")?).await?;
    migrate(&pool).await?;
    sqlx::raw_sql(CREATE_BOOKS).execute(&pool).await?;
    let broker = Broker::connect(&env::var("ACEMQ_URL")?, &Shutdown::on_signal()?).await?;

    let refund =
        async |db: Transaction, Refund(order): Refund| write(&db, "money", order, -1).await;
    let release =
        async |db: Transaction, Release(order): Release| write(&db, "stock", order, -1).await;
    let payments = Router::new().on(handler(charge)).on(handler(refund));
    let stock = Router::new().on(handler(reserve)).on(handler(release));
    let shipping = Worker::new("shipping", handler(ship))
        .layer(announce(|Ship(order)| send(NotShipped(order))));

    Supervisor::new(&broker)
        .worker(Worker::new("payments", payments).bind(EXCHANGE, "payment.*").database(&pool))
        .worker(Worker::new("stock", stock).bind(EXCHANGE, "stock.*").database(&pool))
        .worker(shipping.bind(EXCHANGE, Ship::TYPE).database(&pool))
        .worker(checkout(PgSagas::new(pool), DEADLINE).worker("checkout"))
        .run()
        .await?;
    Ok(())
}
