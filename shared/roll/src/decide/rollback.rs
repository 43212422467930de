//! Decides the steps of a rollback, once the old nodes are back in service.
//!
//! It first cordons every new node that its group can spare, so that no pod moves from one to the next. It
//! then drains them together, and waits until the workloads are ready on the old nodes.

use std::{cmp::Reverse, collections::BTreeSet};

use kops_model::{
    Standing,
    marks::Mark,
    pod::Pod,
    snapshot::{Group, Instance},
};

use super::{
    action::{Action, Decision},
    drain::DrainStep,
    queue::Availability,
};
use crate::{
    context::Context,
    event::Subject,
    wait::{WaitFor, WaitKind},
    workloads::{Placement, UnreadyAllowance},
};

pub(super) fn decide(context: Context) -> Decision {
    let groups: Vec<_> =
        context.snapshot.groups.iter().filter(|it| context.state.is_rolling(it.name())).collect();
    for group in &groups {
        match next_mark(context, group) {
            Ok(Some(action)) => return Decision::act(action),
            Ok(None) => {}
            Err(reason) => return Decision::wait(context.health_wait(Some(group), reason)),
        }
    }

    let settled = check_moved_pods_are_ready(context);
    let (mut decision, mut drained) = (Decision::default(), Vec::new());
    for group in &groups {
        for instance in context.remaining(group) {
            let Some(drain) = context.phase(instance).drain() else { continue };
            match (DrainStep { context, group, instance, drain }).next_in_rollback(settled.is_ok()) {
                Ok(Some(action)) => decision.actions.push(action),
                Ok(None) => drained.push(Subject::new(group, instance)),
                Err(wait) => decision.waits.push(wait),
            }
        }
    }
    if decision != Decision::default() {
        return decision;
    }
    if let Err(reason) = settled.and_then(|()| check_old_nodes_have_taken_over(context, &groups)) {
        return Decision::wait(context.health_wait(None, reason));
    }
    Decision { actions: drained.into_iter().map(Action::SetAside).collect(), waits: Vec::new() }
}

/// The group's new instances that have a Node and are not cordoned by the rollback.
fn in_service<'a>(context: Context<'a>, group: &'a Group) -> impl Iterator<Item = &'a Instance> {
    context.remaining(group).filter(move |it| it.node.is_some() && !context.phase(it).is_being_removed())
}

/// Cordons the next new node that the group can spare. The others get the taint, so that pods prefer old nodes.
fn next_mark<'a>(context: Context<'a>, group: &'a Group) -> Result<Option<Action>, WaitFor> {
    let is_capacity = |instance: &Instance| {
        Availability::of(context, group, instance).is_schedulable()
            && !context.phase(instance).is_being_removed()
    };
    let capacity = group.instances.iter().filter(|instance| is_capacity(instance)).count();
    let has_room = capacity > context.plan.nodes_to_leave_in_service(group);
    let unready_pods =
        |instance| context.pods_on(instance).filter(|pod| !pod.ready && pod.is_active()).count();
    let spared = in_service(context, group).filter(|instance| has_room || !is_capacity(instance));
    if let Some(worst) = spared.min_by_key(|it| (Reverse(unready_pods(it)), Reverse(it.launched))) {
        return Ok(Some(Action::Cordon(Subject::new(group, worst))));
    }

    // Kubernetes takes a moment to lift its own taint from a Node that we have just uncordoned.
    let is_coming_back = |it: &&Instance| {
        context.plan.restored.iter().any(|restored| restored.instance == it.id) && !is_capacity(it)
    };
    if let Some(old) = group.instances.iter().find(is_coming_back)
        && context.run_just_began()
        && in_service(context, group).next().is_some()
    {
        return Err(WaitFor::new(WaitKind::Margin, format!("{} to take pods again", old.id)));
    }
    let lacks_taint = |instance: &&Instance| {
        !context.state.instance(&instance.id).node_is_prepared
            && instance.node.as_ref().is_some_and(|node| !node.has_mark(Mark::Taint))
    };
    Ok(in_service(context, group).find(lacks_taint).map(|it| Action::Taint(Subject::new(group, it))))
}

/// Checks that the workloads which the roll or the rollback has moved are ready on the old nodes.
fn check_moved_pods_are_ready(context: Context) -> Result<(), WaitFor> {
    let (state, plan) = (context.state, context.plan);
    if let Some(owner) =
        state.evicted.owners().find(|it| state.evicted.placement_of(it) == Placement::Undecided)
    {
        return Err(WaitFor::new(WaitKind::Workload, format!("{owner} to be scheduled again")));
    }
    let new_nodes: BTreeSet<_> =
        plan.instances_to_replace(context.snapshot).filter_map(|(_, it)| it.node_name()).collect();
    let was_evicted = |pod: &Pod| {
        pod.traits
            .owner
            .as_ref()
            .is_some_and(|owner| state.drains().any(|(_, it)| it.evicted_owners.contains(owner)))
    };
    let should_be_ready = |pod: &Pod| {
        pod.node.as_ref().is_some_and(|node| !new_nodes.contains(node))
            && (state.new_nodes.moved.contains(pod) || was_evicted(pod))
    };
    // The run's own allowance grows by each pod that fails on an old node, which is what we look for here.
    context
        .check_pods_are_ready(&should_be_ready, &UnreadyAllowance::saved(&plan.record.baseline.unready_pods))
}

/// The last checks before the drained nodes leave the load balancers of Services too.
fn check_old_nodes_have_taken_over<'a>(context: Context<'a>, groups: &[&'a Group]) -> Result<(), WaitFor> {
    for group in groups {
        for instance in group.instances.iter().filter(|it| it.standing != Standing::Leaving) {
            let is_restored = context.plan.restored.iter().any(|restored| restored.instance == instance.id);
            if is_restored && context.state.is_healthy(&instance.id) {
                context.check_can_take_over(group, instance)?;
            }
        }
    }
    // No wait would cure the pods on a new node that has to stay in service. The run's notes name that node.
    let has_unready_pod = |instance| context.pods_on(instance).any(|pod| !pod.ready && pod.is_active());
    if groups.iter().any(|group| in_service(context, group).any(has_unready_pod)) {
        return Ok(());
    }
    context.check_workloads_recovered()
}
