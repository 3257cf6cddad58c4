//! Scheduled and recurring messages.

use std::time::{SystemTime, UNIX_EPOCH};

use tower_rabbitmq_postgres::{Missed, Recurring, schedule};

use crate::*;

on_rabbitmq!(
    a_schedule_is_set_replaced_and_cancelled_with_its_transaction,
    a_cancel_that_races_with_the_relay_says_who_won,
    a_handler_and_the_rest_of_its_service_share_their_keys_and_tenants_do_not,
    a_schedule_that_cannot_be_kept_is_refused_and_harms_no_transaction,
    missed_ticks_follow_their_rule,
    an_edit_counts_from_now_and_an_older_replica_does_not_undo_it,
    a_tick_that_is_overdue_shows_in_health,
    two_recurring_messages_with_one_name_are_refused,
);

const DAY: std::time::Duration = std::time::Duration::from_secs(24 * 3600);

async fn set(pool: &PgPool, key: &str, time: SystemTime, body: &str) {
    let mut transaction = pool.begin().await.unwrap();
    schedule::set(&mut transaction, key, time, Outgoing::to_queue("q", body)).await.unwrap();
    transaction.commit().await.unwrap();
}

async fn cancel(pool: &PgPool, key: &str) -> bool {
    let mut transaction = pool.begin().await.unwrap();
    let was_in_time = schedule::cancel(&mut transaction, key).await.unwrap();
    transaction.commit().await.unwrap();
    was_in_time
}

async fn a_schedule_is_set_replaced_and_cancelled_with_its_transaction(world: &World) {
    let (pool, broker) = (database(world).await, world.with(Topology::new().queue("q")).await);
    let (now, soon) = (SystemTime::now(), SystemTime::now() + secs(2));
    set(&pool, "replaced", now + DAY, "old").await;
    set(&pool, "cancelled", now, "cancelled").await;
    set(&pool, "put off", now, "too early").await;
    set(&pool, "put off", now + DAY, "tomorrow").await;
    assert!(cancel(&pool, "cancelled").await);
    let mut rolled_back = pool.begin().await.unwrap();
    schedule::set(&mut rolled_back, "never", now, Outgoing::to_queue("q", "never")).await.unwrap();
    assert!(schedule::cancel(&mut rolled_back, "put off").await.unwrap());
    rolled_back.rollback().await.unwrap();

    start_a_relay(&pool, &broker);
    eventually("it runs", async || count(&pool, "tower_rabbitmq_relays").await == 1).await;
    set(&pool, "replaced", soon, "new").await;
    let arrived = world.take_one("q").await;
    assert!(SystemTime::now() >= soon && arrived.envelope().first_seen() + ms(1) >= soon);
    assert_eq!((text(&arrived), rows(&pool, "true").await), ("new", 1));
    assert_eq!((cancel(&pool, "replaced").await, cancel(&pool, "put off").await), (false, true));
    assert_eq!(count(&pool, "tower_rabbitmq_schedules").await, 0);
}

async fn a_cancel_that_races_with_the_relay_says_who_won(world: &World) {
    let (pool, broker) = (database(world).await, world.with(Topology::new().queue("q")).await);
    for _ in 0..2 {
        tokio::spawn(outbox::Relay::new(pool.clone(), &broker).interval(ms(1)).run());
    }
    let (mut too_late, mut in_time) = (BTreeSet::new(), 0);
    while too_late.len() < 30 || in_time < 30 {
        let key = (too_late.len() + in_time).to_string();
        set(&pool, &key, UNIX_EPOCH - DAY, &key).await;
        if cancel(&pool, &key).await {
            in_time += 1;
        } else {
            too_late.insert(key);
        }
    }
    assert_eq!(rows(&pool, "true").await, too_late.len() as i64);
    let arrived = world.take("q", too_late.len()).await;
    assert_eq!(BTreeSet::from_iter(arrived.iter().map(|it| text(it).to_owned())), too_late);
}

