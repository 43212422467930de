//! GCE's managed instance groups: their members, and the calls that change them.

use serde_json::{Value, json};

use super::gce::{self, link};
use super::wire::{Reply, Request};
use super::{Server, State, World};
use crate::{Lab, Object};

/// A place in a managed instance group. It keeps its name when its instance is recreated.
#[derive(Clone)]
pub(super) struct Member {
    pub name: String,
    pub group: String,
    pub zone: String,
    pub action: &'static str,
    /// The version that it should have.
    pub version: u64,
}

impl Member {
    pub fn of(server: &Server) -> Self {
        let Server { name, group, zone, version, .. } = server.clone();
        Self { name, group, zone, action: "NONE", version }
    }
}

/// The lab's names are short enough to be left whole.
pub(super) fn managed_group_name(group: &str, zone: &str) -> String {
    format!("{}-{group}-{}", &zone[zone.len() - 1..], Lab::CLUSTER.replace('.', "-"))
}

pub(super) fn template_name(group: &str, version: u64) -> String {
    format!("{group}-{}", 1_700_000_000 + version)
}

fn template_link(group: &str, version: u64) -> String {
    link(&format!("global/instanceTemplates/{}", template_name(group, version)))
}

impl World {
    /// On GCE, the sum of the sizes of a group's managed instance groups.
    pub fn target_size(&self, group: &str) -> usize {
        self.members.iter().filter(|it| it.group == group && it.action != "DELETING").count()
    }

    pub(super) fn advance_managed_groups(&mut self) {
        for mut member in std::mem::take(&mut self.members) {
            let state = self.find(&member.name).map(|server| server.state);
            match (member.action, state) {
                ("DELETING", None) => continue,
                ("CREATING" | "RECREATING", None) if self.groups[&member.group].launch_error.is_none() => {
                    member.version =
                        self.launch(&member.group, Some((member.name.clone(), member.zone.clone()))).version;
                }
                ("CREATING" | "RECREATING", Some(State::Running)) => member.action = "NONE",
                _ => {}
            }
            self.members.push(member);
        }
    }

    fn members_in(&self, group: &str, zone: &str) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(move |member| member.group == group && member.zone == zone)
    }

    pub(super) fn show_managed_group(&self, group: &str, zone: &str) -> Value {
        let (name, members) = (managed_group_name(group, zone), || self.members_in(group, zone));
        let version = self.groups[group].version;
        json!({
            "kind": "compute#instanceGroupManager",
            "selfLink": link(&format!("zones/{zone}/instanceGroupManagers/{name}")),
            "name": name, "zone": link(&format!("zones/{zone}")), "baseInstanceName": group,
            "instanceTemplate": template_link(group, version),
            "targetSize": members().filter(|member| member.action != "DELETING").count(),
            "updatePolicy": {"type": if self.updates_proactively { "PROACTIVE" } else { "OPPORTUNISTIC" }},
            "status": {
                "isStable": members().all(|member| member.action == "NONE"),
                "versionTarget": {"isReached": members().all(|member| member.version == version)},
            },
        })
    }

    fn show_member(&self, member: &Member) -> Value {
        let mut shown = json!({
            "name": member.name, "currentAction": member.action,
            "instance": link(&format!("zones/{}/instances/{}", member.zone, member.name)),
            "version": {"instanceTemplate": template_link(&member.group, member.version)},
        });
        match (self.servers.iter().find(|it| it.name == member.name), self.launch_error(&member.group)) {
            (Some(server), _) => {
                (shown["id"], shown["instanceStatus"]) = (gce::id(server).into(), gce::status(server).into());
            }
            (None, Some(error)) => shown["lastAttempt"] = json!({"errors": {"errors": [error]}}),
            (None, None) => {}
        }
        shown
    }

    fn launch_error(&self, group: &str) -> Option<Value> {
        let message = self.groups[group].launch_error.as_ref()?;
        Some(json!({"code": "ZONE_RESOURCE_POOL_EXHAUSTED", "message": message}))
    }

    /// A call on the managed instance group `name`. `method` is empty for reading the group itself.
    pub(super) fn call_managed_group(
        &mut self,
        request: &Request,
        zone: &str,
        name: &str,
        method: &str,
    ) -> Reply {
        let mut groups = self.groups.iter().filter(|(_, group)| group.zones.iter().any(|it| it == zone));
        let Some(group) =
            groups.find(|(group, _)| managed_group_name(group, zone) == name).map(|it| it.0.clone())
        else {
            return gce::not_found(name);
        };
        match (request.method(), method) {
            ("GET", "") => Reply::ok(self.show_managed_group(&group, zone)),
            ("POST", "listManagedInstances") => {
                let members = self.members_in(&group, zone).map(|member| self.show_member(member)).collect();
                gce::page(self, request, "managedInstances", members)
            }
            ("GET", "listErrors") => {
                let entry = |error| json!({"timestamp": jiff::Timestamp::now().to_string(), "error": error});
                Reply::ok(json!({"items": Vec::from_iter(self.launch_error(&group).map(entry))}))
            }
            (
                "POST",
                "createInstances" | "deleteInstances" | "recreateInstances" | "deletePerInstanceConfigs",
            ) => self.start_operation(request, &group, zone, method),
            _ => gce::not_found(method),
        }
    }

    /// A write fails in its operation, and not in its answer. A repeated `requestId` gets the first operation.
    fn start_operation(&mut self, request: &Request, group: &str, zone: &str, method: &str) -> Reply {
        let name = match request.param("requestId") {
            "" => format!("operation-{}", self.next_number()),
            id => format!("operation-{id}"),
        };
        let running = json!({"kind": "compute#operation", "name": name, "zone": link(&format!("zones/{zone}")), "status": "RUNNING"});
        if !self.operations.contains_key(&name) {
            let mut done = running.clone();
            done["status"] = "DONE".into();
            let mut instances = request.json["instances"].each();
            if let Err(code) =
                instances.try_for_each(|instance| self.change_member(group, zone, method, instance))
            {
                done["error"] =
                    json!({"errors": [{"code": code, "message": "The instance cannot be changed so."}]});
                done["httpErrorStatusCode"] = 400.into();
            }
            self.operations.insert(name, done);
        }
        Reply::ok(running)
    }

    fn change_member(
        &mut self,
        group: &str,
        zone: &str,
        method: &str,
        instance: &Value,
    ) -> Result<(), &'static str> {
        let version = self.groups[group].version;
        if method == "createInstances" {
            let name = instance["name"].text().to_owned();
            if self.members.iter().any(|member| member.name == name) {
                return Err("RESOURCE_ALREADY_EXISTS");
            }
            self.members.push(Member {
                name,
                group: group.into(),
                zone: zone.into(),
                action: "CREATING",
                version,
            });
            return Ok(());
        }
        let is_named = |it: &&mut Member| {
            it.group == group && instance.text().ends_with(&format!("zones/{zone}/instances/{}", it.name))
        };
        let member = self.members.iter_mut().find(is_named).ok_or("INVALID_FIELD_VALUE")?;
        if member.action == "DELETING" {
            return Err("INVALID_FIELD_VALUE");
        }
        (member.action, member.version) =
            if method == "deleteInstances" { ("DELETING", member.version) } else { ("RECREATING", version) };
        let name = member.name.clone();
        self.find(&name).into_iter().for_each(|server| server.enter(State::Deleting));
        Ok(())
    }
}
