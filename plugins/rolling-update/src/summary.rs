//! `--summary`: a report of the run in Markdown, to post in a ticket or a pull request.

use std::{
    collections::BTreeSet,
    fs::File,
    io::Write,
    path::{Path, PathBuf},
    time::Duration,
};

use kops_cli::{Error, Exit, markdown::escape, terminal};
use kops_model::duration::show;
use kops_roll::{Plan, event::Subject, report::Report};

/// It is opened before the run, so that a wrong path changes nothing, and no earlier report outlasts a crash.
pub(crate) struct SummaryFile {
    path: PathBuf,
    file: File,
}

impl SummaryFile {
    pub(crate) fn open(path: &Path) -> Result<Self, Error> {
        let failed = |error| {
            Error::new(Exit::Unknown, format!("could not create the summary {}: {error}", path.display()))
        };
        Ok(Self { path: path.into(), file: File::create(path).map_err(failed)? })
    }

    /// Without a `report`, the plan was only shown.
    pub(crate) fn write(self, plan: &Plan, report: Option<&Report>) {
        self.finish(&render(plan, report));
    }

    pub(crate) fn write_failure(self, error: &Error) {
        self.finish(&format!(
            "## Rolling update: error\n\nNothing was changed.\n{}",
            section("Error", error.message.lines())
        ));
    }

    /// The report of a `reconcile`, and then that of each of its rolls.
    pub(crate) fn write_series(self, title: &str, total: &Report, rolls: &[(Plan, Report)]) {
        let summary = &total.summary;
        let mut text = format!("## {}: {}\n\n", escape(title), total.outcome());
        let took = show(Duration::from_secs_f64(summary.seconds));
        text += &format!("{} instance(s) replaced in {took}.\n", summary.replaced);
        text += &section("Error", summary.error.iter().flat_map(|error| error.lines()));
        text += &section("Notes", &summary.notes);
        text.extend(rolls.iter().map(|(plan, report)| format!("\n{}", render(plan, Some(report)))));
        self.finish(&text);
    }

    /// The exit code is the roll's, so a failure here is only a warning.
    fn finish(mut self, text: &str) {
        if let Err(error) = self.file.write_all(text.as_bytes()) {
            terminal::say(&format!("Warning: could not write the summary {}: {error}", self.path.display()));
        }
    }
}

fn render(plan: &Plan, report: Option<&Report>) -> String {
    let outcome = report.map_or("plan", Report::outcome);
    let mut text = format!("## Rolling update of {}: {outcome}\n\n", escape(&plan.cluster));
    let Some(report) = report else {
        let blockers =
            plan.blockers().into_iter().map(|it| format!("{} {}: {}", it.kind.name(), it.name, it.message));
        text += &format!("{} instance(s) would be replaced. Nothing was changed.\n", plan.to_replace());
        return text + &section("Blockers", blockers) + &changes(plan);
    };
    let summary = &report.summary;
    let took = show(Duration::from_secs_f64(summary.seconds));
    text +=
        &format!("{} instance(s) replaced in {took}, and {} left.\n", summary.replaced, summary.remaining);
    text += &section("Error", summary.error.iter().flat_map(|error| error.lines()));
    text += &changes(plan);
    if !report.replacements.is_empty() {
        text += "\n### Nodes\n\n| Group | Old | New | The old one is |\n|---|---|---|---|\n";
    }
    for replacement in &report.replacements {
        let old = &replacement.old;
        let new = replacement.new_subject().as_ref().map_or("unknown".into(), Subject::to_string);
        let fate = if report.left.iter().any(|it| it.instance == old.instance) {
            "still running"
        } else {
            "terminated"
        };
        let cells = [old.group.as_str(), &old.to_string(), &new, fate].map(escape);
        text += &format!("| {} |\n", cells.join(" | "));
    }
    text += &section("What is left", report.left.iter().map(|it| format!("{}: {it}", it.group)));
    text + &section("Notes", &summary.notes)
}

/// Why each group's instances are selected. Most have the same reasons.
fn changes(plan: &Plan) -> String {
    let of_groups = plan.groups.iter().flat_map(|group| {
        let reasons: BTreeSet<_> = group.selected().map(|instance| instance.reasons.join("; ")).collect();
        reasons.into_iter().map(|reasons| format!("{}: {reasons}", group.name))
    });
    section("What changed", of_groups)
}

/// A heading and a list, or nothing if there are no lines.
fn section(title: &str, lines: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let items: String = lines.into_iter().map(|line| format!("- {}\n", escape(line.as_ref()))).collect();
    if items.is_empty() { items } else { format!("\n### {title}\n\n{items}") }
}
