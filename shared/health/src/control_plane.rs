//! Checks the control plane's static pods and etcd members.

use kops_etcd::{
    member_health::{self, API_SERVER, Down, STATIC_PODS},
    survey::Survey,
};
use kops_model::{
    Role,
    snapshot::{Group, Instance, Snapshot},
};

use crate::{Failure, Report};

pub(crate) fn check(snapshot: &Snapshot, report: &mut Report) {
    if snapshot.kube.is_none() {
        return;
    }
    for (group, instance) in snapshot.instances() {
        if group.role() == Role::ControlPlane && member_health::is_live(instance) {
            check_instance(snapshot, group, instance, report);
        }
    }
    check_groups_scaled_to_zero(snapshot, report);

    // Without the cloud, instances are known only by their Nodes, so no other check would miss them.
    let has_control_plane = snapshot.instances().any(|(group, _)| group.role() == Role::ControlPlane);
    if snapshot.cloud.is_none() && !has_control_plane {
        let message = "no control-plane node has joined".into();
        report.failures.push(Failure::new("Node", "control-plane", message));
    }
}

/// Adds what only the members themselves can tell. The survey leaves out those that [`check`] reports.
pub(crate) fn check_survey(snapshot: &Snapshot, survey: &Survey, report: &mut Report) {
    for member in &survey.members {
        if let (Some(why), Some(group)) = (member.why_down(), snapshot.group(&member.group)) {
            let message = format!("etcd member on node \"{}\" is not serving", member.node);
            let hint = format!("etcd {}: {why}", member.etcd);
            report
                .failures
                .push(Failure::new("Etcd", &member.node, message).with_hint(Some(hint)).in_group(group));
        }
    }
    report
        .failures
        .extend(survey.refusing_writes().into_iter().map(|it| Failure::new("Etcd", it.etcd, it.message)));
    survey.warnings().into_iter().for_each(|it| report.warn("Etcd", it.etcd, it.message));
    report.skipped.extend(survey.skipped.iter().cloned());
}

fn check_instance(snapshot: &Snapshot, group: &Group, instance: &Instance, report: &mut Report) {
    // A Node that is missing or unready already has a failure of its own.
    let Some(node) = instance.node.as_ref().filter(|node| node.is_ready()) else { return };
    for app in STATIC_PODS {
        if member_health::static_pod(snapshot, &node.name, app).is_none() {
            let message = format!("control-plane node \"{}\" is missing {app} pod", node.name);
            report.failures.push(Failure::new("Node", &node.name, message).in_group(group));
        }
    }
    match member_health::why_down(snapshot, group, instance) {
        None => {}
        // The loop above has reported this one.
        Some(Down::PodMissing(app)) if app == API_SERVER => {}
        Some(down) => {
            let message = format!("etcd member on node \"{}\" is not serving", node.name);
            let failure = Failure::new("Etcd", &node.name, message).with_hint(Some(down.to_string()));
            report.failures.push(failure.in_group(group));
        }
    }
}

/// A group that is scaled to zero passes the size check, although its etcd member is gone.
fn check_groups_scaled_to_zero(snapshot: &Snapshot, report: &mut Report) {
    for group in member_health::groups(snapshot) {
        let is_scaled_to_zero = group.desired() == 0 && group.instances.is_empty();
        // The size check reports a group that the cloud does not have.
        let is_missing_from_cloud = snapshot.cloud.is_some() && group.pool.is_none();
        if is_scaled_to_zero && !is_missing_from_cloud {
            let message = format!("etcd member of InstanceGroup \"{}\" has no node", group.name());
            report.failures.push(Failure::new("Etcd", group.name(), message).in_group(group));
        }
    }
}
