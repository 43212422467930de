//! The drain of a new node in a rollback. It ends when the node is empty, and the instance goes on running.

use std::{sync::Arc, time::Duration};

use kops_model::pod::Pod;

use super::DrainStep;
use crate::{
    decide::action::Action,
    preflight::budget_that_holds,
    wait::{Wait, WaitFor, WaitKind},
};

/// How long a budget may hold an unready pod once no other pod is starting that could open it.
const HELD_POD_TIMEOUT: Duration = Duration::from_secs(30);

impl DrainStep<'_> {
    /// The drain's next action, or `None` once the node is empty. `is_settled` says that no moved pod is
    /// starting on an old node.
    pub(in crate::decide) fn next_in_rollback(&self, is_settled: bool) -> Result<Option<Action>, Wait> {
        let context = self.context;
        if self.drain.initial_pods.is_none() {
            return Err(self.wait(WaitFor::new(WaitKind::Margin, "the list of its pods"), None));
        }
        // The instance stays, so a pod that came back may stay too, and so may the one that we run in.
        let mut pods = context.pods_to_wait_for(self.instance, self.drain);
        pods.retain(|pod| !context.is_own_pod(pod) && !context.came_back(pod, self.drain));

        // A pod that is not ready gets no traffic, so it need not wait for the load balancers.
        let unready: Vec<_> =
            pods.iter().copied().filter(|pod| !pod.ready && !context.is_evicted(pod)).collect();
        if !unready.is_empty()
            && let Ok(action) = self.next_evictions(&unready)
        {
            return Ok(Some(action));
        }
        if let Some(action) = self.next_deregistration()? {
            return Ok(Some(action));
        }
        self.check_out_of_balancers()?;
        if pods.is_empty() {
            return Ok(None);
        }
        self.next_evictions(&pods)
            .map(Some)
            .map_err(|reason| self.wait_for_pods(reason, &unready, is_settled))
    }

    fn wait_for_pods(&self, reason: WaitFor, unready: &[&Arc<Pod>], is_settled: bool) -> Wait {
        let limit = self.context.plan.policy.drain_timeout;
        let held = unready.iter().find_map(|pod| Some((pod, budget_that_holds(self.context.snapshot, pod)?)));
        match held {
            Some((pod, budget)) => {
                let message = format!("budget {budget} to let go of pod {pod}, which is not ready");
                let short_limit = Some(limit.unwrap_or(HELD_POD_TIMEOUT).min(HELD_POD_TIMEOUT));
                self.wait(
                    WaitFor::new(WaitKind::Budget, message),
                    if is_settled { short_limit } else { limit },
                )
            }
            None if reason.kind == WaitKind::Workload => self.health_wait(reason),
            None => self.wait(reason, limit),
        }
    }
}
