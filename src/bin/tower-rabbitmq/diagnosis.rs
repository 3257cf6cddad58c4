//! What `doctor` prints.

use std::io::{self, Write};

use serde_json::json;
use tower_rabbitmq::__doctor::{Diagnosis, Severity};

use crate::terminal::{print_json, printable};

pub(crate) fn print_diagnosis(diagnosis: &Diagnosis, as_json: bool) -> io::Result<()> {
    if as_json {
        return print_json(&json!(diagnosis));
    }
    let mut output = io::stdout().lock();
    // A command that was cut short could do something else.
    let mut print = |line: &str| writeln!(output, "{}", printable(line, usize::MAX));
    for finding in &diagnosis.findings {
        let severity = format!("{:?}", finding.severity).to_uppercase();
        print(&format!("{severity}  {:?}  [{}]", finding.queue, finding.id))?;
        print(&format!("  {}", finding.problem))?;
        print(&format!("  Remedy: {}", finding.remedy))?;
        for command in &finding.commands {
            print(&format!("    {command}"))?;
        }
        print("")?;
    }
    if !diagnosis.not_checked.is_empty() {
        print("Not checked:")?;
        for omission in &diagnosis.not_checked {
            print(&format!("  - {omission}"))?;
        }
        print("")?;
    }
    print(&summary(diagnosis))
}

fn summary(diagnosis: &Diagnosis) -> String {
    let grave = diagnosis.findings.iter().filter(|it| it.severity != Severity::Advice).count();
    let verdict = match grave {
        0 if diagnosis.not_checked.is_empty() => {
            "nothing can be lost or stuck while the broker runs".to_owned()
        }
        0 => "nothing that was checked can lose or stall messages while the broker runs".to_owned(),
        1 => "1 finding can lose or stall messages".to_owned(),
        _ => format!("{grave} findings can lose or stall messages"),
    };
    format!("{:?} on {}: {verdict}.", diagnosis.queue, diagnosis.broker)
}
