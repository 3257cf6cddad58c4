//! The figures of all rounds, and the table of them.

use crate::{
    job::{Client, Job},
    meter::Figures,
    plan::{Comparison, Figure, Row},
    verdict::{Estimate, Verdict},
};

#[derive(Default)]
pub struct Results(Vec<(Job, Figures)>);

/// One comparison's part of each column.
struct Cells {
    ours: String,
    theirs: String,
    ratio: Estimate,
}

impl Results {
    pub fn add(&mut self, job: Job, figures: Figures) {
        self.0.push((job, figures));
    }

    fn rounds(&self, job: Job, figure: Figure) -> impl Iterator<Item = f64> {
        self.0.iter().filter(move |(other, _)| *other == job).map(move |(_, it)| figure.of(it))
    }

    pub fn median(&self, job: Job, figure: Figure) -> Option<f64> {
        Estimate::of(self.rounds(job, figure).collect()).map(|it| it.median)
    }

    /// The best over all rounds, since the best of each round would be flattered by chance.
    fn best(&self, jobs: &[Job], figure: Figure) -> Option<Job> {
        let cost = |&job: &Job| {
            let median = self.median(job, figure).unwrap_or(f64::NAN);
            if figure == Figure::Rate { -median } else { median }
        };
        jobs.iter().copied().min_by(|one, other| cost(one).total_cmp(&cost(other)))
    }

    fn show(&self, job: Job, figure: Figure) -> Option<String> {
        let shown = figure.show(self.median(job, figure)?);
        match figure {
            Figure::Rate => Some(format!("{shown} at {}", self.show(job, Figure::Cpu)?)),
            _ => Some(shown),
        }
    }

    /// A ratio is taken within each round.
    fn cells(&self, comparison: &Comparison, figure: Figure) -> Option<Cells> {
        let mut ratios: Vec<_> = self.rounds(comparison.ours, figure).collect();
        let mut theirs = String::new();
        if let Some(best) = self.best(&comparison.baselines, figure) {
            ratios.iter_mut().zip(self.rounds(best, figure)).for_each(|(ours, it)| *ours /= it);
            theirs = match (best.client, self.show(best, figure)?) {
                (Client::Ours, shown) => shown,
                (peer, shown) => format!("{} {shown}", peer.name()),
            };
        }
        Some(Cells {
            ours: self.show(comparison.ours, figure)?,
            theirs,
            ratio: Estimate::of(ratios)?,
        })
    }

    /// The table, and the worst verdict in it.
    pub fn table(&self, rows: &[Row]) -> (String, Verdict) {
        let mut table =
            "| Work | Ours | Against | Ratio | Target | |\n|---|---|---|---|---|---|\n".to_owned();
        let mut worst = Verdict::Met;
        for Row { work, figure, bound, comparisons } in rows {
            let cells: Vec<_> =
                comparisons.iter().filter_map(|it| self.cells(it, *figure)).collect();
            let column =
                |of: &dyn Fn(&Cells) -> String| cells.iter().map(of).collect::<Vec<_>>().join("; ");
            table += &format!(
                "| {work} | {} | {} | {} | {bound} | {} |\n",
                column(&|it| it.ours.clone()),
                column(&|it| it.theirs.clone()),
                column(&|it| it.ratio.to_string()),
                column(&|it| it.ratio.verdict(*bound).to_string()),
            );
            worst = cells.iter().map(|it| it.ratio.verdict(*bound)).fold(worst, Ord::max);
        }
        (table, worst)
    }
}
