//! The migration's plan: what each group needs, what would change, and whether it may start.

use std::collections::BTreeSet;

use futures::future::try_join_all;
use kops_etcd::{
    manifest::{Layout, Manifest},
    member,
    needs::{self, Check, Host, Status},
    stored::{StoredGroup, StoredManifest},
};
use kops_model::{
    Fault, FaultKind, Group, GroupName, Instance, InstanceId,
    version::{CONTAINERD_FOR_IMAGE_VOLUMES, Version},
};
use serde::Serialize;

use super::{preview::diff, saved::Saved, unfinished};
use crate::sources::{Sources, View};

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
    pub(super) next_update: String,
}

/// How far a group has got.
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
    /// The instance to replace, unless it is already gone.
    pub(super) instance: Option<InstanceId>,
    pub(super) checks: Vec<Check>,
    pub(super) manifests: Vec<Change>,
}

#[derive(Serialize)]
pub(super) struct Change {
    pub(super) url: String,
    pub(super) diff: String,
    #[serde(skip)]
    pub(super) saved: Saved,
}

impl Plan {
    pub(super) fn has_work(&self) -> bool {
        self.groups.iter().any(|group| group.stage != Stage::Done)
    }

    pub(super) fn failed_checks(&self) -> impl Iterator<Item = &Check> {
        self.checks
            .iter()
            .chain(self.groups.iter().flat_map(|group| &group.checks))
            .filter(|check| check.status != Status::Met)
    }
}

pub(super) async fn make(sources: &Sources, allow_downtime: bool) -> Result<Plan, Fault> {
    let (view, saved) = futures::try_join!(sources.look(), Saved::all(sources))?;
    if let Some(fault) = view.errors.first() {
        let cause = format!(
            "{}; if a migrated node is the cause, `migrate --rollback` needs only the state store",
            fault.cause
        );
        return Err(Fault { cause, ..fault.clone() });
    }
    let groups =
        try_join_all(view.stored.groups.iter().map(|stored| plan_group(sources, &view, stored, &saved)))
            .await?;
    let checks = cluster_checks(&view, &groups, &saved, allow_downtime);
    let mut plan = Plan {
        cluster: sources.specs.cluster.name.clone(),
        ready: false,
        checks,
        groups,
        next_update: next_update(sources, &view),
    };
    plan.ready = plan.failed_checks().count() == 0;
    Ok(plan)
}

