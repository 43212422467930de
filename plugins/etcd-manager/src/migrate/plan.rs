//! The migration's plan: what each group needs, what would change, and whether the migration may start.

use futures::future::try_join_all;
use kops_etcd::{
    manifest::{Layout, Manifest, Refusal},
    member_health,
    needs::{self, Check, Host, Status},
    stored::{StoredGroup, StoredManifest},
};
use kops_model::{
    Fault, FaultKind, GroupName, InstanceId,
    snapshot::{Group, Instance},
    spec::EtcdCluster,
    version::{CONTAINERD_FOR_IMAGE_VOLUMES, Version},
};
use serde::Serialize;

use super::{cluster::Cluster, diff::masked_diff, saved::ManifestRecord, stranded};
use crate::reading::{MemberHealth, Reading};

const APPLY_PENDING: &str =
    "run `kops update cluster --yes` and `kubectl kops-rolling-update --role control-plane --yes`";

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Plan {
    pub(super) cluster: String,
    /// Whether every check is met.
    pub(super) ready: bool,
    /// The checks of the cluster as a whole.
    pub(super) checks: Vec<Check>,
    pub(super) groups: Vec<GroupPlan>,
    /// What the next `kops update cluster` will do to the manifests.
    pub(super) next_update: String,
}

/// How far a group or one of its manifests has got, as the store and the node show it when a run starts.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Stage {
    ToMigrate,
    /// An earlier run wrote its manifests, and did not see etcd serve from them.
    Begun,
    Done,
}

#[derive(Serialize)]
pub(super) struct GroupPlan {
    pub(super) name: GroupName,
    pub(super) stage: Stage,
    /// The instance that must go for the group to load the migrated manifests. `None` if the group has no
    /// instance, or if the one that it has needs no replacing, as when an earlier run has replaced it.
    #[serde(rename = "instance")]
    pub(super) instance_to_replace: Option<InstanceId>,
    pub(super) checks: Vec<Check>,
    /// Empty if kOps itself wrote the image volumes, and only the node is still to be replaced.
    pub(super) manifests: Vec<Change>,
}

#[derive(Serialize)]
pub(super) struct Change {
    pub(super) url: String,
    pub(super) diff: String,
    #[serde(skip)]
    pub(super) record: ManifestRecord,
}

impl Plan {
    pub(super) fn has_work(&self) -> bool {
        self.groups.iter().any(|group| group.stage != Stage::Done)
    }

    pub(super) fn group(&self, name: &GroupName) -> Option<&GroupPlan> {
        self.groups.iter().find(|group| group.name == *name)
    }

    pub(super) fn failed_checks(&self) -> impl Iterator<Item = &Check> {
        self.checks
            .iter()
            .chain(self.groups.iter().flat_map(|group| &group.checks))
            .filter(|check| check.status != Status::Met)
    }
}

impl GroupPlan {
    /// A record for each manifest that changes. It is in the store already only if an earlier run wrote
    /// that manifest. The others are saved just before the group's manifests are written.
    pub(super) fn records(&self) -> impl Iterator<Item = &ManifestRecord> {
        self.manifests.iter().map(|change| &change.record)
    }
}

/// A check that is not met, with its remedy, in one line.
pub(super) fn explain(check: &Check) -> String {
    let remedy = check.remedy.as_deref().unwrap_or_default();
    format!("{} of {}: {}; {remedy}", check.need, check.of, check.found)
}

