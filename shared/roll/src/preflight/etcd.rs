//! What etcd and its backup stores have to say about a plan: blockers, and which member goes last.

use kops_etcd::{
    restore::QueuedRestore,
    survey::{Member, Survey},
};
use kops_model::{Fault, Role, Skipped, snapshot::Snapshot};
use kops_provider::Depth;

use super::blockers::is_booting;
use crate::{
    blocker::{Blocker, Kind},
    clients::{Clients, Cluster},
    plan::Plan,
};

/// What was read.
pub(super) struct EtcdCheck {
    pub(super) blockers: Vec<Blocker>,
    pub(super) skipped: Vec<Skipped>,
    survey: Survey,
}

/// The members are asked only if one is to be replaced, since that takes a key from the store.
pub(super) async fn check(
    clients: Clients<'_, impl Cluster>,
    plan: &Plan,
    snapshot: &Snapshot,
    depth: Depth,
) -> EtcdCheck {
    let replaces_member = plan.groups_to_replace().any(|group| group.role == Role::ControlPlane);
    let updates_cluster = plan.steering.foreseen.is_some();
    let asks_api = !plan.policy.cloud_only && plan.to_replace() > 0;
    let (restores, lost, survey) = futures::join!(
        async { if replaces_member { clients.store.queued_restores().await } else { Ok(Vec::new()) } },
        async {
            if replaces_member || updates_cluster {
                clients.store.lost_control_files().await
            } else {
                Ok(Vec::new())
            }
        },
        async {
            if asks_api {
                clients.kube.survey_etcd(snapshot, replaces_member).await
            } else {
                Survey::default()
            }
        },
    );
    let (mut blockers, mut skipped) = (Vec::new(), survey.skipped.clone());
    // The replacement would need the store too, so a store that is failing for now blocks the run.
    let blocks = |fault: &Fault| fault.may_pass() && depth == Depth::Complete && !plan.policy.cloud_only;
    match restores {
        Ok(restores) => blockers.extend(restores.iter().map(queued_restore)),
        Err(fault) if blocks(&fault) => blockers.push(unreadable_restores(&fault)),
        Err(fault) => skipped.push(Skipped::new("queued etcd restores", fault)),
    }
    match lost {
        // kOps' update writes the spec again, so its loss blocks only a plain roll.
        Ok(lost) => {
            blockers.extend((lost.iter().filter(|lost| lost.created || !updates_cluster)).map(|lost| {
                Blocker::new(Kind::EtcdControlFiles, format!("etcd {}", lost.etcd), lost.describe())
            }))
        }
        Err(fault) => skipped.push(Skipped::new("etcd's control files", fault)),
    }
    // Only `main` holds what a roll writes.
    let refusals = survey.refusing_writes().into_iter().filter(|finding| finding.etcd == "main");
    blockers.extend(refusals.map(|finding| Blocker::new(Kind::Etcd, "etcd main", finding.message)));
    blockers.extend(hidden_dead_members(plan, snapshot, &survey));
    EtcdCheck { blockers, skipped, survey }
}

/// Members that the API shows to be up, and that are down when asked. Replacing the only one may be the cure.
/// But a run does not ask the members again, so it must replace no other.
fn hidden_dead_members(plan: &Plan, snapshot: &Snapshot, survey: &Survey) -> Vec<Blocker> {
    let is_starting = |member: &Member| {
        let mut instances = snapshot.group(&member.group).into_iter().flat_map(|group| &group.instances);
        instances.any(|instance| !plan.is_selected(instance) && is_booting(plan, snapshot, instance))
    };
    let down: Vec<_> = survey
        .members
        .iter()
        .filter(|member| !is_starting(member))
        .filter_map(|member| Some((member, member.why_down()?)))
        .collect();
    let replaced: Vec<_> =
        plan.groups_to_replace().filter(|it| it.role == Role::ControlPlane).map(|it| &it.name).collect();
    let is_cure = down.iter().all(|(member, _)| replaced == [&member.group]);
    let blockers = down.iter().map(|(member, why)| {
        let message = format!(
            "the member of etcd {} on {} is not serving: {why}; mend it first, or replace it alone with --instance",
            member.etcd, member.node
        );
        Blocker::new(Kind::Etcd, &member.group, message)
    });
    if is_cure { Vec::new() } else { blockers.collect() }
}

impl EtcdCheck {
    /// Puts the leader of `main` last among the control plane's groups. The leader then changes only once, and
    /// each election stops all writes for a moment.
    pub(super) fn order_members(&self, plan: &mut Plan) {
        let leader = self.survey.leader("main").map(|member| &member.group);
        let places: Vec<_> =
            (0..plan.groups.len()).filter(|at| plan.groups[*at].role == Role::ControlPlane).collect();
        let mut ordered: Vec<_> = places.iter().map(|at| plan.groups[*at].clone()).collect();
        ordered.sort_by_key(|group| Some(&group.name) == leader);
        places.into_iter().zip(ordered).for_each(|(at, group)| plan.groups[at] = group);
    }
}

fn queued_restore(restore: &QueuedRestore) -> Blocker {
    let message = format!(
        "a restore of backup {} is queued, and the next etcd leader would rewind the cluster to it; \
         carry it out first, or cancel it with `kubectl kops-etcd-manager restore --cancel`, which deletes {}",
        restore.backup, restore.url
    );
    Blocker::new(Kind::QueuedRestore, format!("etcd {}", restore.etcd), message)
}

fn unreadable_restores(fault: &Fault) -> Blocker {
    let message = format!(
        "a restore may be queued, since we {fault}; try again, or pass --ignore-blocker queued-restore"
    );
    Blocker::new(Kind::QueuedRestore, "etcd", message)
}
