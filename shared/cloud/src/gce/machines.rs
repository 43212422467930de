//! Says what the members of a managed instance group mean for a roll.

use std::{collections::BTreeSet, time::Duration};

use jiff::Timestamp;
use kops_model::{
    Standing,
    cloud::{Machine, Outdated, Power},
    duration,
};

use super::{
    api::{ManagedGroup, Member, Vm},
    names::{self, last_segment},
};
use crate::json;

/// A member shows `RECREATING` from the request until a moment after its new instance runs. An instance
/// that is younger than this is the new one.
const NEW_FOR: Duration = Duration::from_mins(2);

/// The instance of a surge can be replaced by a surge of its own while the first old one still runs. So many
/// such steps are followed.
const MAX_CHAIN: usize = 4;

/// Where an instance is.
#[derive(Debug, Clone)]
pub(super) struct Placement {
    pub(super) zone: String,
    /// Absent if only a dump has listed the instance.
    pub(super) group: Option<ManagedGroup>,
}

/// The members of one managed instance group, each with its instance if it has one.
#[derive(Default)]
pub(super) struct Contents(pub(super) Vec<(Member, Option<Vm>)>);

/// The names of the `members` for which a surge has added another.
pub(super) fn surging<'a>(
    group: &ManagedGroup,
    members: impl Iterator<Item = &'a Member>,
) -> BTreeSet<&'a str> {
    let staying: BTreeSet<_> = members.filter(|member| member.stays()).map(Member::name).collect();
    let has_surge = |name: &&str| {
        let surge_of = |name: &str| names::surge(&group.base_instance_name, name);
        let successors = std::iter::successors(Some(surge_of(name)), |name| Some(surge_of(name)));
        successors.take(MAX_CHAIN).any(|successor| staying.contains(successor.as_str()))
    };
    staying.iter().copied().filter(has_surge).collect()
}

impl Contents {
    fn members(&self) -> impl Iterator<Item = &Member> {
        self.0.iter().map(|(member, _)| member)
    }

    /// The group's size without its surges. The size was read before the members, so it may lack a surge
    /// that they show. A size that is too small would let the roll take too much.
    pub(super) fn desired(&self, group: &ManagedGroup) -> usize {
        let size = self.members().filter(|member| member.stays()).count().max(group.target_size);
        size - surging(group, self.members()).len()
    }

    pub(super) fn machines(&self, project: &str, group: &ManagedGroup) -> Vec<Machine> {
        let surging = surging(group, self.members());
        let machines = self.0.iter().filter_map(|(member, vm)| {
            let vm = vm.as_ref()?;
            let launched = vm.last_start_timestamp.unwrap_or(vm.creation_timestamp);
            let mut machine = Machine::new(names::instance_id(&vm.name, &vm.id), launched);
            machine.provider_id = Some(format!("gce://{project}/{}/{}", group.zone(), vm.name));
            machine.state =
                if member.current_action == "NONE" { &vm.status } else { &member.current_action }.clone();
            (machine.standing, machine.power) = state(member, vm);
            machine.outdated = outdated(member, group);
            if machine.standing != Standing::Leaving && surging.contains(member.name()) {
                (machine.standing, machine.marked_for_surge) = (Standing::Detached, true);
            }
            Some(machine)
        });
        machines.collect()
    }
}

fn state(member: &Member, vm: &Vm) -> (Standing, Power) {
    let power = match vm.status.as_str() {
        "PENDING" | "PROVISIONING" | "STAGING" => Power::Pending,
        "RUNNING" => Power::Running,
        _ => Power::Stopped,
    };
    let is_new = power == Power::Pending
        || power == Power::Running && duration::since(vm.creation_timestamp, Timestamp::now()) < NEW_FOR;
    let standing = match member.current_action.as_str() {
        "RECREATING" if is_new => Standing::Starting,
        "RECREATING" | "DELETING" | "ABANDONING" => Standing::Leaving,
        "CREATING" | "CREATING_WITHOUT_RETRIES" | "VERIFYING" => Standing::Starting,
        _ => Standing::InService,
    };
    (
        standing,
        if standing == Standing::Leaving && power == Power::Stopped { Power::ShuttingDown } else { power },
    )
}

fn outdated(member: &Member, group: &ManagedGroup) -> Outdated {
    match json::text(&member.version["instanceTemplate"]).map(last_segment) {
        Some(template) if template == group.template() => Outdated::No,
        Some(template) => Outdated::Yes(format!("template {template} -> {}", group.template())),
        None => Outdated::Yes("its template is not known".into()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn group(size: usize) -> ManagedGroup {
        let group = json!({
            "name": "a-nodes", "zone": "zones/r-a", "baseInstanceName": "nodes", "targetSize": size,
            "instanceTemplate": "global/new",
        });
        serde_json::from_value(group).unwrap()
    }

    fn member(name: &str, action: &str, vm: Option<(&str, &str, u64)>) -> (Member, Option<Vm>) {
        let vm = vm.map(|(id, status, age)| Vm {
            id: id.into(),
            name: name.into(),
            status: status.into(),
            creation_timestamp: Timestamp::now() - Duration::from_secs(age),
            last_start_timestamp: None,
        });
        let version = json!({"instanceTemplate": "global/new"});
        (Member { instance: name.into(), current_action: action.into(), version, ..Member::default() }, vm)
    }

    fn standings(contents: &Contents) -> Vec<(String, Standing)> {
        contents.machines("p", &group(1)).into_iter().map(|it| (it.id.to_string(), it.standing)).collect()
    }

    /// Throughout a recreation the member shows the new template.
    #[test]
    fn the_old_instance_and_its_namesake_are_told_apart() {
        for (vm, expected) in [
            (("1", "RUNNING", 9000), ("a@1", Standing::Leaving)),
            (("1", "STOPPING", 10), ("a@1", Standing::Leaving)),
            (("2", "STAGING", 1), ("a@2", Standing::Starting)),
            (("2", "RUNNING", 20), ("a@2", Standing::Starting)),
        ] {
            let contents = Contents(vec![member("a", "RECREATING", Some(vm))]);
            assert_eq!(standings(&contents), [(expected.0.into(), expected.1)]);
        }
        assert_eq!(standings(&Contents(vec![member("a", "RECREATING", None)])), []);
    }

    #[test]
    fn a_surge_adds_nothing_to_the_desired_size_however_stale_that_is() {
        let (old, surge) =
            (|action| member("a", action, Some(("1", "RUNNING", 9000))), names::surge("nodes", "a"));
        let growing = Contents(vec![old("NONE"), member(&surge, "CREATING", None)]);
        assert_eq!([1, 2].map(|size| growing.desired(&group(size))), [1, 1]);
        assert_eq!(standings(&growing), [("a@1".into(), Standing::Detached)]);
        let shrunk_by_another = Contents(vec![old("NONE"), member(&surge, "DELETING", None)]);
        assert_eq!(standings(&shrunk_by_another), [("a@1".into(), Standing::InService)]);
        let chained = Contents(vec![old("NONE"), member(&names::surge("nodes", &surge), "NONE", None)]);
        assert_eq!(chained.desired(&group(2)), 1);
        let done = Contents(vec![old("DELETING"), member(&surge, "NONE", None)]);
        assert_eq!(done.desired(&group(1)), 1);
    }
}
