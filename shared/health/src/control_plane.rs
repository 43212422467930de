//! Static pods and etcd members.

use kops_etcd::member_health::{self, API_SERVER, Down, STATIC_PODS};
use kops_model::{Role, snapshot::Snapshot};

use crate::{Failure, Report};

pub(crate) fn check(snapshot: &Snapshot, report: &mut Report) {
    if snapshot.kube.is_none() {
        return;
    }
    let live = snapshot
        .instances()
        .filter(|(group, i)| group.role() == Role::ControlPlane && member_health::is_live(i));
    for (group, instance) in live {
        let Some(node) = instance.node.as_ref().filter(|node| node.is_ready()) else { continue };
        for app in STATIC_PODS
            .into_iter()
            .filter(|app| member_health::static_pod(snapshot, &node.name, app).is_none())
        {
            let message = format!("control-plane node \"{}\" is missing {app} pod", node.name);
            report.failures.push(Failure::new("Node", &node.name, message).of(group));
        }
        match member_health::why_down(snapshot, group, instance) {
            None => {}
            Some(Down::PodMissing(app)) if app == API_SERVER => {}
            Some(down) => {
                let message = format!("etcd member on node \"{}\" is not serving", node.name);
                report
                    .failures
                    .push(Failure::new("Etcd", &node.name, message).of(group).hint(Some(down.to_string())));
            }
        }
    }
    // A group that is scaled to zero meets its target, yet its member is gone.
    for group in
        member_health::groups(snapshot).filter(|group| group.desired() == 0 && group.instances.is_empty())
    {
        if group.pool.is_some() || snapshot.cloud.is_none() {
            let message = format!("etcd member of InstanceGroup \"{}\" has no node", group.name());
            report.failures.push(Failure::new("Etcd", group.name(), message).of(group));
        }
    }
    if snapshot.cloud.is_none() && snapshot.instances().all(|(group, _)| group.role() != Role::ControlPlane) {
        report.failures.push(Failure::new(
            "Node",
            "control-plane",
            "no control-plane node has joined".into(),
        ));
    }
}
