//! Evicts pods, and makes dry runs for those that came back to a drained node.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, future::join_all, stream};
use kops_model::{
    Fault, FaultKind,
    pod::{Eviction, Pod},
    snapshot::Snapshot,
};
use tokio::time::Instant;

use super::Run;
use crate::{
    clients::{Cluster, Leases},
    event::{Event, Subject},
    frontend::Frontend,
    observe::Freshness,
    state::GivenUp,
};

const CONCURRENT_EVICTIONS: usize = 16;
/// How often dry runs are repeated between consistent readings.
const DRY_RUN_INTERVAL: Duration = Duration::from_secs(2);

impl<K: Cluster + Leases, F: Frontend> Run<'_, K, F> {
    pub(super) async fn evict(
        &mut self,
        snapshot: &Snapshot,
        subject: &Subject,
        pods: &[Arc<Pod>],
    ) -> Result<(), Fault> {
        self.begin_write()?;
        let evictions = pods.iter().map(|pod| self.write(self.clients.kube.evict(pod)));
        let answers: Vec<_> = stream::iter(evictions).buffered(CONCURRENT_EVICTIONS).collect().await;
        let (wait, now) = (self.plan.policy.wait_for_workloads, Instant::now());
        // Every answer is recorded, also those that come after a lasting failure.
        let mut result = Ok(());
        for (pod, answer) in pods.iter().zip(answers) {
            match answer {
                Ok(Eviction::Refused(why)) => self.record_refusal(subject, pod, why, now),
                Ok(answer @ (Eviction::Accepted | Eviction::Gone)) => {
                    self.state.evicted.record_eviction(snapshot, pod, wait, now);
                    if let Some(drain) = self.state.drain_mut(&subject.instance) {
                        drain.record_eviction(pod);
                    }
                    self.timers.restart_after_eviction(&subject.group, &subject.instance);
                    if answer == Eviction::Accepted {
                        self.frontend.emit(Event::Evicted { subject: subject.clone(), pod: pod.to_string() });
                    }
                }
                Err(fault) if fault.may_pass() => {
                    // A request whose reply was lost may have evicted the pod, so its workload is watched too.
                    self.state.evicted.record_possible_eviction(snapshot, pod, wait, now);
                    self.record_refusal(subject, pod, fault.cause, now);
                }
                Err(fault) => {
                    if let Err(fault) = self.go_on_without(GivenUp::Eviction(pod.uid.clone()), subject, fault)
                    {
                        result = Err(fault);
                    }
                }
            }
        }
        result
    }

    fn record_refusal(&mut self, subject: &Subject, pod: &Pod, why: String, now: Instant) {
        if let Some(drain) = self.state.drain_mut(&subject.instance) {
            drain.record_refusal(pod, why, now);
        }
    }

    pub(super) async fn evict_own_pod(&self, pod: &Pod) -> Result<(), Fault> {
        match self.write(self.clients.kube.evict(pod)).await? {
            Eviction::Accepted | Eviction::Gone => Ok(()),
            Eviction::Refused(why) => {
                Err(Fault::new(FaultKind::Transient, format!("evict our own pod {pod}"), why))
            }
        }
    }

    /// Makes a dry run of the eviction of each ready pod that came back to a drained node, unless the pod is
    /// known to have no budget. A dry run that fails in any way counts as not made.
    pub(super) async fn dry_run_evictions(&mut self, snapshot: &Snapshot, freshness: Freshness) {
        let now = Instant::now();
        if freshness == Freshness::Cached && self.last_dry_runs.is_some_and(|at| now < at + DRY_RUN_INTERVAL)
        {
            return;
        }
        let context = self.context(snapshot, now);
        let may_have_budget =
            |pod: &Pod| !snapshot.budgets_covering(pod).is_ok_and(|budgets| budgets.is_empty());
        let mut returned = Vec::new();
        for (_, instance) in self.plan.instances_to_replace(snapshot) {
            let Some(drain) = self.state.drain(&instance.id) else { continue };
            for pod in context.pods_on(instance) {
                if pod.ready && context.came_back(pod, drain) && may_have_budget(pod) {
                    returned.push((&instance.id, Arc::clone(pod)));
                }
            }
        }
        let answers = join_all(returned.iter().map(|(_, pod)| self.clients.kube.would_evict(pod))).await;
        self.last_dry_runs = if returned.is_empty() { None } else { Some(now) };
        for drain in self.state.drains_mut() {
            drain.dry_runs.clear();
        }
        for ((id, pod), answer) in returned.into_iter().zip(answers) {
            if let (Some(drain), Ok(answer)) = (self.state.drain_mut(id), answer) {
                drain.dry_runs.insert(pod.uid.clone(), !matches!(answer, Eviction::Refused(_)));
            }
        }
    }
}
