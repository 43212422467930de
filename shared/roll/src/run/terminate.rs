//! Terminates an instance, by whichever calls the provider chooses.

use kops_model::{Fault, snapshot::Snapshot};
use kops_provider::Removal;
use tokio::time::Instant;

use super::{Run, execute::find, nodes::NodeEvent};
use crate::{
    clients::{Cluster, Leases},
    event::{Event, Subject},
    frontend::Frontend,
    lock::write_before,
};

impl<K: Cluster + Leases, F: Frontend> Run<'_, K, F> {
    pub(super) async fn delete_node(&mut self, snapshot: &Snapshot, subject: &Subject) -> Result<(), Fault> {
        if let Some(node) = &find(snapshot, subject)?.1.node {
            self.write(self.clients.kube.delete_node(node)).await?;
        }
        if let Some(drain) = self.state.drain_mut(&subject.instance) {
            drain.node_is_deleted = true;
        }
        Ok(())
    }

    pub(super) async fn terminate(
        &mut self,
        snapshot: &Snapshot,
        subject: &Subject,
        graceful: bool,
    ) -> Result<(), Fault> {
        let (id, (group, instance)) = (&subject.instance, find(snapshot, subject)?);
        let mut removal = Removal::new(group, instance);
        removal.surged = self.state.surge(id).has_started();
        removal.graceful = graceful;
        let request = self.clients.cloud.prepare_removal(removal).await?;

        let deadline = self.begin_write()?;
        self.reader.expect_change();
        let is_first_attempt = !self.state.phase(id).termination_was_requested();
        self.state.instance_mut(id).phase.begin_termination();
        match write_before(deadline, request).await {
            Ok(None) => {}
            Ok(Some(warning)) => self.warn(warning),
            Err(fault) => {
                // It was refused outright, so the instance lives, and the cleanup must put its node back.
                if is_first_attempt && !fault.may_pass() {
                    self.state.instance_mut(id).phase.cancel_termination();
                }
                return Err(fault);
            }
        }
        self.state.record_termination(subject, self.plan, Instant::now());
        self.frontend.emit(Event::Terminated(subject.clone()));
        self.record_event(snapshot, subject, NodeEvent::Terminated).await;
        Ok(())
    }
}
