//! Says how the new machines differ from the old ones, and from what the specs ask for.

use kops_model::{
    snapshot::{Group, Snapshot},
    spec::UnappliedEdits,
};
use kops_provider::LaunchComparison;

use super::Forecast;
use crate::plan::Plan;

const KIND: &str = "not-applied";
/// The most fields of the cluster's spec that a warning names.
const MAX_FIELDS: usize = 5;

/// Adds to each outdated instance's reasons what its replacement will have instead.
pub(super) fn add_differences(plan: &mut Plan, launches: &LaunchComparison) {
    for instance in plan.groups.iter_mut().flat_map(|group| &mut group.instances) {
        match launches.from_instances.get(&instance.id).map(Vec::as_slice) {
            Some([]) => instance.reasons.push("nothing differs between the two versions".into()),
            Some(differences) => instance.reasons.extend_from_slice(differences),
            None => {}
        }
    }
}

pub(super) fn warn_of_unapplied_specs(
    plan: &Plan,
    snapshot: &Snapshot,
    edits: Option<UnappliedEdits>,
    launches: &LaunchComparison,
    forecast: &mut Forecast,
) {
    let message = |differences: &[String]| {
        let what =
            if differences.is_empty() { String::new() } else { format!(" ({})", differences.join(", ")) };
        format!("its spec is not applied{what}; run `kops update cluster --yes` first")
    };
    if let Some(edits) = edits {
        let mut fields: Vec<_> = edits.fields.iter().take(MAX_FIELDS).cloned().collect();
        if edits.fields.len() > MAX_FIELDS {
            fields.push(format!("{} more", edits.fields.len() - MAX_FIELDS));
        }
        forecast.warn(KIND, &plan.cluster, message(&fields));
    }
    for group in plan.groups.iter().filter_map(|planned| snapshot.group(&planned.name)) {
        let mut differences = launches.from_specs.get(group.name()).cloned().unwrap_or_default();
        differences.extend(size_differences(group));
        if !differences.is_empty() {
            forecast.warn(KIND, group.name(), message(&differences));
        }
    }
}

fn size_differences(group: &Group) -> Vec<String> {
    let (Some(pool), spec) = (&group.pool, &group.spec.spec) else { return Vec::new() };
    let mut found = Vec::new();
    for (field, actual, wanted) in
        [("minSize", pool.min, spec.min_size), ("maxSize", pool.max, spec.max_size)]
    {
        if let Some(wanted) = wanted.filter(|wanted| *wanted as usize != actual) {
            found.push(format!("{field} {actual} -> {wanted}"));
        }
    }
    found
}