async fn a_handler_and_the_rest_of_its_service_share_their_keys_and_tenants_do_not(world: &World) {
    let (pool, broker) = (database(world).await, world.with(Topology::new().queue("q")).await);
    let (tomorrow, message) = (SystemTime::now() + DAY, || Outgoing::to_queue("q", "body"));
    let remind = handler(async move |transaction: Transaction| {
        schedule::set(&mut *transaction.connection().await?, "key", tomorrow, message()).await
    });
    let stack =
        ServiceBuilder::new().layer(DedupLayer::new(PgStore::new(pool.clone()))).service(remind);
    let set_in_a_handler = async || {
        world.send([message()]).await;
        Consumer::new(&broker, "q").stop_when_empty().run(stack.clone()).await.unwrap();
    };
    set_in_a_handler().await;
    assert!(cancel(&pool, "key").await);
    set(&pool, "key", tomorrow, "from outside").await;
    set_in_a_handler().await;
    assert_eq!(count(&pool, "tower_rabbitmq_schedules").await, 1);

    let other = Broker::connect(MemoryBroker::new().url(), &Shutdown::new()).await.unwrap();
    execute(&pool, "INSERT INTO tower_rabbitmq_relays VALUES ('one'), ('two')").await;
    let mut transaction = pool.begin().await.unwrap();
    let ambiguous = schedule::cancel(&mut transaction, "key").await.unwrap_err();
    assert!(ambiguous.to_string().contains("cancel_for"), "{ambiguous}");
    assert!(schedule::set(&mut transaction, "key", tomorrow, message()).await.is_err());
    assert!(!schedule::cancel_for(&other, &mut transaction, "key").await.unwrap());
    schedule::set_for(&other, &mut transaction, "key", tomorrow, message()).await.unwrap();
    assert!(schedule::cancel_for(&broker, &mut transaction, "key").await.unwrap());
    assert!(schedule::cancel_for(&other, &mut transaction, "key").await.unwrap());
}

async fn a_schedule_that_cannot_be_kept_is_refused_and_harms_no_transaction(world: &World) {
    let (pool, now) = (database(world).await, SystemTime::now());
    let mut transaction = pool.begin().await.unwrap();
    let mut set = async |key: &str, time| {
        schedule::set(&mut transaction, key, time, Outgoing::to_queue("q", "body")).await
    };
    for (key, time, words) in [
        ("a\0b", now, "NUL"),
        (&"k".repeat(1001), now, "1000 bytes"),
        ("key", now + DAY * 4_000_000, "9999"),
    ] {
        assert!(set(key, time).await.unwrap_err().to_string().contains(words), "{words}");
    }
    set(&"k".repeat(1000), now).await.unwrap();
    let refusal = schedule::cancel(&mut pool.acquire().await.unwrap(), "key").await.unwrap_err();
    assert!(refusal.to_string().contains("no transaction"));
}

#[test]
fn a_recurring_message_that_could_never_be_sent_is_refused_with_the_cause() {
    let message = || Outgoing::to_queue("q", "body");
    for (name, cron, zone, message, words) in [
        ("a", "0 25 * * *", "UTC", message(), "\"0 25 * * *\" is no cron expression"),
        ("a", "", "UTC", message(), "no cron expression"),
        ("a", "0 2 * *", "UTC", message(), "no cron expression"),
        ("a", "0 0 30 2 *", "UTC", message(), "no time that will come"),
        ("a", "@daily", "Europe/Berlim", message(), "\"Europe/Berlim\" is no time zone"),
        ("a", "@daily", "", message(), "no time zone"),
        ("", "@daily", "UTC", message(), "its name"),
        ("a\0", "@daily", "UTC", message(), "its name"),
        ("a", "@daily", "UTC", message().delay(secs(1)), "delayed"),
        ("a", "@daily", "UTC", message().ordered_by(1), "ordered by"),
        ("a", "@daily", "UTC", message().header("x-acemq-id", 1), "reserved"),
    ] {
        let refusal = Recurring::new(name, cron, zone, message).unwrap_err().to_string();
        assert!(refusal.contains(words), "{refusal}");
    }
}

fn recurring(name: &str, cron: &str) -> Recurring {
    Recurring::new(name, cron, "UTC", Outgoing::to_queue("q", name)).unwrap()
}

fn relay_of(
    pool: &PgPool,
    broker: &Broker,
    all: impl IntoIterator<Item = Recurring>,
) -> outbox::Relay {
    all.into_iter()
        .fold(outbox::Relay::new(pool.clone(), broker).interval(ms(10)), outbox::Relay::recurring)
}

async fn wait_for_a_row(pool: &PgPool, condition: &str) {
    let rows = format!("tower_rabbitmq_recurring WHERE {condition}");
    eventually(condition, async || count(pool, &rows).await == 1).await;
}

/// Once a year, and never within half a year of now.
async fn far_from_now(pool: &PgPool, day: u8) -> String {
    let month = sqlx::query_scalar("SELECT to_char(now() + interval '6 months', 'FMMM')");
    let month: String = month.fetch_one(pool).await.unwrap();
    format!("0 0 {day} {month} *")
}

