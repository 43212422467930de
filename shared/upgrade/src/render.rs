//! The report for people: text for a terminal, and Markdown for a pull request.

use std::collections::{BTreeMap, BTreeSet};

use kops_cli::{markdown, terminal::one_line};

use super::report::{Finding, Report, Severity, Step, Versions};

fn describe(versions: &Versions) -> String {
    format!("kOps {} and Kubernetes {}", versions.kops, versions.kubernetes)
}

fn title(report: &Report) -> String {
    format!(
        "Upgrading {} from {} to {}",
        one_line(&report.cluster),
        describe(&report.from),
        describe(&report.to)
    )
}

/// How many entries of each severity are shown, and the ids of the ignored rules that found something.
fn summary(report: &Report) -> String {
    let count = |severity, noun| {
        let count = grouped_findings(report).filter(|findings| findings[0].severity == severity).count();
        format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
    };
    let mut summary = format!(
        "{}, {}, {}.",
        count(Severity::Error, "error"),
        count(Severity::Warning, "warning"),
        count(Severity::Info, "note")
    );
    let ignored: BTreeSet<_> = report.ignored.iter().map(|finding| finding.id).collect();
    if !ignored.is_empty() {
        summary += &format!(" Ignored: {}.", Vec::from_iter(ignored).join(", "));
    }
    summary
}

/// Adds a full stop, unless the text ends in a URL or in `key: value`. A user would copy the stop with those.
fn sentence(text: &str) -> String {
    let mut words = text.rsplit(' ');
    let ends_in_url = words.next().is_some_and(|last| last.contains("://"));
    let ends_in_value = words.next().is_some_and(|second_last| second_last.ends_with(':'));
    one_line(text) + if ends_in_url || ends_in_value { "" } else { "." }
}

/// Groups neighbouring findings that differ only in field and value, so that their message is printed once.
fn grouped_findings(report: &Report) -> impl Iterator<Item = &[Finding]> {
    report.findings.chunk_by(|a, b| {
        (a.severity, a.id, &a.message, &a.remedy, &a.release)
            == (b.severity, b.id, &b.message, &b.remedy, &b.release)
    })
}

/// One line for each reason why checks were skipped, naming those checks.
fn skipped_lines(report: &Report) -> impl Iterator<Item = String> {
    let mut by_reason = BTreeMap::<_, Vec<_>>::new();
    for skipped in &report.skipped {
        by_reason.entry(&skipped.reason).or_default().push(skipped.check.as_str());
    }
    by_reason.into_iter().map(|(reason, checks)| one_line(&format!("{}: {reason}", checks.join(", "))))
}

/// What to do before a step's commands.
fn preparations(step: &Step) -> Vec<String> {
    let mut lines = Vec::new();
    if !step.fix.is_empty() {
        lines.push(format!("First deal with: {}", step.fix.join(", ")));
    }
    if step.change_kops {
        lines.push(format!("Change your kops binary to {}, then run:", step.versions.kops));
    }
    lines
}

pub(super) fn text(report: &Report) -> String {
    let mut text = title(report) + "\n";
    for findings in grouped_findings(report) {
        let first = &findings[0];
        text += &format!(
            "\n{:<8}{} (kOps {})\n",
            first.severity.to_string().to_uppercase(),
            first.id,
            first.release
        );
        text += &format!("        {}\n", sentence(&first.message));
        text.extend(findings.iter().map(|finding| {
            format!("          {}: {}\n", one_line(&finding.field), one_line(&finding.value))
        }));
        text += &format!("        Remedy: {}\n        {}\n", sentence(&first.remedy), first.link);
    }
    for (index, step) in report.path.iter().enumerate() {
        text += &format!("\nSTEP {} of {}: {}\n", index + 1, report.path.len(), describe(&step.versions));
        text.extend(preparations(step).iter().map(|line| format!("  {line}\n")));
        text.extend(step.commands.iter().map(|command| format!("  {}\n", one_line(command))));
    }
    if !report.skipped.is_empty() {
        text += "\nSKIPPED\n";
        text.extend(skipped_lines(report).map(|line| format!("  {line}\n")));
    }
    format!("{text}\n{}\n", summary(report))
}

pub(super) fn markdown(report: &Report) -> String {
    let mut text = format!("## {}\n\n{}\n", markdown::escape(&title(report)), summary(report));
    if !report.findings.is_empty() {
        text += "\n| Severity | Rule | Where | What | Remedy |\n|---|---|---|---|---|\n";
    }
    for findings in grouped_findings(report) {
        let Finding { severity, id, release, link, message, remedy, .. } = &findings[0];
        let place = |finding: &Finding| {
            markdown::escape(&format!(
                "`{}`",
                format!("{}: {}", finding.field, finding.value).replace('`', "'")
            ))
        };
        let places: Vec<_> = findings.iter().map(place).collect();
        text += &format!(
            "| {severity} | [{id}]({link}) ({release}) | {} | {} | {} |\n",
            places.join("<br>"),
            markdown::escape(message),
            markdown::escape(remedy)
        );
    }
    for (index, step) in report.path.iter().enumerate() {
        text += &format!("\n### Step {}: {}\n\n", index + 1, describe(&step.versions));
        text.extend(preparations(step).iter().map(|line| format!("{line}\n\n")));
        text += "```sh\n";
        text.extend(step.commands.iter().map(|command| one_line(command) + "\n"));
        text += "```\n";
    }
    if !report.skipped.is_empty() {
        text += "\n### Skipped\n\n";
        text.extend(skipped_lines(report).map(|line| format!("- {}\n", markdown::escape(&line))));
    }
    text
}

#[cfg(test)]
mod tests {
    use super::sentence;

    #[test]
    fn no_full_stop_follows_a_url_or_a_value() {
        assert_eq!(sentence("Remove the pin"), "Remove the pin.");
        for text in ["See https://example.com/a.md", "Set spec.podCIDR: 10.0.0.0/16"] {
            assert_eq!(sentence(text), text);
        }
    }
}
