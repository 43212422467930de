//! Renders the migration's plan as text.

use std::collections::{BTreeMap, BTreeSet};

use kops_cli::{table, terminal::one_line};
use kops_etcd::needs::Status;

use super::plan::{Plan, Stage};

/// Three members have some sixty checks, so the checks that are met with the same result share a row.
fn check_rows(plan: &Plan) -> impl Iterator<Item = Vec<String>> {
    let mut rows = BTreeMap::<_, Vec<_>>::new();
    for check in plan.checks.iter().chain(plan.groups.iter().flat_map(|group| &group.checks)) {
        let own_row = (check.status != Status::Met).then_some(&check.of);
        rows.entry((check.need, check.status, &check.found, own_row)).or_default().push(&check.of);
    }
    rows.into_iter().map(|((need, status, found, _), of)| {
        let of = if let [one] = of[..] { one.clone() } else { format!("{} alike", of.len()) };
        vec![need.into(), format!("{status:?}").to_lowercase(), of, found.clone()]
    })
}

/// The members' manifests mostly change in the same way, so each distinct diff is shown once.
fn diffs(plan: &Plan) -> String {
    let mut text = String::new();
    let mut shown = BTreeSet::new();
    for change in plan.groups.iter().flat_map(|group| &group.manifests) {
        let changed: Vec<_> = change.diff.lines().filter(|line| line.starts_with(['+', '-'])).collect();
        let diff = if shown.insert(changed) { &change.diff } else { "The same changes as above.\n" };
        text += &format!("\n--- {}\n{diff}", one_line(&change.url));
    }
    text
}

/// The plan as it is printed. With `yes` the run follows at once, so the diffs are left out.
pub(super) fn render(plan: &Plan, yes: bool) -> String {
    let groups = plan.groups.iter().map(|group| {
        let stage = match group.stage {
            Stage::ToMigrate => "to migrate",
            Stage::Begun => "begun",
            Stage::Done => "done",
        };
        vec![
            group.name.to_string(),
            stage.into(),
            group.instance_to_replace.as_ref().map_or("-".into(), ToString::to_string),
        ]
    });
    let mut text = table::render(&["GROUP", "STAGE", "REPLACES"], groups)
        + &table::section("CHECKS", &["NEED", "STATUS", "OF", "FOUND"], check_rows(plan));
    if !yes {
        text += &diffs(plan);
    }
    let remedies: BTreeSet<_> =
        plan.failed_checks().filter_map(|check| Some((check.need, check.remedy.as_ref()?))).collect();
    if !remedies.is_empty() {
        text += "\nFIRST\n";
        text.extend(remedies.iter().map(|(need, remedy)| format!("- {need}: {}\n", one_line(remedy))));
    }
    let closing = match (plan.has_work(), plan.ready) {
        (false, true) => "Every member already uses image volumes.\n",
        (false, false) => "The manifests have image volumes, but a need is not met.\n",
        (true, false) => "The cluster is not ready to migrate.\n",
        (true, true) if yes => "Migrating, one node at a time.\n",
        (true, true) => "Must specify --yes to migrate.\n",
    };
    format!("{text}\n{}\n\n{closing}", plan.next_update)
}
