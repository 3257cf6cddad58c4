//! `status` of one queue.

use serde_json::json;
use tower_rabbitmq::{
    QueueStatus,
    inspect::{Layout, Probe},
    replay::Failures,
    topology::SideNames,
};

use crate::{
    doctor::{DELAYS, QueueFacts},
    failed::{Exit, Result},
    session::Session,
    terminal::{figure, print_json, print_table},
};

struct Row {
    queue: String,
    exists: bool,
    messages: Option<u64>,
    consumers: Option<u64>,
    unacked: Option<u64>,
}

impl Row {
    fn of(queue: String, status: Option<QueueStatus>) -> Self {
        let (messages, consumers) =
            status.map(|it| (it.messages.into(), it.consumers.into())).unzip();
        Self { queue, exists: status.is_some(), messages, consumers, unacked: None }
    }
}

impl Session {
    pub(crate) async fn status(&self, queue: &str, names: SideNames, json: bool) -> Result<Exit> {
        let failures = Failures::of(&self.broker, queue).side_names(names.clone());
        let known = failures.status(&self.site.settings.retry_policy()).await?;
        let mut rows: Vec<_> =
            known.into_iter().map(|(name, status)| Row::of(name, status)).collect();
        let probe = Probe::new(&self.broker)?;
        let side = Layout::new(probe.version(), queue, names, false)?;
        let has_management = self.site.management.is_some();
        if has_management {
            self.complete(&probe, &side, &mut rows).await?;
        } else {
            for (rung, status) in self.doctor()?.workers_rungs(&self.broker, &side).await? {
                if rows.iter().all(|row| row.queue != rung.name) {
                    rows.push(Row::of(rung.name, Some(status)));
                }
            }
        }
        if rows.iter().any(|row| row.exists && side.is_rung(&row.queue)) {
            // The workers have made the rungs that they need, so the others of the settings are not missed.
            rows.retain(|row| row.exists || !side.is_rung(&row.queue));
        }
        rows.sort_by_key(|row| row.queue != queue);
        let own = rows.first().filter(|row| row.queue == queue);
        if own.is_none() {
            (self.note)(&format!(
                "this broker shows {queue:?} only to a login that has a permission on it, or through --management"
            ));
        }
        let exit = if own.is_none_or(|row| row.exists) { Exit::Done } else { Exit::NoSuchQueue };
        print(&rows, has_management, json)?;
        Ok(exit)
    }

    /// Adds what AMQP cannot show: the messages that consumers hold, and the queues that no setting names.
    async fn complete(&self, probe: &Probe, side: &Layout, rows: &mut Vec<Row>) -> Result<()> {
        let queue = side.source();
        let own = [queue.to_owned(), side.dead_letter(), side.parked()];
        let starts = [&own[..], &[side.rung_prefix(), DELAYS.to_owned()]].concat();
        let listed = self.doctor()?.counted(&self.broker, &starts).await?;
        let is_a_delay = |it: &QueueFacts| it.name.starts_with(DELAYS);
        for it in listed
            .iter()
            .filter(|it| own.contains(&it.name) || side.is_rung(&it.name) || is_a_delay(it))
        {
            if let Some(row) = rows.iter_mut().find(|row| row.queue == it.name) {
                row.unacked = it.unacked;
                continue;
            }
            let (messages, consumers) = self.count(&it.name, Some(it)).await;
            if !is_a_delay(it) || messages > Some(0) || it.unacked > Some(0) {
                rows.push(Row {
                    queue: it.name.clone(),
                    exists: true,
                    messages,
                    consumers,
                    unacked: it.unacked,
                });
            }
        }
        if let (Some(partitions), Some(whole)) = (probe.partitions(queue).await?, rows.first_mut())
        {
            whole.unacked =
                listed.iter().filter(|it| partitions.contains(&it.name)).map(|it| it.unacked).sum();
        }
        Ok(())
    }
}

fn print(rows: &[Row], has_unacked: bool, json: bool) -> Result<()> {
    let as_json = |row: &Row| {
        let mut object = json!({"queue": row.queue, "exists": row.exists, "messages": row.messages, "consumers": row.consumers});
        if has_unacked {
            object["unacked"] = json!(row.unacked);
        }
        object
    };
    let cells = rows.iter().map(|row| match row.exists {
        true => {
            [row.queue.clone(), figure(row.messages), figure(row.consumers), figure(row.unacked)]
        }
        false => [row.queue.clone(), "missing".to_owned(), String::new(), String::new()],
    });
    Ok(match (json, has_unacked) {
        (true, _) => print_json(&rows.iter().map(as_json).collect()),
        (_, true) => print_table(["QUEUE", "MESSAGES", "CONSUMERS", "UNACKED"], cells),
        _ => print_table(
            ["QUEUE", "MESSAGES", "CONSUMERS"],
            cells.map(|[queue, messages, consumers, _]| [queue, messages, consumers]),
        ),
    }?)
}
