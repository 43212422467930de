//! Reads the launch templates that a plan compares, with as few calls as it can.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::join_all;
use kops_model::Skipped;

use super::{Api, Launch, TemplateVersion, fleet::launch_change_of, scaling_group_of};
use crate::{Depth, LaunchComparison, LaunchQuery};

/// Each template takes a call. A preview of up to this many groups reads them all.
const MAX_PREVIEWED_GROUPS: usize = 8;
/// A larger preview reads only this many groups with outdated instances, so that it stays a handful of calls.
const MAX_SAMPLED_GROUPS: usize = 4;
/// How many templates are read at once.
const CONCURRENT_READS: usize = 8;

const TEMPLATE_CHECK: &str = "launch templates";
const IMAGE_CHECK: &str = "image names";

/// The versions that were read, by the id of their template.
#[derive(Default)]
struct Templates<'a>(BTreeMap<&'a str, Vec<TemplateVersion>>);

impl Templates<'_> {
    fn get(&self, launch: &Launch) -> Option<&TemplateVersion> {
        let Launch::Template { id, version } = launch else { return None };
        self.0.get(id.as_str())?.iter().find(|it| it.number == *version)
    }
}

pub(super) async fn compare(api: &impl Api, groups: &[LaunchQuery<'_>], depth: Depth) -> LaunchComparison {
    let mut found = LaunchComparison::default();
    let mut groups: Vec<_> = groups.iter().filter(|query| !launches_of(query).is_empty()).collect();
    let is_sample = depth == Depth::Preview && groups.len() > MAX_PREVIEWED_GROUPS;
    if is_sample {
        groups.retain(|query| query.group.instances.iter().any(|it| launch_change_of(it).is_some()));
        groups.truncate(MAX_SAMPLED_GROUPS);
        let reason = "with this many groups, all are compared only with --yes; or pass --instance-group";
        found.skipped.push(Skipped::new(TEMPLATE_CHECK, reason));
    }
    let templates = read_templates(api, &groups, &mut found.skipped).await;
    for instance in groups.iter().flat_map(|query| &query.group.instances) {
        if let Some(change) = launch_change_of(instance)
            && let (Some(old), Some(new)) = (templates.get(&change.old), templates.get(&change.new))
        {
            found.from_instances.insert(instance.id.clone(), old.differences_to(new));
        }
    }

    let with_specs: Vec<_> = (groups.iter())
        .filter_map(|query| Some((query.group, query.details?, templates.get(next_launch(query)?)?)))
        .collect();
    let named = with_specs.iter().filter_map(|(group, _, next)| next.image_to_look_up(&group.spec.spec));
    let named = Vec::from_iter(named.collect::<BTreeSet<_>>());
    let mut image_names = BTreeMap::new();
    if !named.is_empty() && !is_sample {
        match api.image_names(&named).await {
            Ok(names) => image_names = names,
            Err(fault) => found.skipped.push(Skipped::new(IMAGE_CHECK, fault)),
        }
    }
    for (group, details, next) in with_specs {
        let differences = next.differences_to_spec(&group.spec.spec, details, &image_names);
        found.from_specs.insert(group.name().clone(), differences);
    }
    found
}

fn next_launch<'a>(query: &LaunchQuery<'a>) -> Option<&'a Launch> {
    scaling_group_of(query.group)?.launch.as_ref()
}

/// The template versions that the comparisons for a group need, as ids and numbers.
fn launches_of<'a>(query: &LaunchQuery<'a>) -> Vec<(&'a str, &'a str)> {
    let changes = query.group.instances.iter().filter_map(launch_change_of);
    let for_spec = query.details.and(next_launch(query));
    let launches = changes.flat_map(|change| [&change.old, &change.new]).chain(for_spec);
    let versions = launches.filter_map(|launch| match launch {
        Launch::Template { id, version } => Some((id.as_str(), version.as_str())),
        Launch::Configuration(_) => None,
    });
    versions.collect()
}

/// Stops after the first batch in which every read fails, since the rest would most likely fail too.
async fn read_templates<'a>(
    api: &impl Api,
    groups: &[&LaunchQuery<'a>],
    skipped: &mut Vec<Skipped>,
) -> Templates<'a> {
    let mut wanted = BTreeMap::<_, Vec<_>>::new();
    for (id, version) in groups.iter().flat_map(|query| launches_of(query)) {
        let versions = wanted.entry(id).or_default();
        if !versions.contains(&version) {
            versions.push(version);
        }
    }
    let mut templates = Templates::default();
    for batch in Vec::from_iter(wanted).chunks(CONCURRENT_READS) {
        let answers = join_all(batch.iter().map(|(id, versions)| api.template_versions(id, versions))).await;
        let have_all_failed = answers.iter().all(Result::is_err);
        for ((id, wanted), answer) in batch.iter().zip(answers) {
            match answer {
                Ok(Some(versions)) => {
                    if let Some(gone) =
                        wanted.iter().find(|it| !versions.iter().any(|read| read.number == **it))
                    {
                        skipped.push(Skipped::new(TEMPLATE_CHECK, format!("{id} has no version {gone}")));
                    }
                    templates.0.insert(id, versions);
                }
                Ok(None) => {}
                Err(fault) => skipped.push(Skipped::new(TEMPLATE_CHECK, fault)),
            }
        }
        if have_all_failed {
            break;
        }
    }
    templates
}