fn cluster_checks(view: &View, groups: &[GroupPlan], saved: &[Saved], allow_downtime: bool) -> Vec<Check> {
    let mut checks = Vec::new();
    let has_work = groups.iter().any(|group| group.stage != Stage::Done);
    // Backups may pause while a member is away, and that must not keep a begun group from its end.
    let resuming = groups.iter().any(|group| group.stage == Stage::Begun);
    for etcd in view.snapshot.specs.cluster.spec.etcd_clusters.iter().filter(|_| has_work) {
        let (of, count) = (format!("etcd {}", etcd.name), etcd.etcd_members.len());
        let backups = view.stored.backups.get(&etcd.name).cloned().unwrap_or_default();
        let stale = backups.why_stale(view.stored.backup_interval(&etcd.name), view.snapshot.taken);
        let fresh = stale.is_none() || resuming && count < 3;
        checks.extend([
            Check::new(
                "members",
                &of,
                Some(count >= 3 || allow_downtime),
                count.to_string(),
                "with fewer than three, each replacement takes the API down; pass --allow-downtime",
            ),
            Check::new(
                "fresh backup",
                &of,
                Some(fresh),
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
        ]);
    }
    for group in groups.iter().filter(|group| group.stage != Stage::Begun) {
        let down = view.why_down(&group.name);
        let node =
            view.pods.iter().find(|((name, _), _)| *name == group.name).map(|(_, pod)| pod.node.as_str());
        let (met, found) = (down.as_ref().map(Option::is_none), down.flatten().unwrap_or("serving".into()));
        let of = node.unwrap_or(group.name.as_str());
        if was_undone(group, saved) && unfinished::is_stranded(view, &group.name) == Some(true) {
            let remedy = unfinished::remedy(&view.snapshot.specs.cluster.name, &group.name);
            // A refusal names the first check that fails, and etcd is short of a member until this is done.
            checks.insert(0, Check::new("member serves", of, met, found, remedy));
        } else {
            checks.push(Check::new("member serves", of, met, found, "mend or replace that member first"));
        }
    }
    checks
}

/// Whether the store again has an original that an earlier run saved, and whose migration it never proved.
fn was_undone(group: &GroupPlan, saved: &[Saved]) -> bool {
    group.manifests.iter().any(|change| {
        saved.iter().any(|old| !old.proven && old.url == change.url && old.original == change.saved.original)
    })
}

async fn plan_group(
    sources: &Sources,
    view: &View,
    stored: &StoredGroup,
    saved: &[Saved],
) -> Result<GroupPlan, Fault> {
    let name = &stored.name;
    let mut plan = GroupPlan {
        name: name.clone(),
        stage: Stage::ToMigrate,
        instance: None,
        checks: Vec::new(),
        manifests: Vec::new(),
    };
    let Some(group) = view.snapshot.group(name).filter(|group| group.pool.is_some()) else {
        plan.checks.push(Check::new("cloud group", name.as_str(), Some(false), "missing", APPLY_PENDING));
        return Ok(plan);
    };
    let (mut begun, mut unwritten) = (false, false);
    for etcd in member::clusters_of(&view.snapshot, group) {
        let of = format!("{etcd} on {name}");
        let file = stored.manifests.iter().find(|file| file.etcd == etcd);
        let migrated = file
            .ok_or("it is not in the store".to_owned())
            .and_then(|file| migrate(file, name, saved).map_err(|r| r.to_string()));
        match migrated {
            Ok((manifest, change)) => {
                begun |= change
                    .as_ref()
                    .is_some_and(|saved| manifest.layout == Layout::ImageVolumes && !saved.proven);
                unwritten |= manifest.layout == Layout::InitContainers;
                plan.checks.extend(manifest_checks(view, name, etcd, manifest, &of));
                plan.manifests.extend(change.map(|saved| Change {
                    url: saved.url.clone(),
                    diff: diff(&saved, manifest),
                    saved,
                }));
            }
            Err(why) => {
                unwritten = true;
                plan.checks.push(Check::new(
                    "manifest",
                    &of,
                    Some(false),
                    why,
                    format!("upgrade with kOps: {APPLY_PENDING}"),
                ));
            }
        }
    }
    let instance = group.attached().next();
    let runs_old = view.pods_of(name).any(|pod| pod.layout != Layout::ImageVolumes);
    plan.stage = match () {
        () if begun => Stage::Begun,
        () if unwritten || runs_old => Stage::ToMigrate,
        () => Stage::Done,
    };
    let to_replace = instance.filter(|_| runs_old || unwritten);
    plan.instance = to_replace.map(|instance| instance.id.clone());
    // A begun group's new instance may still be booting. It is judged by whether etcd comes up on it.
    if let Some(instance) = if begun { to_replace } else { instance } {
        let live =
            instance.node.as_ref().map(|node| Host::live(node, stored.config.as_ref())).unwrap_or_default();
        plan.checks.extend(live.checks(&format!(
            "node {}",
            instance.node.as_ref().map_or(instance.id.as_str(), |node| node.name.as_str())
        )));
    }
    plan.checks.extend(Host::next(group, stored.config.as_ref()).checks(&format!("next in {name}")));
    if plan.stage != Stage::Done {
        plan.checks.push(no_pending_update(sources, group, stored, instance).await?);
    }
    for change in &plan.manifests {
        if let Some(acl) = sources.store.unreadable_acl(&change.url).await? {
            plan.checks.push(Check::new("ACL", name.as_str(), None, acl.fault.to_string(), acl.remedy));
        }
    }
    Ok(plan)
}

/// The manifest with its change: a new one, or the saved one that made it. None if it needs no change.
fn migrate<'a>(
    file: &'a StoredManifest,
    group: &GroupName,
    saved: &[Saved],
) -> Result<(&'a Manifest, Option<Saved>), kops_etcd::manifest::Refusal> {
    let manifest = file.parsed.as_ref().map_err(Clone::clone)?;
    let change = match manifest.layout {
        Layout::ImageVolumes => saved
            .iter()
            .find(|saved| saved.url == file.url && saved.migrated == file.text && !saved.proven)
            .cloned(),
        Layout::Bundled | Layout::InitContainers => {
            Some(Saved::new(group.clone(), file.url.clone(), file.text.clone(), manifest.to_image_volumes()?))
        }
    };
    Ok((manifest, change))
}

