//! Writes to Nodes: taints, cordons, annotations and Events.

use kops_model::{
    Fault, FaultKind, GroupName,
    marks::{Mark, NodePatch},
    node::Node,
    snapshot::Snapshot,
};

use super::Run;
use crate::{
    clients::{Cluster, Leases},
    event::{Event, Subject},
    frontend::Frontend,
    plan::GroupPlan,
    state::{Drain, GivenUp},
};

/// The kubelet writes to its Node too, so a conflict or two is ordinary.
const PATCH_ATTEMPTS: usize = 4;

/// A Kubernetes Event that a roll records on a Node.
pub(super) enum NodeEvent<'a> {
    Draining,
    Terminated,
    /// With the roll's error.
    Failed(&'a str),
}

impl<K: Cluster + Leases, F: Frontend> Run<'_, K, F> {
    pub(super) async fn taint(&mut self, subject: &Subject) -> Result<(), Fault> {
        // Where tainting is the whole roll, the taint is not recorded as a mark, so no cleanup removes it.
        let is_lasting = self.plan.only_taints(&subject.group);
        let change =
            |node: &Node| if is_lasting { node.tainting(true) } else { node.marking(&[Mark::Taint]) };
        if self.mark(subject, change).await? {
            self.frontend.emit(Event::Tainted(subject.clone()));
        }
        Ok(())
    }

    pub(super) async fn disable_scale_down(&mut self, subject: &Subject) -> Result<(), Fault> {
        self.mark(subject, |node| node.marking(&[Mark::NoScaleDown])).await?;
        Ok(())
    }

    pub(super) async fn remove_inherited_marks(&mut self, subject: &Subject) -> Result<(), Fault> {
        if let Err(fault) = self.patch_node_of(subject, Node::unmarking).await {
            self.tolerate(fault)?;
        }
        self.state.instance_mut(&subject.instance).inherited_marks_removed = true;
        Ok(())
    }

    /// Returns whether the Node was changed.
    async fn mark(
        &mut self,
        subject: &Subject,
        change: impl Fn(&Node) -> Option<NodePatch>,
    ) -> Result<bool, Fault> {
        let changed = match self.patch_node_of(subject, change).await {
            Ok(changed) => changed,
            Err(fault) => {
                self.tolerate(fault)?;
                false
            }
        };
        self.state.instance_mut(&subject.instance).node_is_prepared = true;
        Ok(changed)
    }

    pub(super) async fn cordon(&mut self, snapshot: &Snapshot, subject: &Subject) -> Result<(), Fault> {
        let mut drain = Drain { had_node: subject.node.is_some(), ..Drain::default() };
        if drain.had_node {
            let marks = self.marks_of_a_drain(&subject.group);
            match self.patch_node_of(subject, |node| node.marking(marks)).await {
                Ok(_) => self.frontend.emit(Event::Cordoned(subject.clone())),
                Err(fault) => {
                    self.tolerate(fault)?;
                    drain.given_up.insert(GivenUp::Cordon);
                }
            }
            self.name_replacement(snapshot, subject);
            self.record_event(snapshot, subject, NodeEvent::Draining).await;
        }
        self.state.instance_mut(&subject.instance).phase.begin_drain(drain);
        self.state.group_mut(&subject.group).skip_health_checks = false;
        Ok(())
    }

    /// A node that goes on running after its drain is empty, so cluster-autoscaler would remove it. In a
    /// rollback it stays in the load balancers of Services for now, while the old nodes go back into those.
    fn marks_of_a_drain(&self, group: &GroupName) -> &'static [Mark] {
        if self.plan.steering.rollback {
            &[Mark::Cordon, Mark::NoScaleDown, Mark::Drain]
        } else if self.plan.soak().is_some() && self.plan.group(group).is_some_and(GroupPlan::can_keep) {
            &[Mark::Cordon, Mark::Exclude, Mark::NoScaleDown, Mark::Drain]
        } else {
            &[Mark::Cordon, Mark::Exclude, Mark::Drain]
        }
    }

    pub(super) async fn set_aside(&mut self, subject: &Subject) -> Result<(), Fault> {
        self.patch_node_of(subject, |node| node.marking(&[Mark::Exclude])).await?;
        self.state.instance_mut(&subject.instance).phase.keep();
        Ok(())
    }

    /// Reads the subject's Node and applies the patch that `change` makes from it. Returns whether it did.
    async fn patch_node_of(
        &self,
        subject: &Subject,
        change: impl Fn(&Node) -> Option<NodePatch>,
    ) -> Result<bool, Fault> {
        let Some(name) = &subject.node else { return Ok(false) };
        match self.clients.kube.node(name).await? {
            Some(node) => self.patch_node(node, change).await,
            None => Ok(false),
        }
    }

    /// The same for a Node that has been read already. It is read again only after a conflict.
    pub(super) async fn patch_node(
        &self,
        mut node: Node,
        change: impl Fn(&Node) -> Option<NodePatch>,
    ) -> Result<bool, Fault> {
        let mut attempts = 0;
        loop {
            let Some(patch) = change(&node) else { return Ok(false) };
            attempts += 1;
            match self.write(self.clients.kube.patch_node(&node.name, &patch)).await {
                Ok(()) => return Ok(true),
                Err(fault) if fault.kind == FaultKind::NotFound => return Ok(false),
                Err(fault) if fault.kind == FaultKind::Conflict && attempts < PATCH_ATTEMPTS => {}
                Err(fault) => return Err(fault),
            }
            let Some(changed) = self.clients.kube.node(&node.name).await? else { return Ok(false) };
            node = changed;
        }
    }

    /// Events are only for people to read, so a failure stops nothing.
    pub(super) async fn record_event(&self, snapshot: &Snapshot, subject: &Subject, event: NodeEvent<'_>) {
        let node = snapshot.instance(&subject.instance).and_then(|(_, instance)| instance.node.as_ref());
        let Some(node) = node else { return };
        if !self.may_record_events.get() {
            return;
        }
        let (reason, message, is_warning) = match event {
            NodeEvent::Draining if self.plan.steering.rollback => {
                ("RollingUpdateDraining", "Draining the node to take the roll back", false)
            }
            NodeEvent::Draining => {
                ("RollingUpdateDraining", "Draining the node to replace its instance", false)
            }
            NodeEvent::Terminated => ("RollingUpdateTerminated", "Terminated the node's instance", false),
            NodeEvent::Failed(error) => ("RollingUpdateFailed", error, true),
        };
        let new = self.state.instance(&subject.instance).replacement.as_ref().filter(|_| !is_warning);
        let successor = new.map(|new| format!("; {new} takes its place")).unwrap_or_default();
        let message = format!("{message}{successor} ({})", self.plan.policy.holder);
        if let Err(fault) = self.clients.kube.record_event(node, reason, &message, is_warning).await
            && fault.kind == FaultKind::Denied
            && self.may_record_events.replace(false)
        {
            self.warn(format!("no Kubernetes Events are recorded: {fault}"));
        }
    }
}