pub(super) async fn make_plan(cluster: &impl Cluster, allow_downtime: bool) -> Result<Plan, Fault> {
    let read_saved = async { cluster.read_saved().await?.into_iter().collect::<Result<Vec<_>, _>>() };
    let (reading, saved) = futures::try_join!(cluster.read(), read_saved)?;
    if let Some(fault) = reading.errors.first() {
        let cause = format!(
            "{}; if a migrated node is the cause, `migrate --rollback` needs only the state store",
            fault.cause
        );
        return Err(Fault { cause, ..fault.clone() });
    }
    let plans = reading.stored.groups.iter().map(|stored| plan_group(cluster, &reading, stored, &saved));
    let groups = try_join_all(plans).await?;
    let mut plan = Plan {
        cluster: reading.snapshot.specs.cluster.name.clone(),
        ready: false,
        checks: Vec::new(),
        groups,
        next_update: next_update(&reading),
    };
    if plan.has_work() {
        let resuming = plan.groups.iter().any(|group| group.stage == Stage::Begun);
        for etcd in &reading.snapshot.specs.cluster.spec.etcd_clusters {
            plan.checks.extend(etcd_checks(&reading, etcd, resuming, allow_downtime));
        }
    }
    add_member_checks(&mut plan, &reading, &saved);
    plan.ready = plan.failed_checks().count() == 0;
    Ok(plan)
}

fn etcd_checks(reading: &Reading, etcd: &EtcdCluster, resuming: bool, allow_downtime: bool) -> [Check; 3] {
    let (of, members) = (format!("etcd {}", etcd.name), etcd.etcd_members.len());
    let backups = reading.stored.backups.get(&etcd.name).cloned().unwrap_or_default();
    let stale = backups.why_stale(reading.stored.backup_interval(&etcd.name), reading.snapshot.taken);
    // With fewer than three members, backups pause while one is away. That must not keep a begun group
    // from being finished.
    let fresh_enough = stale.is_none() || (resuming && members < 3);
    [
        Check::new(
            "members",
            &of,
            Some(members >= 3 || allow_downtime),
            members.to_string(),
            "with fewer than three, each replacement takes the API down; pass --allow-downtime",
        ),
        Check::new(
            "fresh backup",
            &of,
            Some(fresh_enough),
            stale.unwrap_or("yes".into()),
            "find out from the etcd-manager leader's log why backups have stopped",
        ),
        Check::new(
            "no pending restore",
            &of,
            Some(!backups.pending_restore),
            if backups.pending_restore { "one is pending" } else { "none" },
            "let the restore finish, or cancel it; `kubectl kops-etcd-manager status` names its file",
        ),
    ]
}

/// Every member must serve, except that of a begun group, whose node may still be booting.
fn add_member_checks(plan: &mut Plan, reading: &Reading, saved: &[ManifestRecord]) {
    for group in plan.groups.iter().filter(|group| group.stage != Stage::Begun) {
        let (met, found) = match reading.health(&group.name) {
            MemberHealth::Serving => (Some(true), "serving".into()),
            MemberHealth::Down(why) => (Some(false), why.to_string()),
            // Only a failed read gives this, and `make_plan` has returned that as an error by now.
            MemberHealth::Unknown => (None, "unknown".into()),
        };
        let of = reading.pods_of(&group.name).next().map_or(group.name.as_str(), |pod| pod.node.as_str());
        if was_restored(group, saved) && stranded::is_stranded(reading, &group.name) == Some(true) {
            let remedy = stranded::remedy(&plan.cluster, &group.name);
            // A refusal names only the first check that fails, and this one is the most urgent.
            plan.checks.insert(0, Check::new("member serves", of, met, found, remedy));
        } else {
            plan.checks.push(Check::new(
                "member serves",
                of,
                met,
                found,
                "mend or replace that member first",
            ));
        }
    }
}

/// Whether an earlier run saved one of the group's current manifests and never verified its migration.
fn was_restored(group: &GroupPlan, saved: &[ManifestRecord]) -> bool {
    group.records().any(|current| {
        saved.iter().any(|old| !old.verified && old.url == current.url && old.original == current.original)
    })
}

