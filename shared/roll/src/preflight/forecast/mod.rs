//! Foresees what a roll will change, and which pods and data cannot move.
//!
//! The only blocker is for data that is sure to be lost. Where a pod can go depends on controllers that we do
//! not see, so that is a warning. A read that fails is listed as skipped, except that a run does not start
//! while the volumes cannot be read for a passing reason.

mod budgets;
mod local_volumes;
mod machines;
mod pinned;
mod places;
mod pods;
mod room;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, fmt::Display};

use kops_model::{
    GroupName, Skipped,
    scheduling::{BoundVolume, Scheduling},
    snapshot::Snapshot,
    spec::GroupDetails,
};
use kops_provider::{Depth, LaunchQuery};

use self::{places::Places, pods::Pods};
use super::{or_skip, warnings::drained_nodes};
use crate::{
    blocker::{Blocker, Kind},
    clients::{Clients, Cluster},
    plan::{Plan, Warning},
};

/// The further fields of the groups' specs. A group that has no stored spec is absent.
type Details = BTreeMap<GroupName, GroupDetails>;

/// What the forecast adds to a plan.
#[derive(Default)]
pub(super) struct Forecast {
    pub(super) blockers: Vec<Blocker>,
    pub(super) warnings: Vec<Warning>,
    pub(super) skipped: Vec<Skipped>,
}

impl Forecast {
    fn warn(&mut self, kind: &'static str, name: &dyn Display, message: String) {
        self.warnings.push(Warning { kind, name: name.to_string(), message });
    }

    /// Keeps the first of the warnings that have one kind and name, such as those for a workload's replicas.
    fn drop_repeats(&mut self) {
        self.warnings.sort();
        self.warnings.dedup_by(|a, b| a.kind == b.kind && a.name == b.name);
    }
}

pub(super) async fn make(
    clients: Clients<'_, impl Cluster>,
    plan: &mut Plan,
    snapshot: &Snapshot,
    depth: Depth,
) -> Forecast {
    let details = clients.store.group_details();
    // An abort launches nothing, so only its drains matter.
    let launches_any = !plan.policy.is_abort();
    let groups =
        plan.groups.iter().filter(|_| launches_any).filter_map(|planned| snapshot.group(&planned.name));
    let queries: Vec<_> = groups.map(|group| LaunchQuery::new(group, details.get(group.name()))).collect();
    // There are no Nodes with `--cloudonly`, so Kubernetes is then left alone.
    let drains = !drained_nodes(plan, snapshot).is_empty();
    let (launches, edits, scheduling, volumes) = futures::join!(
        async {
            if launches_any { Some(clients.cloud.compare_launches(&queries, depth).await) } else { None }
        },
        async { if launches_any { clients.store.unapplied_edits().await } else { Ok(None) } },
        async { if drains { clients.kube.scheduling().await } else { Ok(None) } },
        async { if drains { clients.kube.bound_volumes().await } else { Ok(None) } },
    );

    let mut forecast = Forecast::default();
    let faults = [scheduling.as_ref().err(), volumes.as_ref().err()];
    if let Some(fault) =
        faults.into_iter().flatten().find(|fault| fault.may_pass() && depth == Depth::Complete)
    {
        let message = format!(
            "data may be on the nodes, and we {fault}; try again, or pass --ignore-blocker local-volume"
        );
        forecast.blockers.push(Blocker::new(Kind::LocalVolume, "persistent volumes", message));
    }
    let skipped = &mut forecast.skipped;
    let edits = or_skip(edits, "unapplied edits of the cluster", skipped).flatten();
    let scheduling = or_skip(scheduling, "where pods can go", skipped).flatten().unwrap_or_default();
    let volumes = or_skip(volumes, "persistent volumes", skipped).flatten().unwrap_or_default();
    if let Some(launches) = launches {
        machines::add_differences(plan, &launches);
        machines::warn_of_unapplied_specs(plan, snapshot, edits, &launches, &mut forecast);
        forecast.skipped.extend(launches.skipped);
    }
    if drains {
        foresee_drains(plan, snapshot, &details, &scheduling, &volumes, &mut forecast);
    }
    forecast
}

fn foresee_drains(
    plan: &Plan,
    snapshot: &Snapshot,
    details: &Details,
    scheduling: &Scheduling,
    volumes: &[BoundVolume],
    forecast: &mut Forecast,
) {
    let (places, pods) = (Places::new(plan, snapshot, details), Pods::new(plan, scheduling, volumes));
    let lost_claims = local_volumes::find(&places, &pods, volumes, forecast);
    let mut moving = pods.moving_off(&places.drained);
    // Each pod gets the first of these findings that applies to it, since that explains the others.
    moving.retain(|pod| !pod.needs.claims.iter().any(|claim| lost_claims.contains(claim.as_str())));
    pinned::remove_and_warn(&places, &mut moving, forecast);
    let stranded = room::find_stranded(&places, scheduling, &moving, forecast);
    budgets::warn_of_shut_budgets(plan, snapshot, forecast);
    budgets::warn_of_stranded_pods(snapshot, &stranded, forecast);
    forecast.drop_repeats();
}
