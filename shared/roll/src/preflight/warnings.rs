//! Finds what a roll will lose or move badly. None of it stops the roll.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Display,
    sync::Arc,
};

use kops_model::{
    NodeName, Role, Standing,
    cloud::Refill,
    node::Node,
    pod::Pod,
    snapshot::{Group, Snapshot},
};

use crate::plan::{Plan, Warning, is_in_the_cloud, lacks_a_machine, matches_group_filters, stops_the_api};

/// How the message of a warning ends if that is about one of kOps' add-ons. `Warning` is released, and cannot
/// gain a field for it.
const ADD_ON_NOTE: &str = " (an add-on of kOps)";

impl Warning {
    /// Whether it tells how one of kOps' add-ons moves. That is as kOps made it, and needs no action.
    pub fn is_about_add_on(&self) -> bool {
        self.message.ends_with(ADD_ON_NOTE)
    }
}

/// Whether `pod` has the label that kOps puts in the pod templates of its add-ons.
pub(super) fn is_add_on(pod: &Pod) -> bool {
    pod.traits.labels.get("kops.k8s.io/managed-by").is_some_and(|manager| manager == "kops")
}

/// The message of a warning about `pod`, for [`Warning::is_about_add_on`] to recognize.
pub(super) fn note_if_add_on(pod: &Pod, message: &str) -> String {
    [message, if is_add_on(pod) { ADD_ON_NOTE } else { "" }].concat()
}

/// The Nodes that the plan drains.
pub(super) fn drained_nodes<'a>(plan: &'a Plan, snapshot: &'a Snapshot) -> BTreeMap<&'a NodeName, &'a Node> {
    let drained =
        plan.instances_to_replace(snapshot).filter(|(_, instance)| instance.standing != Standing::Warm);
    drained.filter_map(|(_, i)| i.node.as_deref()).map(|node| (&node.name, node)).collect()
}

/// The running pods that the plan's drains will evict, each with its Node.
pub(super) fn pods_to_evict<'a>(
    plan: &'a Plan,
    snapshot: &'a Snapshot,
) -> impl Iterator<Item = (&'a Node, &'a Arc<Pod>)> {
    let nodes = drained_nodes(plan, snapshot);
    let own = plan.policy.own_pod.as_ref().map(|own| own.uid.as_str());
    let moving =
        snapshot.pods().filter(move |pod| pod.is_active() && !pod.stays_with_node() && own != Some(&pod.uid));
    moving.filter_map(move |pod| Some((*nodes.get(pod.node.as_ref()?)?, pod)))
}

#[derive(Default)]
struct Found(BTreeSet<Warning>);

impl Found {
    fn add(&mut self, kind: &'static str, name: impl Display, message: impl Into<String>) {
        self.0.insert(Warning { kind, name: name.to_string(), message: message.into() });
    }
}

pub(super) fn find(plan: &Plan, snapshot: &Snapshot) -> Vec<Warning> {
    let mut found = Found::default();
    about_the_run(plan, snapshot, &mut found);
    about_selected_machines(plan, snapshot, &mut found);
    about_unselected_machines(plan, snapshot, &mut found);
    about_pods(plan, snapshot, &mut found);
    found.0.into_iter().collect()
}

fn about_the_run(plan: &Plan, snapshot: &Snapshot, found: &mut Found) {
    if plan.policy.cloud_only && plan.has_work() {
        found.add(
            "cloudonly",
            &plan.cluster,
            "no lock, drain or health check: pods die with their instances",
        );
    }
    if plan.specs.groups.is_empty() && plan.to_replace() > 0 {
        let message = "without a state store the specs' rollingUpdate settings, such as drainAndTerminate: false, do not apply";
        found.add("no-state-store", &plan.cluster, message);
    }
    if plan.policy.selection.force
        && let Some(forced) = plan.earlier().and_then(|record| record.forced)
    {
        let began = forced.began.strftime("%Y-%m-%d %H:%M UTC");
        let message = format!(
            "continuing the forced roll of {began}: instances launched since then stay; `abort` forgets it"
        );
        found.add("resumed", &plan.cluster, message);
    }
    if let Some(stored) = &plan.etcd {
        for (name, backups) in &stored.backups {
            if let Some(why) = backups.why_stale(stored.backup_interval(name), snapshot.taken) {
                found.add("stale-backup", format!("etcd {name}"), why);
            }
        }
    }
    if plan.etcd_is_changing() {
        found.add(
            "etcd-upgrade",
            &plan.cluster,
            "etcd is changing version, so each member must stay healthy for 2m",
        );
    }
    for group in snapshot.groups.iter().filter(|group| matches_group_filters(group, &plan.policy)) {
        match plan.group(group.name()) {
            // The first roll of an upgrade leaves the workers out.
            None if is_in_the_cloud(group) => {}
            None => {
                found.add("no-cloud-group", group.name(), "it is missing from the cloud, so it is not rolled")
            }
            Some(planned) if planned.open && !planned.limits.drain_and_terminate => {
                found.add(
                    "taint-only",
                    group.name(),
                    "drainAndTerminate is false: its nodes are tainted and stay",
                );
            }
            Some(planned)
                if planned.open
                    && plan.cloud.refill == Refill::OnRequest
                    && lacks_a_machine(group, |_| true) =>
            {
                found.add(
                    "refill",
                    group.name(),
                    "it is short of instances, and is refilled before anything else",
                );
            }
            Some(_) => {}
        }
    }
    if plan.cloud.reuses_names {
        for (_, instance) in snapshot.instances().filter(|(_, instance)| !plan.is_selected(instance)) {
            if let Some(name) = instance.node_name()
                && instance.standing != Standing::Leaving
                && plan.policy.selection.instances.contains(name.as_str())
            {
                let id = &instance.id;
                let message =
                    format!("this roll has replaced it already; to replace it again, pass --instance {id}");
                found.add("name-reused", name, message);
            }
        }
    }
}

