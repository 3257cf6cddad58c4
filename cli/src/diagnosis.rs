//! What `doctor` prints.

use std::io::{self, Write};

use serde_json::json;

use crate::{
    doctor::{Diagnosis, Finding, Severity},
    terminal::{print_json, printable},
};

pub(crate) fn print_diagnosis(diagnosis: &Diagnosis, as_json: bool) -> io::Result<()> {
    if as_json {
        return print_json(&json!(diagnosis));
    }
    let verdict = verdict(&diagnosis.findings, &diagnosis.not_checked);
    print_findings(
        &diagnosis.findings,
        &diagnosis.not_checked,
        &format!("{:?} on {}: {verdict}.", diagnosis.queue, diagnosis.broker),
    )
}

pub(crate) fn print_findings(
    findings: &[Finding],
    not_checked: &[String],
    summary: &str,
) -> io::Result<()> {
    let mut output = io::stdout().lock();
    // A command that was cut short could do something else.
    let mut print = |line: &str| writeln!(output, "{}", printable(line, usize::MAX));
    for finding in findings {
        let severity = format!("{:?}", finding.severity).to_uppercase();
        print(&format!("{severity}  {:?}  [{}]", finding.queue, finding.id))?;
        print(&format!("  {}", finding.problem))?;
        print(&format!("  Remedy: {}", finding.remedy))?;
        finding.commands.iter().try_for_each(|command| print(&format!("    {command}")))?;
        if !finding.api_commands.is_empty() {
            print("  Or through the management API, with API_LOGIN set to user:password:")?;
        }
        finding.api_commands.iter().try_for_each(|command| print(&format!("    {command}")))?;
        print("")?;
    }
    if !not_checked.is_empty() {
        print("Not checked:")?;
        not_checked.iter().try_for_each(|omission| print(&format!("  - {omission}")))?;
        print("")?;
    }
    print(summary)
}

pub(crate) fn verdict(findings: &[Finding], not_checked: &[String]) -> String {
    match findings.iter().filter(|it| it.severity != Severity::Advice).count() {
        0 if not_checked.is_empty() => {
            "nothing can be lost or stuck while the broker runs".to_owned()
        }
        0 => "nothing that was checked can lose or stall messages while the broker runs".to_owned(),
        1 => "1 finding can lose or stall messages".to_owned(),
        grave => format!("{grave} findings can lose or stall messages"),
    }
}
