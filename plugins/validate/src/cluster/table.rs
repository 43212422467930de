//! Prints a report as kOps' tables. Our warnings and skipped checks come before the failures.

use kops_cli::table;
use kops_health::Report;
use kops_model::spec::InstanceGroup;

pub(super) fn render(cluster: &str, groups: &[InstanceGroup], report: &Report) -> String {
    let size = |size: Option<u32>| size.map_or("-".into(), |size| size.to_string());
    let groups = groups.iter().map(|group| {
        let spec = &group.spec;
        let machine = spec.machine_type.clone().unwrap_or_default();
        vec![
            group.name.to_string(),
            spec.role.to_string(),
            machine,
            size(spec.min_size),
            size(spec.max_size),
            spec.subnets.join(","),
        ]
    });
    let nodes = report.nodes.iter().map(|node| {
        let warm = if node.warm { " (warm)" } else { "" };
        vec![node.name.to_string(), node.role.to_owned(), format!("{}{warm}", node.status)]
    });
    let warnings = report
        .warnings
        .iter()
        .map(|warning| vec![warning.kind.to_owned(), warning.name.clone(), warning.message.clone()]);
    let failures = report
        .failures
        .iter()
        .map(|failure| vec![failure.kind.to_owned(), failure.name.clone(), failure.summary()]);
    let verdict = if report.failures.is_empty() {
        format!("Your cluster {cluster} is ready")
    } else {
        "Validation Failed".into()
    };
    [
        format!("Validating cluster {cluster}\n\nINSTANCE GROUPS\n"),
        table::render(&["NAME", "ROLE", "MACHINETYPE", "MIN", "MAX", "SUBNETS"], groups),
        "\nNODE STATUS\n".into(),
        table::render(&["NAME", "ROLE", "READY"], nodes),
        table::section("WARNINGS", &["KIND", "NAME", "MESSAGE"], warnings),
        table::skipped(&report.skipped),
        table::section("VALIDATION ERRORS", &["KIND", "NAME", "MESSAGE"], failures),
        format!("\n{verdict}\n"),
    ]
    .concat()
}