async fn plan_group(
    cluster: &impl Cluster,
    reading: &Reading,
    stored: &StoredGroup,
    saved: &[ManifestRecord],
) -> Result<GroupPlan, Fault> {
    let name = &stored.name;
    let mut plan = GroupPlan {
        name: name.clone(),
        stage: Stage::ToMigrate,
        instance_to_replace: None,
        checks: Vec::new(),
        manifests: Vec::new(),
    };
    let Some(group) = reading.snapshot.group(name).filter(|group| group.pool.is_some()) else {
        plan.checks.push(Check::new("cloud group", name.as_str(), Some(false), "missing", APPLY_PENDING));
        return Ok(plan);
    };
    let mut stages = Vec::new();
    for etcd in member_health::clusters_of(&reading.snapshot, group) {
        stages.push(add_manifest(&mut plan, reading, stored, etcd, saved));
    }
    let needs_new_node = stages.contains(&Stage::ToMigrate) || reading.runs_old_layout(name);
    plan.stage = if stages.contains(&Stage::Begun) {
        Stage::Begun
    } else if needs_new_node {
        Stage::ToMigrate
    } else {
        Stage::Done
    };
    let instance = group.attached().next();
    if let Some(instance) = instance {
        if needs_new_node {
            plan.instance_to_replace = Some(instance.id.clone());
        }
        // A begun group's new instance may still be booting. What counts is whether etcd comes up on it.
        if needs_new_node || plan.stage != Stage::Begun {
            plan.checks.extend(live_node_checks(instance, stored));
        }
    }
    plan.checks.extend(Host::next_in(group, stored.config.as_ref()).checks(&format!("next in {name}")));
    if plan.stage != Stage::Done {
        plan.checks.push(pending_update_check(cluster, group, stored, instance).await?);
    }
    for change in &plan.manifests {
        if let Some(acl) = cluster.unreadable_acl(&change.url).await? {
            plan.checks.push(Check::new("ACL", name.as_str(), None, acl.fault.to_string(), acl.remedy));
        }
    }
    Ok(plan)
}

/// Adds the checks and the change of the group's manifest for the etcd cluster `etcd`, and returns that
/// manifest's stage. One that cannot be read counts as `ToMigrate`.
fn add_manifest(
    plan: &mut GroupPlan,
    reading: &Reading,
    stored: &StoredGroup,
    etcd: &str,
    saved: &[ManifestRecord],
) -> Stage {
    let of = format!("{etcd} on {}", plan.name);
    let found = match stored.manifests.iter().find(|file| file.etcd == etcd) {
        Some(file) => find_change(reading, file, &plan.name, saved).map_err(|refusal| refusal.to_string()),
        None => Err("it is not in the store".to_owned()),
    };
    let (manifest, change) = match found {
        Ok(found) => found,
        Err(why) => {
            let remedy = format!("upgrade with kOps: {APPLY_PENDING}");
            plan.checks.push(Check::new("manifest", &of, Some(false), why, remedy));
            return Stage::ToMigrate;
        }
    };
    plan.checks.extend(manifest_checks(reading, &plan.name, etcd, manifest, &of));
    let Some(change) = change else { return Stage::Done };
    let diff = masked_diff(&change.original, &change.migrated, manifest);
    plan.manifests.push(Change { url: change.url.clone(), diff, record: change });
    match manifest.layout {
        Layout::ImageVolumes => Stage::Begun,
        Layout::Bundled | Layout::InitContainers => Stage::ToMigrate,
    }
}

/// The parsed manifest, with the change that is to be made to it or the unverified change that made it.
fn find_change<'a>(
    reading: &Reading,
    file: &'a StoredManifest,
    group: &GroupName,
    saved: &[ManifestRecord],
) -> Result<(&'a Manifest, Option<ManifestRecord>), Refusal> {
    let manifest = file.parsed.as_ref().map_err(Clone::clone)?;
    let change = match manifest.layout {
        Layout::ImageVolumes => saved
            .iter()
            .find(|saved| saved.url == file.url && saved.migrated == file.text && !saved.verified)
            .cloned(),
        Layout::Bundled | Layout::InitContainers => Some(ManifestRecord::new(
            group.clone(),
            file.url.clone(),
            file.text.clone(),
            manifest.to_image_volumes()?,
            reading.snapshot.taken,
        )),
    };
    Ok((manifest, change))
}