fn about_selected_machines(plan: &Plan, snapshot: &Snapshot, found: &mut Found) {
    for (group, instance) in plan.instances_to_replace(snapshot) {
        if instance.protected_from_scale_in {
            found.add(
                "protected",
                &instance.id,
                "it is protected from scale-in, and will be replaced all the same",
            );
        }
        if instance.standing == Standing::Standby {
            found.add(
                "standby",
                &instance.id,
                format!("it is in state {}, and will be terminated", instance.state),
            );
        }
        if stops_the_api(snapshot, group) {
            let is_other_api_server =
                |other: &Group| other.role() == Role::ApiServer && other.name() != group.name();
            let has_others = snapshot.groups.iter().any(|it| is_other_api_server(it) && it.desired() > 0);
            let what = if has_others { "etcd member" } else { "API server" };
            found.add(
                "api-outage",
                group.name(),
                format!("the only {what}: the API is down until its replacement is up"),
            );
        }
        if instance.node.as_ref().is_some_and(|node| {
            node.annotations.get("karpenter.sh/do-not-disrupt").is_some_and(|it| it == "true")
        }) {
            found.add(
                "do-not-disrupt",
                &instance.id,
                "its Node is marked karpenter.sh/do-not-disrupt, and will be drained",
            );
        }
    }
}

fn about_unselected_machines(plan: &Plan, snapshot: &Snapshot, found: &mut Found) {
    if !plan.instances_to_replace(snapshot).any(|(group, _)| group.role() == Role::Node) {
        return;
    }
    for (group, instance) in snapshot.instances().filter(|(_, instance)| !plan.is_selected(instance)) {
        if group.role() == Role::ControlPlane && instance.needs_update() {
            found.add(
                "control-plane-first",
                group.name(),
                "it is outdated and not selected; new kubelets may outrun it",
            );
        }
        let unready = instance.node.as_ref().is_some_and(|node| !node.is_ready());
        if group.role() == Role::Node && instance.standing.is_attached() && unready {
            found.add(
                "unready",
                &instance.id,
                format!("its node in {} is not ready, and is not replaced", group.name()),
            );
        }
    }
}

fn about_pods(plan: &Plan, snapshot: &Snapshot, found: &mut Found) {
    let mut replicas = BTreeMap::<_, usize>::new();
    for owner in snapshot.pods().filter(|pod| pod.is_active()).filter_map(|pod| pod.traits.owner.as_ref()) {
        *replicas.entry(owner).or_default() += 1;
    }
    for (_, pod) in pods_to_evict(plan, snapshot) {
        let template = &pod.traits;
        let name = || template.owner.as_ref().map_or_else(|| format!("Pod {pod}"), ToString::to_string);
        match &template.owner {
            None => found.add("bare-pod", name(), "it has no controller, so nothing will start it again"),
            Some(owner) if owner.kind != "Job" && replicas.get(owner) == Some(&1) => {
                found.add(
                    "single-replica",
                    name(),
                    note_if_add_on(pod, "it has one replica, and is down while that moves"),
                );
            }
            Some(_) => {}
        }
        // Database and storage operators keep a budget at zero, and raise it once they see the cordon.
        if pod.has_custom_controller()
            && let Ok(budgets) = snapshot.budgets_covering(pod)
            && let Some(budget) = budgets.iter().find(|budget| budget.never_releases(pod))
        {
            found.add(
                "managed-budget",
                name(),
                format!("the drain waits for its operator to open budget {budget}"),
            );
        }
        if template.local_data {
            found.add("empty-dir", name(), note_if_add_on(pod, "the data in its emptyDir volumes is lost"));
        }
        if let Some(annotation) = template.do_not_disrupt {
            found.add(
                "do-not-disrupt",
                name(),
                note_if_add_on(pod, &format!("it is marked with {annotation}, and will be evicted")),
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use kops_model::fixture::Example;

    use super::*;

    #[test]
    fn only_a_node_that_says_true_has_asked_not_to_be_disrupted() {
        for (value, warned) in [("true", true), ("false", false)] {
            let mut cluster = Example::default().group("nodes", Role::Node, 1).outdated();
            cluster.node("nodes-0").annotations.insert("karpenter.sh/do-not-disrupt".into(), value.into());
            let snapshot = cluster.snapshot();
            let plan = Plan::select(&snapshot, cluster.fleet.capabilities, None, Default::default()).unwrap();
            assert_eq!(find(&plan, &snapshot).iter().any(|it| it.kind == "do-not-disrupt"), warned);
        }
    }
}