async fn missed_ticks_follow_their_rule(world: &World) {
    let (pool, broker) = (database(world).await, world.with(Topology::new().queue("q")).await);
    let cron = far_from_now(&pool, 1).await;
    let rules = [("all", Missed::All), ("latest", Missed::Latest), ("skip", Missed::Skip)];
    for _ in 0..3 {
        let all = rules.map(|(name, missed)| recurring(name, &cron).missed(missed));
        tokio::spawn(relay_of(&pool, &broker, all).run());
    }
    let waiting =
        async || count(&pool, "tower_rabbitmq_recurring WHERE next_at > now()").await == 3;
    eventually("each waits for its tick", waiting).await;
    assert_eq!(rows(&pool, "true").await, 0);

    execute(&pool, "UPDATE tower_rabbitmq_recurring SET next_at = next_at - interval '3 years'")
        .await;
    eventually("each has caught up", waiting).await;
    assert_eq!(rows(&pool, "true").await, 4);
    let mut arrived = world.take("q", 4).await;
    arrived.sort_by_key(|it| it.envelope().id().to_owned());
    assert!(arrived.iter().map(text).eq(["all", "all", "all", "latest"]));
    for message in &arrived {
        let tick = jiff::Timestamp::try_from(message.envelope().first_seen()).unwrap();
        assert_eq!(message.envelope().id(), format!("{}/{tick}", text(message)));
    }
    assert_eq!(arrived[2].envelope().first_seen(), arrived[3].envelope().first_seen());
}

async fn an_edit_counts_from_now_and_an_older_replica_does_not_undo_it(world: &World) {
    let (pool, broker) = (database(world).await, world.with(Topology::new().queue("q")).await);
    let (old, new) = (far_from_now(&pool, 1).await, far_from_now(&pool, 2).await);
    let start = |cron| {
        tokio::spawn(relay_of(&pool, &broker, [recurring("job", cron).missed(Missed::All)]).run())
    };
    let on_day =
        |day| format!("extract(day FROM next_at AT TIME ZONE 'UTC') = {day} AND next_at > now()");
    let (first, stop) = (relay_of(&pool, &broker, [recurring("job", &old)]), Shutdown::new());
    let first = tokio::spawn(first.stop_with(&stop).run());
    wait_for_a_row(&pool, &on_day(1)).await;
    stop.trigger();
    first.await.unwrap().unwrap();
    execute(&pool, "UPDATE tower_rabbitmq_recurring SET next_at = next_at - interval '3 years'")
        .await;

    let newer = start(&new);
    wait_for_a_row(&pool, &on_day(2)).await;
    let _older = start(&old);
    wait_for_a_row(&pool, &format!("asked_at > '-infinity' AND unanswered = 0 AND {}", on_day(2)))
        .await;

    // A rollback, with most of its wait skipped.
    newer.abort();
    wait_for_a_row(&pool, &format!("unanswered >= 2 AND {}", on_day(2))).await;
    execute(&pool, "UPDATE tower_rabbitmq_recurring SET unanswered = 29").await;
    wait_for_a_row(&pool, &on_day(1)).await;
    assert_eq!(rows(&pool, "true").await, 0);
}

async fn a_tick_that_is_overdue_shows_in_health(world: &World) {
    let (pool, broker) = (database(world).await, world.with(Topology::new().queue("q")).await);
    let overdue = "INSERT INTO tower_rabbitmq_recurring VALUES ($1, 'job', '@daily UTC', now() - interval '1 hour')";
    sqlx::query(overdue).bind(broker.virtual_host()).execute(&pool).await.unwrap();
    let mut obstacle = pool.begin().await.unwrap();
    sqlx::query("SELECT FROM tower_rabbitmq_recurring FOR UPDATE")
        .execute(&mut *obstacle)
        .await
        .unwrap();

    tokio::spawn(relay_of(&pool, &broker, [recurring("job", "@daily")]).run());
    degraded_with(&Health::new(&broker), &["a tick of", "job", "overdue"]).await;
    assert!(metric("acemq_outbox_overdue", &[&world.name, "recurring"]) >= 3600.0);
    drop(obstacle);
    assert_eq!(text(&world.take_one("q").await), "job");
}

async fn two_recurring_messages_with_one_name_are_refused(world: &World) {
    let (pool, broker) = (database(world).await, world.connect(Shutdown::new()).await);
    let both = [recurring("job", "@daily"), recurring("job", "@hourly")];
    let refusal = relay_of(&pool, &broker, both).run().await.unwrap_err();
    assert!(refusal.to_string().contains("two recurring messages"), "{refusal}");
}
