//! Every client's CPU for a small message against the stand-in, as bars.

use crate::{
    job::Client,
    plan::{Figure, Row},
    results::Results,
};

const LINE: usize = 20;
const BARS_AT: f64 = 130.0;
const LONGEST_BAR: f64 = 500.0;

pub fn svg(results: &Results, rows: &[Row]) -> String {
    let mut groups = Vec::new();
    for row in rows.iter().filter(|row| row.work.starts_with("Stand-in: ")) {
        let jobs = row.comparisons.iter().flat_map(|it| [&[it.ours], &*it.baselines].concat());
        let bars = jobs.filter_map(|job| Some((job.client, results.median(job, Figure::Cpu)?)));
        groups.push((row.work.trim_start_matches("Stand-in: "), bars.collect::<Vec<_>>()));
    }
    let most = groups.iter().flat_map(|(_, bars)| bars).map(|bar| bar.1).fold(1.0, f64::max);

    let mut y = 0;
    let mut shapes = String::new();
    for (work, bars) in groups {
        y += LINE + 4;
        shapes += &format!(
            "<text x=\"10\" y=\"{y}\" font-weight=\"bold\">Client CPU for each message: {work}</text>\n"
        );
        for (client, micros) in bars {
            y += LINE;
            let width = LONGEST_BAR * micros / most;
            let colour = if client == Client::Ours { "#d9590b" } else { "#8795a1" };
            shapes += &format!(
                "<text x=\"{}\" y=\"{y}\" text-anchor=\"end\">{}</text>\
                 <rect x=\"{BARS_AT}\" y=\"{}\" width=\"{width:.0}\" height=\"16\" fill=\"{colour}\"/>\
                 <text x=\"{:.0}\" y=\"{y}\">{}</text>\n",
                BARS_AT - 8.0,
                client.name(),
                y - 13,
                BARS_AT + width + 6.0,
                Figure::Cpu.show(micros),
            );
        }
    }
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"720\" height=\"{}\" font-family=\"sans-serif\" font-size=\"13\">\n\
         <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{shapes}</svg>\n",
        y + LINE
    )
}
