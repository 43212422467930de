//! The plan of a rollback, for people.

use kops_cli::table;
use kops_model::NodeName;
use kops_roll::{Plan, blocker::Kind};

use crate::closing::how_to_revert;

pub(crate) fn render(plan: &Plan, yes: bool) -> String {
    let blockers = plan.blockers();
    if !plan.has_work() && blockers.is_empty() {
        return match plan.earlier() {
            None => {
                "No unfinished roll to take back. To undo a finished one, revert the spec and roll again.\n"
                    .into()
            }
            Some(_) => {
                format!("The roll has left no old node to go back to.\n{}\n", how_to_revert(&plan.cluster))
            }
        };
    }
    let node = |node: &Option<NodeName>| node.as_ref().map_or("-".into(), ToString::to_string);
    let old = plan.restored().iter().map(|old| {
        vec![
            old.group.to_string(),
            old.instance.to_string(),
            node(&old.node),
            "old: back into service".into(),
        ]
    });
    let new = plan.groups.iter().flat_map(|group| {
        group.selected().map(|new| {
            let step = if new.node.is_some() {
                "new: cordon and drain, if there is room"
            } else {
                "new: has not joined"
            };
            vec![group.name.to_string(), new.id.to_string(), node(&new.node), step.into()]
        })
    });
    let warnings = plan.warnings.iter().filter(|it| !it.is_about_add_on());
    let warnings = warnings.map(|it| vec![it.kind.to_owned(), it.name.clone(), it.message.clone()]);
    let (running, binding): (Vec<_>, Vec<_>) = blockers.into_iter().partition(|it| it.kind == Kind::Running);
    let closing = match (yes, running.first(), binding.is_empty()) {
        (true, ..) => "\n".into(),
        (false, _, false) => "\n--yes will refuse, because of the blockers above.\n".into(),
        (false, Some(running), true) => {
            format!(
                "\n{} is rolling now, and is ended first.\nMust specify --yes to roll back.\n",
                running.name
            )
        }
        (false, None, true) => "\nMust specify --yes to roll back.\n".into(),
    };
    [
        table::render(&["GROUP", "INSTANCE", "NODE", "STEP"], old.chain(new)),
        "\nNo instance is launched or terminated.\n".into(),
        table::section("WARNINGS", &["KIND", "NAME", "MESSAGE"], warnings),
        table::skipped(&plan.skipped),
        table::section(
            "BLOCKERS",
            &["KIND", "NAME", "MESSAGE"],
            binding.into_iter().map(|it| vec![it.kind.name().to_owned(), it.name, it.message]),
        ),
        closing,
    ]
    .concat()
}
