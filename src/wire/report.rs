use std::{fmt, pin::pin};

use futures_util::{Stream, StreamExt};

use super::{Error, ErrorKind};

/// How a drain went, a queue at a time.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Report(Vec<QueueReport>);

/// How the drain of one queue went.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueReport {
    /// The queue's name.
    pub queue: String,
    /// Whether every handler returned, and every outcome was carried out, in time.
    pub finished: bool,
    /// The deliveries that went back to the queue at the same attempt.
    pub requeued: usize,
    /// The handlers that were aborted at the bound. Their messages went back too.
    pub stranded: usize,
    /// Whether finished messages may run again, because their acks may not have reached the queue.
    /// That is so if the channel or the subscription was lost, or the broker stopped answering.
    pub in_doubt: bool,
}

impl Report {
    /// The queues.
    pub fn queues(&self) -> &[QueueReport] {
        &self.0
    }

    /// Whether every queue's drain finished.
    pub fn finished(&self) -> bool {
        self.0.iter().all(|queue| queue.finished)
    }

    /// The deliveries handed back, over all queues.
    pub fn requeued(&self) -> usize {
        self.0.iter().map(|queue| queue.requeued).sum()
    }

    /// The handlers aborted, over all queues.
    pub fn stranded(&self) -> usize {
        self.0.iter().map(|queue| queue.stranded).sum()
    }

    /// Whether the acks of any queue are [in doubt](QueueReport::in_doubt).
    pub fn in_doubt(&self) -> bool {
        self.0.iter().any(|queue| queue.in_doubt)
    }

    pub(crate) fn add(&mut self, more: QueueReport) {
        match self.0.iter_mut().find(|known| known.queue == more.queue) {
            Some(known) => {
                known.finished &= more.finished;
                known.requeued += more.requeued;
                known.stranded += more.stranded;
                known.in_doubt |= more.in_doubt;
            }
            None => self.0.push(more),
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, report) in self.0.iter().enumerate() {
            let QueueReport { queue, finished, requeued, stranded, in_doubt } = report;
            let separator = if index == 0 { "" } else { "; " };
            let end = if *finished { "finished" } else { "cut short" };
            write!(f, "{separator}{queue:?} {end}, {requeued} requeued, {stranded} stranded")?;
            if *in_doubt {
                f.write_str(", acks in doubt")?;
            }
        }
        Ok(())
    }
}

/// The results of consumers that drained side by side, as one: all their reports, and the first failure.
#[derive(Clone, Debug, Default)]
pub(crate) struct Reports {
    report: Report,
    failure: Option<Error>,
}

impl Reports {
    pub(crate) async fn of_all(
        results: impl Stream<Item = Result<Report, Error>>,
    ) -> Result<Report, Error> {
        let mut reports = Self::default();
        let mut results = pin!(results);
        while let Some(result) = results.next().await {
            reports.add(result);
        }
        reports.into_result()
    }

    pub(crate) fn add(&mut self, result: Result<Report, Error>) {
        let report = result.unwrap_or_else(|error| {
            let report = error.report().cloned().unwrap_or_default();
            // A drain cut short is told again, for all queues at once, by `into_result`.
            if error.kind() != ErrorKind::DrainCutShort || report.finished() {
                self.failure.get_or_insert(error);
            }
            report
        });
        report.0.into_iter().for_each(|queue| self.report.add(queue));
    }

    pub(crate) fn into_result(self) -> Result<Report, Error> {
        let Self { report, failure } = self;
        let cut_short = || {
            Error::new(ErrorKind::DrainCutShort, format_args!("the drain was cut short: {report}"))
        };
        match failure.or_else(|| (!report.finished()).then(cut_short)) {
            Some(error) => Err(error.with_report(report)),
            None => Ok(report),
        }
    }
}

impl From<QueueReport> for Report {
    fn from(queue: QueueReport) -> Self {
        Self(vec![queue])
    }
}
