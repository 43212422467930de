//! What on AWS would stop a roll: instance refreshes, termination protection and suspended processes.

use futures::{StreamExt, future::join_all, stream};
use kops_model::{Fault, GroupName, InstanceId, Role, Skipped};

use super::{Api, ScalingGroup, scaling_group_of};
use crate::{Depth, Findings, GroupWork, Obstacle, ObstacleKind};

/// Instance refreshes take one call for each group. A preview of more groups than this skips them, so that
/// it stays a handful of calls on any cluster.
const MAX_PREVIEWED_GROUPS: usize = 6;
/// The same for termination protection, which takes one call for each instance.
const MAX_PREVIEWED_INSTANCES: usize = 20;
/// How many reads of termination protection run at once. EC2 allows an account about 20 a second.
const CONCURRENT_READS: usize = 4;

const REFRESH_CHECK: &str = "instance refreshes";
const PROTECTION_CHECK: &str = "termination protection";

pub(super) async fn find_instance_refreshes(
    api: &impl Api,
    work: &[GroupWork<'_>],
    depth: Depth,
) -> Findings {
    let mut found = Findings::default();
    let groups: Vec<_> = work.iter().map(|work| work.group).filter(|group| group.pool.is_some()).collect();
    if depth == Depth::Preview && groups.len() > MAX_PREVIEWED_GROUPS {
        let reason = "with this many groups, they are checked only with --yes";
        found.skipped.push(Skipped::new(REFRESH_CHECK, reason));
        return found;
    }
    let answers = join_all(groups.iter().map(|group| api.active_refresh(&group.pool_name))).await;
    for (group, answer) in groups.into_iter().zip(answers) {
        match answer {
            Ok(Some(refresh)) => found.obstacles.push(instance_refresh(group.name(), &refresh)),
            Ok(None) => {}
            Err(fault) => found.skipped.push(Skipped::new(REFRESH_CHECK, fault)),
        }
    }
    found
}

pub(crate) fn instance_refresh(group: &GroupName, refresh: &str) -> Obstacle {
    let message = format!("instance refresh {refresh} is replacing its instances; let it end, or cancel it");
    Obstacle::new(ObstacleKind::CompetingUpdate, group, message)
}

pub(super) async fn find(api: &impl Api, work: &[GroupWork<'_>], depth: Depth) -> Findings {
    let mut found = Findings::default();
    let ids: Vec<_> = work.iter().flat_map(|work| &work.selected).map(|instance| &instance.id).collect();
    let mut protection_is_unreadable = false;
    if depth == Depth::Preview && ids.len() > MAX_PREVIEWED_INSTANCES {
        let reason = "with this many instances, it is checked only with --yes";
        found.skipped.push(Skipped::new(PROTECTION_CHECK, reason));
    } else if let Err(fault) = find_protected_instances(api, ids, &mut found.obstacles).await {
        protection_is_unreadable = !fault.may_pass();
        let reason = format!("{fault}; a protected instance then stops the roll when its turn comes");
        found.skipped.push(Skipped::new(PROTECTION_CHECK, reason));
    }
    for work in work {
        if let Some(scaling) = scaling_group_of(work.group) {
            found.obstacles.extend(suspended_processes(scaling, work, protection_is_unreadable));
        }
    }
    found
}

/// Stops at the first fault, since the other reads would most likely fail in the same way.
async fn find_protected_instances(
    api: &impl Api,
    ids: Vec<&InstanceId>,
    obstacles: &mut Vec<Obstacle>,
) -> Result<(), Fault> {
    let reads = stream::iter(ids).map(|id| async move { (id, api.is_protected_from_termination(id).await) });
    let mut answers = reads.buffered(CONCURRENT_READS);
    while let Some((id, is_protected)) = answers.next().await {
        if is_protected? {
            let message = format!(
                "it is protected from termination; select other instances, or run \
                 `aws ec2 modify-instance-attribute --instance-id {id} --no-disable-api-termination`"
            );
            obstacles.push(Obstacle::new(ObstacleKind::TerminationProtection, id, message));
        }
    }
    Ok(())
}

/// The obstacle if `scaling` has suspended a process that the replacements of `work` need.
pub(crate) fn suspended_processes(
    scaling: &ScalingGroup,
    work: &GroupWork<'_>,
    protection_is_unreadable: bool,
) -> Option<Obstacle> {
    let needs_launch = work.selected.iter().any(|instance| instance.standing.is_attached());
    let terminates_a_member = needs_launch && work.may_skip_surge;
    // Only its health check tells a group that a member was terminated through EC2. See `removal`.
    let terminates_through_ec2 =
        work.group.role() == Role::ControlPlane || terminates_a_member && protection_is_unreadable;
    let processes = [
        ("Launch", needs_launch),
        ("AddToLoadBalancer", needs_launch && !scaling.balancers.is_empty()),
        ("HealthCheck", terminates_through_ec2),
        ("ReplaceUnhealthy", terminates_through_ec2),
        ("Terminate", terminates_a_member),
    ];
    let missing: Vec<_> = processes
        .into_iter()
        .filter(|(name, is_needed)| *is_needed && scaling.suspended.contains(*name))
        .map(|(name, _)| name)
        .collect();
    if missing.is_empty() {
        return None;
    }
    let message = format!(
        "replacements need the suspended process {}; run `aws autoscaling resume-processes \
         --auto-scaling-group-name {} --scaling-processes {}`",
        missing.join(" and "),
        scaling.name,
        missing.join(" ")
    );
    Some(Obstacle::new(ObstacleKind::NoReplacement, work.group.name(), message))
}
