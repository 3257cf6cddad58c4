//! The figures of all rounds, as a table and a chart.

use std::fmt::Write;

use crate::{
    job::{Figures, Job, Work},
    plan::{Figure, Target, describe},
};

#[derive(Default)]
pub struct Results(Vec<(Job, Result<Figures, String>)>);

impl Results {
    pub fn add(&mut self, job: Job, result: Result<Figures, String>) {
        self.0.push((job, result));
    }

    /// A figure in each round, or why the job did not run.
    fn rounds(&self, job: Job, figure: Figure) -> Result<Vec<f64>, String> {
        let runs = self.0.iter().filter(|(other, _)| *other == job);
        runs.map(|(_, result)| result.clone().map(|figures| figure.of(&figures).0)).collect()
    }

    pub fn first(&self, job: Job, figure: Figure) -> Option<f64> {
        self.rounds(job, figure).ok()?.first().copied()
    }

    fn median(&self, job: Job, figure: Figure) -> Option<f64> {
        spread(self.rounds(job, figure).ok()?).map(|[_, median, _]| median)
    }

    fn cell(&self, job: Job, figure: Figure) -> String {
        let show = |figure: Figure| {
            let (value, unit) =
                (self.median(job, figure).unwrap_or(f64::NAN), figure.of(&Figures::default()).1);
            let decimals = if value < 2.0 { 3 } else { usize::from(value < 100.0) };
            format!("{value:.decimals$}{unit}")
        };
        if figure == Figure::Rate {
            format!("{}, {}", show(figure), show(Figure::Cpu))
        } else {
            show(figure)
        }
    }

    /// The table, and whether every target was met. A ratio is taken within each round.
    pub fn table(&self, targets: &[Target]) -> (String, bool) {
        let mut table = "| Work | Ours | Against | Its figure | Ratio (least–most) | Target | |\n|---|---|---|---|---|---|---|\n".to_owned();
        let mut all_met = true;
        for &Target { ref work, against, ours, baseline, figure, bound } in targets {
            let ratios = self.rounds(ours, figure).and_then(|ours| {
                let theirs = baseline
                    .map_or(Ok(vec![1.0; ours.len()]), |baseline| self.rounds(baseline, figure))?;
                spread(ours.iter().zip(theirs).map(|(ours, theirs)| ours / theirs).collect())
                    .ok_or("no rounds".to_owned())
            });
            all_met &= ratios.as_ref().is_ok_and(|[_, median, _]| bound.holds(*median));
            let _ = match ratios {
                Ok([least, median, most]) => {
                    let (ours, theirs) = (
                        self.cell(ours, figure),
                        baseline.map_or("1 s".to_owned(), |it| self.cell(it, figure)),
                    );
                    let verdict = if bound.holds(median) { "met" } else { "**missed**" };
                    writeln!(
                        table,
                        "| {work} | {ours} | {against} | {theirs} | {median:.2} ({least:.2}–{most:.2}) | {bound} | {verdict} |"
                    )
                }
                Err(why) => {
                    writeln!(table, "| {work} | | {against} | | not run: {why} | {bound} | |")
                }
            };
        }
        (table, all_met)
    }

    /// Consuming small messages, as bars.
    pub fn chart(&self, targets: &[Target]) -> String {
        let mut bars = Vec::new();
        for target in targets.iter().filter(|it| {
            it.figure == Figure::Rate && it.ours.work == Work::Ack && it.ours.body_size == 256
        }) {
            for (name, job) in
                [("tower-rabbitmq", Some(target.ours)), (target.against, target.baseline)]
            {
                let bar = job.and_then(|job| {
                    Some((format!("{name} ({})", describe(&job)), self.median(job, Figure::Rate)?))
                });
                bars.extend(bar.filter(|bar| !bars.contains(bar)));
            }
        }
        let (most, height) =
            (bars.iter().map(|bar| bar.1).fold(1.0, f64::max), 40 + 24 * bars.len());
        let mut svg = format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="720" height="{height}" font-family="sans-serif" font-size="13">"#
        );
        svg += r#"<rect width="100%" height="100%" fill="white"/><text x="10" y="20" font-weight="bold">Consume and ack, messages a second</text>"#;
        for (index, (name, rate)) in bars.iter().enumerate() {
            let (y, width, colour) = (
                34 + 24 * index,
                380.0 * rate / most,
                if name.starts_with("tower") { "#d9590b" } else { "#8795a1" },
            );
            let _ = write!(
                svg,
                "\n<rect x=\"275\" y=\"{y}\" width=\"{width:.0}\" height=\"18\" fill=\"{colour}\"/>"
            );
            let _ = write!(
                svg,
                r#"<text x="268" y="{0}" text-anchor="end">{name}</text><text x="{1:.0}" y="{0}">{rate:.0}</text>"#,
                y + 14,
                281.0 + width
            );
        }
        svg + "\n</svg>\n"
    }
}

fn spread(mut values: Vec<f64>) -> Option<[f64; 3]> {
    values.sort_by(f64::total_cmp);
    Some([*values.first()?, values[values.len() / 2], *values.last()?])
}
