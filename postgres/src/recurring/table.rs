//! Each recurring message has one row, which says when its next tick is. Whoever locks it when that has come
//! records the message and moves the row on, in one transaction, so no replica has to lead.

use jiff::{SignedDuration, Timestamp};
use sqlx::PgConnection;
use tower_rabbitmq::Broker;

use super::Recurring;
use crate::outbox;

/// An earlier rule comes back, as in a rollback, once no replica with the current one has answered for this many
/// seconds. They are counted, since by the clock an outage of the database would look the same.
const UNANSWERED_SECONDS: i32 = 30;

const ENROL: &str = "
    INSERT INTO tower_rabbitmq_recurring (virtual_host, name)
    SELECT $1, ours FROM unnest($2::text[]) AS ours
    WHERE NOT EXISTS (SELECT FROM tower_rabbitmq_recurring WHERE virtual_host = $1 AND name = ours)
    ORDER BY ours
    ON CONFLICT DO NOTHING";

const NEEDING_WORK: &str = "
    SELECT place, rule = our_rule, our_rule = ANY(earlier_rules), unanswered,
        extract(epoch FROM next_at)::bigint, (extract(epoch FROM now()) * 1000)::bigint
    FROM tower_rabbitmq_recurring AS stored
    JOIN unnest($2::text[], $3::text[]) WITH ORDINALITY AS ours (name, our_rule, place) USING (name)
    WHERE virtual_host = $1 AND CASE
        WHEN rule = our_rule THEN next_at <= now() OR unanswered > 0
        WHEN our_rule = ANY(earlier_rules) THEN asked_at <= now() - interval '1 second'
        ELSE true
    END
    FOR UPDATE OF stored SKIP LOCKED";

const ASK: &str = "
    UPDATE tower_rabbitmq_recurring SET unanswered = unanswered + 1, asked_at = now()
    WHERE virtual_host = $1 AND name = $2";

const MOVE_ON: &str = "
    UPDATE tower_rabbitmq_recurring
    SET rule = $3, next_at = to_timestamp($4), unanswered = 0,
        earlier_rules = array_remove(array_remove(earlier_rules || rule, $3), '')
    WHERE virtual_host = $1 AND name = $2";

/// Records the ticks that have come in the outbox, and answers how many.
pub(crate) async fn send_ticks(
    transaction: &mut PgConnection,
    broker: &Broker,
    all: &[Recurring],
) -> Result<u64, sqlx::Error> {
    if all.is_empty() {
        return Ok(0);
    }
    let host = broker.virtual_host();
    let (names, rules): (Vec<_>, Vec<_>) =
        all.iter().map(|it| (it.name(), it.calendar.rule())).unzip();
    sqlx::query(ENROL).bind(host).bind(&names).execute(&mut *transaction).await?;
    let asking = sqlx::query_as(NEEDING_WORK).bind(host).bind(&names).bind(rules);
    let rows: Vec<(i64, bool, bool, i32, i64, i64)> = asking.fetch_all(&mut *transaction).await?;

    let mut sent = 0;
    let unreadable = |error: jiff::Error| sqlx::Error::Decode(error.into());
    for (place, is_current, is_earlier, unanswered, next_second, now_millis) in rows {
        let recurring @ Recurring { name, calendar, missed, .. } = &all[place as usize - 1];
        let now = Timestamp::from_millisecond(now_millis).map_err(unreadable)?;
        let next = if is_current {
            Some(Timestamp::from_second(next_second).map_err(unreadable)?)
        } else if !is_earlier {
            calendar.first_from(now)
        } else if unanswered >= UNANSWERED_SECONDS {
            calendar.first_from(now - SignedDuration::from_secs(unanswered.into()))
        } else {
            sqlx::query(ASK).bind(host).bind(name).execute(&mut *transaction).await?;
            continue;
        };

        let (ticks, coming) = next.map(|next| calendar.due(next, now, *missed)).unwrap_or_default();
        for tick in ticks {
            outbox::record_for(broker, transaction, recurring.message_for(tick)).await?;
            sent += 1;
        }
        let coming = coming.unwrap_or(Timestamp::MAX).as_second() as f64;
        let moving_on =
            sqlx::query(MOVE_ON).bind(host).bind(name).bind(calendar.rule()).bind(coming);
        moving_on.execute(&mut *transaction).await?;
    }
    Ok(sent)
}
