//! Evicts pods, and asks the API server about those that came back.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, future::join_all, stream};
use kops_model::{
    Fault, Snapshot,
    pod::{Eviction, Pod},
};
use tokio::time::Instant;

use super::Run;
use crate::{
    decide::Scene,
    event::{Event, Subject},
    memory::GivenUp,
    world::{Operator, World},
};

const EVICTIONS_AT_ONCE: usize = 16;
/// How often dry runs are repeated between proofs.
const DRY_RUN_PERIOD: Duration = Duration::from_secs(2);

impl<W: World, O: Operator> Run<'_, W, O> {
    pub(super) async fn evict(
        &mut self,
        snapshot: &Snapshot,
        subject: &Subject,
        pods: &[Arc<Pod>],
    ) -> Result<(), Fault> {
        self.clear_to_write()?;
        let evictions = pods.iter().map(|pod| self.write(self.world.evict(pod)));
        let answers: Vec<_> = stream::iter(evictions).buffered(EVICTIONS_AT_ONCE).collect().await;
        let (wait, now) = (self.plan.policy.wait_for_workloads, Instant::now());
        let mut lasting = Ok(());
        for (pod, answer) in pods.iter().zip(answers) {
            match self.tolerate(answer, subject, GivenUp::Eviction(pod.uid.clone())) {
                Ok(None) => {}
                Ok(Some(Eviction::Refused(why))) => self.drain(subject).note_refusal(pod, why, now),
                Ok(Some(answer @ (Eviction::Accepted | Eviction::Gone))) => {
                    self.memory.workloads.evicted(snapshot, pod, wait, now);
                    self.drain(subject).note_eviction(pod);
                    self.waits.evicted(&subject.group, &subject.instance);
                    if answer == Eviction::Accepted {
                        self.operator.emit(Event::Evicted { subject: subject.clone(), pod: pod.to_string() });
                    }
                }
                Err(fault) if fault.may_pass() => {
                    // A request whose reply was lost may have evicted the pod, so its workload is watched too.
                    self.memory.workloads.watch(snapshot, pod, wait, now);
                    self.drain(subject).note_refusal(pod, fault.cause, now);
                }
                Err(fault) => lasting = Err(fault),
            }
        }
        lasting
    }

    /// Makes a dry run of the eviction of each ready pod that came back to a drained node, unless it is
    /// known to have no budget. A dry run that fails in any way vouches for nothing.
    pub(super) async fn try_evictions(&mut self, snapshot: &Snapshot, proof: bool) {
        let now = Instant::now();
        if !proof && self.tried_evictions.is_some_and(|at| now < at + DRY_RUN_PERIOD) {
            return;
        }
        let scene = Scene { snapshot, memory: &self.memory, plan: self.plan, now };
        let mut returned = Vec::new();
        for (_, instance) in self.plan.going(snapshot) {
            let Some(drain) = self.memory.drains.get(&instance.id) else { continue };
            let pods = scene.pods_on(instance).filter(|pod| pod.ready && scene.came_back(pod, drain));
            let guarded =
                pods.filter(|pod| !snapshot.budgets_covering(pod).is_ok_and(|budgets| budgets.is_empty()));
            returned.extend(guarded.map(|pod| (&instance.id, Arc::clone(pod))));
        }
        let answers = join_all(returned.iter().map(|(_, pod)| self.world.would_evict(pod))).await;
        self.tried_evictions = (!returned.is_empty()).then_some(now);
        self.memory.drains.values_mut().for_each(|drain| drain.dry_runs.clear());
        for ((id, pod), answer) in returned.into_iter().zip(answers) {
            if let (Some(drain), Ok(answer)) = (self.memory.drains.get_mut(id), answer) {
                drain.dry_runs.insert(pod.uid.clone(), !matches!(answer, Eviction::Refused(_)));
            }
        }
    }
}