fn manifest_checks(view: &View, group: &GroupName, etcd: &str, manifest: &Manifest, of: &str) -> Vec<Check> {
    let spec = view.snapshot.specs.cluster.spec.etcd_clusters.iter().find(|spec| spec.name == etcd);
    let backups = view.stored.backups.get(etcd).cloned().unwrap_or_default();
    let mut checks = vec![needs::manager(manifest, of)];
    checks.extend(needs::binaries(manifest, of, &backups, spec.and_then(|spec| spec.version.as_deref())));
    if manifest.layout == Layout::InitContainers {
        let ran: BTreeSet<_> = view
            .pods
            .get(&(group.clone(), etcd.to_owned()))
            .into_iter()
            .flat_map(|pod| &pod.images)
            .collect();
        let untried = manifest.binaries.iter().find(|binary| !ran.contains(&binary.image));
        let found = untried.map_or("the live pod ran them all".into(), |binary| {
            format!("the live pod has not run {}", binary.image)
        });
        let remedy = format!(
            "have the node run the stored manifest first: `kubectl kops-rolling-update --instance-group {group} --force --yes`"
        );
        checks.push(Check::new("images pullable", of, untried.is_none().then_some(true), found, remedy));
    }
    checks
}

/// A node refuses to boot unless its user data names the hash of the stored configuration. An outdated
/// instance would also change more than its manifests when it is replaced.
async fn no_pending_update(
    sources: &Sources,
    group: &Group,
    stored: &StoredGroup,
    instance: Option<&Instance>,
) -> Result<Check, Fault> {
    let check = |met, found: &str| {
        Ok(Check::new("no pending update", group.name().as_str(), met, found, APPLY_PENDING))
    };
    if instance.is_some_and(|instance| instance.is_outdated()) {
        return check(Some(false), "its instance is outdated");
    }
    let (Some(config), Some(launch)) =
        (&stored.config, group.pool.as_ref().and_then(|pool| pool.launch.as_ref()))
    else {
        return check(None, "it has no nodeupconfig.yaml or no launch template");
    };
    match sources.connection.aws().await?.user_data(launch).await {
        Ok(user_data) if user_data.contains(&config.hash) => check(Some(true), "none"),
        Ok(_) => check(Some(false), "its user data does not match its nodeupconfig.yaml"),
        Err(fault) if fault.kind == FaultKind::Denied => Ok(Check::new(
            "no pending update",
            group.name().as_str(),
            None,
            fault.to_string(),
            "allow ec2:DescribeLaunchTemplateVersions",
        )),
        Err(fault) => Err(fault),
    }
}

/// kOps regenerates each manifest at every update, and overwrites any difference.
fn next_update(sources: &Sources, view: &View) -> String {
    let spec = &sources.specs.cluster.spec;
    let version = |text: &Option<String>| text.as_deref().and_then(|text| text.parse::<Version>().ok());
    let suits = version(&spec.kubernetes_version).is_some_and(|kubernetes| kubernetes.minor() >= 33)
        && version(&spec.containerd.version)
            .is_none_or(|containerd| containerd.numbers() >= CONTAINERD_FOR_IMAGE_VOLUMES);
    let Some(kops) = &view.stored.last_kops else {
        return "kOps 1.37 and later write image volumes; an earlier one may put init containers back."
            .into();
    };
    let effect = match kops.minor() {
        37.. => "writes image volumes, also over a rollback",
        34.. if suits => "writes image volumes itself, also over a rollback",
        34.. => {
            "puts init containers back; nodes get them at their next boot, which is safe. kOps 1.37 writes image volumes for good"
        }
        _ => {
            "puts init containers back. It never shipped image volumes, so prefer to migrate with kOps 1.34 or later"
        }
    };
    format!("With kOps {kops}, the next `kops update cluster` {effect}.")
}
