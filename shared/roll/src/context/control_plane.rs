//! Whether etcd and the API servers are healthy enough for the roll to go on.

use std::time::Duration;

use kops_etcd::member_health;
use kops_model::{
    Role, Standing,
    snapshot::{Group, Instance},
};

use super::Context;
use crate::{
    blocker::Kind,
    wait::{WaitFor, WaitKind},
};

/// How long we watch the members that were there long before the run, before we terminate one of their peers.
const WATCH_BEFORE_TERMINATION: Duration = Duration::from_secs(5);

impl Context<'_> {
    pub(crate) fn has_serving_etcd_member(&self, group: &Group) -> bool {
        group.instances.iter().any(|instance| {
            self.state.etcd_serving_since(&instance.id).is_some()
                && !self.phase(instance).termination_was_requested()
        })
    }

    /// Checks that the control plane can afford to lose an instance of `group`. For a control-plane group
    /// that means that every other etcd member serves.
    pub(crate) fn check_control_plane_for(&self, group: &Group) -> Result<(), WaitFor> {
        self.check_other_members(group, Duration::ZERO)
    }

    /// The same check, for the one step that cannot be undone.
    pub(crate) fn check_control_plane_for_termination(&self, group: &Group) -> Result<(), WaitFor> {
        self.check_other_members(group, WATCH_BEFORE_TERMINATION)
    }

    fn check_other_members(&self, group: &Group, watch: Duration) -> Result<(), WaitFor> {
        let policy = &self.plan.policy;
        let skip = if group.role() == Role::ControlPlane {
            // Replacing a member that is down costs etcd nothing. `--cloudonly` is how to do that when
            // several are down.
            policy.cloud_only && self.etcd_member_is_known_to_be_down(group)
        } else {
            policy.cloud_only || policy.ignores(Kind::Etcd)
        };
        if skip {
            return Ok(());
        }
        for other in member_health::groups(self.snapshot).filter(|other| other.name() != group.name()) {
            self.check_etcd_member(other, watch)?;
        }
        if group.role() == Role::Node {
            self.check_api_servers()?;
        }
        Ok(())
    }

    pub(crate) fn check_all_etcd_members(&self) -> Result<(), WaitFor> {
        member_health::groups(self.snapshot)
            .try_for_each(|group| self.check_etcd_member(group, WATCH_BEFORE_TERMINATION))
    }

    /// Checks that some instance of the control-plane `group` serves etcd. It must have done so for
    /// `--min-ready`, or for `watch` if it is settled.
    fn check_etcd_member(&self, group: &Group, watch: Duration) -> Result<(), WaitFor> {
        let is_scaled_to_zero = self.plan.policy.cloud_only && group.desired() == 0;
        if is_scaled_to_zero {
            return Ok(());
        }
        let mut problem = "it has no instance".to_owned();
        for instance in &group.instances {
            if instance.standing == Standing::Leaving || self.phase(instance).termination_was_requested() {
                continue;
            }
            let serving_since = self.state.etcd_serving_since(&instance.id);
            let min_ready = self.plan.min_ready(group.role());
            let needed = if self.is_settled(instance) { min_ready.min(watch) } else { min_ready };
            let has_served = serving_since.is_some_and(|since| self.now >= since + needed);
            if has_served || self.is_assumed_to_serve(instance) {
                return Ok(());
            }
            match self.check_min_ready(group, instance) {
                Ok(_) => return Ok(()),
                Err(wait) => problem = wait.message,
            }
        }
        Err(WaitFor::new(WaitKind::ControlPlane, format!("the etcd member of {}: {problem}", group.name())))
    }

    /// Whether its member is not new, is not being upgraded, and has served in every reading of this run. A
    /// rerun trusts none, since a member that came and went may be what stopped the last run.
    fn is_settled(&self, instance: &Instance) -> bool {
        let first_reading = self.state.readings.map(|readings| readings.first);
        self.state.etcd_serving_since(&instance.id) == first_reading
            && !self.is_recently_launched(instance)
            && !self.plan.is_resumed
            && !self.plan.etcd_is_changing()
    }

    /// With `--cloudonly` and no sight of the volumes, nothing could show that an old member serves. That
    /// flag is the way out of a dead control plane, so we assume that it does.
    fn is_assumed_to_serve(&self, instance: &Instance) -> bool {
        self.plan.policy.cloud_only
            && self.snapshot.etcd_volumes.is_none()
            && self.plan.initial_instances.contains(&instance.id)
            && (self.plan.is_selected(instance) || !self.is_recently_launched(instance))
    }

    /// For a run that sees only the cloud. If it cannot see the volumes either, it trusts a user who has
    /// named this one instance with `--instance`.
    fn etcd_member_is_known_to_be_down(&self, group: &Group) -> bool {
        match self.snapshot.etcd_volumes {
            Some(_) => !self.has_serving_etcd_member(group),
            None => self.plan.policy.selection.instances.len() == 1,
        }
    }

    /// Checks the groups with the role APIServer.
    fn check_api_servers(&self) -> Result<(), WaitFor> {
        for (group, instance) in self.snapshot.instances() {
            let should_serve = group.role() == Role::ApiServer
                && instance.standing == Standing::InService
                && instance.node.is_some()
                && !self.phase(instance).is_being_removed();
            if should_serve && let Err(wait) = self.check_min_ready(group, instance) {
                return Err(WaitFor::new(WaitKind::ControlPlane, format!("API server {}", wait.message)));
            }
        }
        Ok(())
    }
}