fn manifest_checks(
    reading: &Reading,
    group: &GroupName,
    etcd: &str,
    manifest: &Manifest,
    of: &str,
) -> Vec<Check> {
    let spec = reading.snapshot.specs.cluster.spec.etcd_clusters.iter().find(|spec| spec.name == etcd);
    let backups = reading.stored.backups.get(etcd).cloned().unwrap_or_default();
    let mut checks = vec![needs::manager(manifest, of)];
    checks.extend(needs::binaries(manifest, of, &backups, spec.and_then(|spec| spec.version.as_deref())));
    if manifest.layout == Layout::InitContainers {
        let pulled = reading.pod(group, etcd).map(|pod| &pod.images[..]).unwrap_or_default();
        let (met, found) = match manifest.binaries.iter().find(|binary| !pulled.contains(&binary.image)) {
            Some(binary) => (None, format!("the live pod has not run {}", binary.image)),
            None => (Some(true), "the live pod ran them all".into()),
        };
        let remedy = format!(
            "have the node run the stored manifest first: `kubectl kops-rolling-update --instance-group {group} --force --yes`"
        );
        checks.push(Check::new("images pullable", of, met, found, remedy));
    }
    checks
}

fn live_node_checks(instance: &Instance, stored: &StoredGroup) -> [Check; 3] {
    match &instance.node {
        Some(node) => Host::live(node, stored.config.as_ref()).checks(&format!("node {}", node.name)),
        None => Host::default().checks(&format!("node {}", instance.id)),
    }
}

/// A node refuses to boot unless its user data names the hash of the stored configuration. And replacing
/// an outdated instance would change more than its manifests.
async fn pending_update_check(
    cluster: &impl Cluster,
    group: &Group,
    stored: &StoredGroup,
    instance: Option<&Instance>,
) -> Result<Check, Fault> {
    let check = |met, found: &str, remedy| {
        Ok(Check::new("no pending update", group.name().as_str(), met, found, remedy))
    };
    if instance.is_some_and(|instance| instance.is_outdated()) {
        return check(Some(false), "its instance is outdated", APPLY_PENDING);
    }
    let source = cluster.user_data_source().await?;
    let no_config = format!("it has no nodeupconfig.yaml or no {}", source.noun);
    let Some(config) = &stored.config else { return check(None, &no_config, APPLY_PENDING) };
    match cluster.user_data(group).await {
        Ok(Some(user_data)) if user_data.contains(&config.hash) => check(Some(true), "none", APPLY_PENDING),
        Ok(Some(_)) => {
            check(Some(false), "its user data does not match its nodeupconfig.yaml", APPLY_PENDING)
        }
        Ok(None) => check(None, &no_config, APPLY_PENDING),
        Err(fault) if fault.kind == FaultKind::Denied => {
            check(None, &fault.to_string(), source.remedy_if_denied)
        }
        Err(fault) => Err(fault),
    }
}

/// kOps regenerates each manifest at every update, and overwrites any difference.
fn next_update(reading: &Reading) -> String {
    let spec = &reading.snapshot.specs.cluster.spec;
    let version = |text: &Option<String>| text.as_deref().and_then(|text| text.parse::<Version>().ok());
    let spec_allows_image_volumes = version(&spec.kubernetes_version)
        .is_some_and(|kubernetes| kubernetes.minor() >= 33)
        && version(&spec.containerd.version)
            .is_none_or(|containerd| containerd.numbers() >= CONTAINERD_FOR_IMAGE_VOLUMES);
    let Some(kops) = &reading.stored.last_kops else {
        return "kOps 1.37 and later write image volumes; an earlier one may put init containers back."
            .into();
    };
    let effect = match kops.minor() {
        37.. => "writes image volumes, also over a rollback",
        34.. if spec_allows_image_volumes => "writes image volumes itself, also over a rollback",
        34.. => {
            "puts init containers back; nodes get them at their next boot, which is safe. kOps 1.37 writes image volumes for good"
        }
        _ => {
            "puts init containers back. It never shipped image volumes, so prefer to migrate with kOps 1.34 or later"
        }
    };
    format!("With kOps {kops}, the next `kops update cluster` {effect}.")
}
