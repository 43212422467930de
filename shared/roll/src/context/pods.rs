//! Which pods a drain must wait for.

use std::sync::Arc;

use kops_model::{Unseen, budget::Budget, pod::Pod, snapshot::Instance};

use super::Context;
use crate::{
    state::{Drain, GivenUp},
    wait::{WaitFor, WaitKind},
};

impl<'a> Context<'a> {
    pub(crate) fn pods_on(&self, instance: &'a Instance) -> impl Iterator<Item = &'a Arc<Pod>> + use<'a> {
        let node = instance.node_name();
        self.snapshot.pods().filter(move |pod| node.is_some() && pod.node.as_ref() == node)
    }

    /// The pods that must be gone before `instance` is terminated.
    pub(crate) fn pods_to_wait_for(&self, instance: &'a Instance, drain: &Drain) -> Vec<&'a Arc<Pod>> {
        let has_stopped_waiting = drain.gave_up(&GivenUp::Pods) || self.kubelet_timed_out(instance);
        let must_go = |pod: &&Arc<Pod>| {
            let only_a_finalizer_keeps_it = pod.terminating && pod.is_finished();
            if pod.stays_with_node()
                || only_a_finalizer_keeps_it
                || drain.gave_up(&GivenUp::Eviction(pod.uid.clone()))
            {
                return false;
            }
            if self.came_back(pod, drain) {
                return !has_stopped_waiting && self.check_may_die_with_node(instance, pod, drain).is_err();
            }
            // Even when we no longer wait, each pod gets one attempt at eviction.
            let was_attempted = self.is_evicted(pod) || drain.refusals.contains_key(&pod.uid);
            !(has_stopped_waiting && was_attempted)
        };
        self.pods_on(instance).filter(must_go).collect()
    }

    pub(crate) fn is_evicted(&self, pod: &Pod) -> bool {
        pod.terminating || self.state.evicted.was_evicted(pod)
    }

    /// Whether this process runs in `pod`.
    pub(crate) fn is_own_pod(&self, pod: &Pod) -> bool {
        self.plan.policy.own_pod.as_ref().is_some_and(|own| own.uid == pod.uid)
    }

    /// Whether the controller of an evicted pod has put `pod` back on the cordoned node. As with
    /// `kubectl drain`, such a pod is not evicted again, and dies with the node.
    pub(crate) fn came_back(&self, pod: &Pod, drain: &Drain) -> bool {
        drain.came_back(pod) && !self.is_own_pod(pod) && !self.state.evicted.was_evicted(pod)
    }

    /// Checks that the budgets of a pod that came back can afford its loss. It is not evicted, so the API
    /// server does not check that for us.
    pub(crate) fn check_may_die_with_node(
        &self,
        instance: &Instance,
        pod: &Pod,
        drain: &Drain,
    ) -> Result<(), WaitFor> {
        if !pod.ready || !pod.is_active() {
            return Ok(());
        }
        let about_to_die = self.ready_pods_that_die_with(instance);
        let dry_run_passed = drain.dry_runs.get(&pod.uid).copied();
        let message = match self.snapshot.budgets_covering(pod) {
            Ok(budgets) => {
                // The budgets come from the cache, so a dry run that was refused overrules them.
                let affords_it = |budget: &Budget| {
                    let lost = about_to_die.iter().filter(|other| budget.covers(other)).count();
                    let allowed = budget.status.map_or(0, |status| status.disruptions_allowed);
                    lost as i64 <= allowed.into() && dry_run_passed != Some(false)
                };
                let Some(budget) = budgets.into_iter().find(|budget| !affords_it(budget)) else {
                    return Ok(());
                };
                format!("budget {budget} to afford the loss of pod {pod}, which came back after its eviction")
            }
            // A dry run answers for one pod only, and any other in the namespace may share its budget.
            Err(Unseen) => {
                let in_namespace = about_to_die.iter().filter(|other| {
                    other.traits.namespace == pod.traits.namespace && !other.stays_with_node()
                });
                if dry_run_passed == Some(true) && in_namespace.count() == 1 {
                    return Ok(());
                }
                format!(
                    "pod {pod} to leave, since it came back after its eviction and its budgets may not be listed"
                )
            }
        };
        Err(WaitFor::new(WaitKind::Budget, message))
    }

    /// A budget does not notice a termination until later, so instances that are terminated together must
    /// share what it allows. A drain counts only the drains with a lower id, or two would wait for each other.
    fn ready_pods_that_die_with(&self, instance: &Instance) -> Vec<&'a Arc<Pod>> {
        let dies_too = |other: &Instance| {
            other.id == instance.id
                || other.id < instance.id && self.phase(other).drain().is_some()
                || self.phase(other).termination_was_requested()
        };
        let instances = self.snapshot.instances().filter(|(_, other)| dies_too(other));
        instances
            .flat_map(|(_, other)| self.pods_on(other))
            .filter(|pod| pod.ready && pod.is_active())
            .collect()
    }
}
