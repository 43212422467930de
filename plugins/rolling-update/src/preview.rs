//! The plan for people: kOps' table first, then the detail, and kOps' closing line.

use kops_cli::table;
use kops_roll::{
    Plan,
    blocker::Kind,
    plan::{GroupPlan, Warning},
};

/// The most warnings of one kind that the table lists.
const WARNINGS_PER_KIND: usize = 10;

pub(crate) fn render(plan: &Plan, yes: bool) -> String {
    let abort = plan.policy.selection.abort;
    let closing = match (plan.has_work(), yes) {
        (false, _) if abort => "\nNo roll to abort.\n",
        (false, _) => "\nNo rolling-update required.\n",
        (true, false) if abort => "\nMust specify --yes to abort.\n",
        (true, false) => "\nMust specify --yes to rolling-update.\n",
        (true, true) => "\n",
    };
    tables(plan) + closing + if yes { "" } else { refusal(plan) }
}

/// The plan without a closing line.
pub(crate) fn tables(plan: &Plan) -> String {
    let columns = ["NAME", "STATUS", "NEEDUPDATE", "READY", "MIN", "TARGET", "MAX", "NODES"];
    let columns = &columns[..columns.len() - usize::from(plan.policy.cloud_only)];
    let instances = plan.groups.iter().flat_map(|group| {
        group.selected().map(|instance| {
            let node = instance.node.as_ref().map_or("-".into(), ToString::to_string);
            vec![group.name.to_string(), instance.id.to_string(), node, instance.reasons.join("; ")]
        })
    });
    let blockers = plan.blockers().into_iter().map(|b| vec![b.kind.name().to_owned(), b.name, b.message]);
    [
        table::render(columns, plan.groups.iter().map(|group| group_row(group)[..columns.len()].to_vec())),
        table::section("INSTANCES", &["GROUP", "INSTANCE", "NODE", "REASON"], instances),
        shape(plan),
        warnings(&plan.warnings),
        table::skipped(&plan.skipped),
        table::section("BLOCKERS", &["KIND", "NAME", "MESSAGE"], blockers),
    ]
    .concat()
}

/// What `--yes` would make of the plan's blockers. It follows kOps' closing line, which scripts match whole.
pub(crate) fn refusal(plan: &Plan) -> &'static str {
    let kinds: Vec<_> = plan.binding_blockers().iter().map(|blocker| blocker.kind).collect();
    match kinds[..] {
        _ if !plan.has_work() => "",
        [] => "",
        [Kind::Running] => "But --yes will refuse while the other roll runs.\n",
        _ => "But --yes will refuse, because of the blockers above.\n",
    }
}

fn group_row(group: &GroupPlan) -> Vec<String> {
    let outdated = group.instances.iter().filter(|instance| instance.needs_update).count();
    let nodes = group.instances.iter().filter(|instance| instance.node.is_some()).count();
    let status = if outdated > 0 { "NeedsUpdate" } else { "Ready" };
    let counts = [outdated, group.instances.len() - outdated, group.min, group.target, group.max, nodes];
    [group.name.to_string(), status.into()].into_iter().chain(counts.map(|count| count.to_string())).collect()
}

fn shape(plan: &Plan) -> String {
    let mut text = String::new();
    if !plan.shape.waves.is_empty() {
        text += "\nORDER\n";
        for (number, wave) in plan.shape.waves.iter().enumerate() {
            let names: Vec<_> = wave.iter().map(|group| group.as_str()).collect();
            text += &format!("{}. {}\n", number + 1, names.join(", "));
        }
        let (extra, draining) = (plan.shape.most_extra_instances, plan.shape.most_draining);
        text += &format!("At most {extra} extra instance(s) and {draining} node(s) draining at once.\n");
    }
    if !plan.marked.is_empty() {
        text += &format!("\n{} node(s) bear the marks of an unfinished roll.\n", plan.marked.len());
    } else if plan.has_work() && plan.shape.waves.is_empty() && plan.earlier().is_some() {
        text += "\nAn earlier roll did not see its last replacements become ready.\n";
    }
    text
}

fn warnings(warnings: &[Warning]) -> String {
    let (add_ons, warnings): (Vec<_>, Vec<_>) =
        warnings.iter().partition(|warning| warning.is_about_add_on());
    let kinds = || warnings.chunk_by(|a, b| a.kind == b.kind);
    let shown = kinds().flat_map(|kind| kind.iter().take(WARNINGS_PER_KIND));
    let rows =
        shown.map(|warning| vec![warning.kind.to_owned(), warning.name.clone(), warning.message.clone()]);
    let text = table::section("WARNINGS", &["KIND", "NAME", "MESSAGE"], rows.chain(add_ons_row(&add_ons)));
    match kinds().map(|kind| kind.len().saturating_sub(WARNINGS_PER_KIND)).sum::<usize>() {
        0 => text,
        more => format!("{text}... and {more} more, which -o json lists.\n"),
    }
}

/// One row in place of the warnings about kOps' add-ons, which would bury those that someone can act on.
fn add_ons_row(warnings: &[&Warning]) -> Option<Vec<String>> {
    let mut kinds: Vec<_> = warnings.iter().map(|warning| warning.kind).collect();
    kinds.dedup();
    let message = format!(
        "kOps' add-ons restart as they move, which needs no action; -o json lists {} warning(s): {}",
        warnings.len(),
        kinds.join(", ")
    );
    (!warnings.is_empty()).then(|| vec!["add-ons".into(), "-".into(), message])
}
