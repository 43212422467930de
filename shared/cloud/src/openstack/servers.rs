//! Nova's servers, and what their states mean for a roll.

use std::sync::Arc;

use http::Method;
use kops_model::{
    Fault, GroupName, InstanceId, Role, Standing,
    cloud::{Machine, Outdated, Power},
};
use serde_json::{Value, json};

use super::{OpenStack, list};
use crate::{
    json, locked,
    rest::{Request, segment, unless_missing},
    server_groups::Protected,
};

/// Nova's `OS-EXT-STS:power_state` of a server that runs.
const POWERED_ON: u64 = 1;

/// A server, as Nova gives it.
#[derive(Debug, Clone)]
pub(super) struct Server(pub(super) Value);

/// 2.47 is the version that kOps asks for.
fn to_nova(request: Request) -> Request {
    request.header("x-openstack-nova-api-version", "2.47")
}

impl Server {
    fn text(&self, pointer: &str) -> &str {
        self.0.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
    }

    pub(super) fn id(&self) -> InstanceId {
        self.text("/id").into()
    }

    pub(super) fn name(&self) -> &str {
        self.text("/name")
    }

    pub(super) fn group(&self) -> GroupName {
        self.text("/metadata/KopsInstanceGroup").into()
    }

    pub(super) fn role(&self) -> Option<&'static str> {
        self.text("/metadata/KopsRole").parse().map(Role::lower).ok()
    }

    /// Those of one `kind`: `fixed` or `floating`.
    pub(super) fn addresses(&self, kind: &str) -> Vec<String> {
        let all = self.0["addresses"]
            .as_object()
            .into_iter()
            .flatten()
            .flat_map(|(_, on_network)| json::items(on_network));
        all.filter(|it| it["OS-EXT-IPS:type"] == kind).filter_map(|it| json::scalar(&it["addr"])).collect()
    }

    pub(super) fn runs(&self) -> bool {
        self.state().1 == Power::Running
    }

    /// Why it never started, if it did not.
    pub(super) fn launch_error(&self) -> Option<&str> {
        let has_failed = self.text("/status") == "ERROR" && self.0["OS-SRV-USG:launched_at"].is_null();
        has_failed.then(|| json::text(&self.0["fault"]["message"]).unwrap_or("Nova gives no reason"))
    }

    /// Whether kOps' next apply would delete it while it runs. kOps makes every server in error again.
    pub(super) fn is_endangered(&self) -> bool {
        self.text("/status") == "ERROR" && self.runs()
    }

    fn state(&self) -> (Standing, Power) {
        match self.text("/status") {
            _ if self.text("/OS-EXT-STS:task_state").ends_with("deleting") => {
                (Standing::Leaving, Power::ShuttingDown)
            }
            "BUILD" => (Standing::Starting, Power::Pending),
            // A server can be in error and still run its pods, as after a failed migration.
            "ERROR" if self.0["OS-EXT-STS:power_state"] == POWERED_ON => {
                (Standing::InService, Power::Running)
            }
            "ERROR" | "SHUTOFF" | "SUSPENDED" | "PAUSED" | "SHELVED" | "SHELVED_OFFLOADED" => {
                (Standing::InService, Power::Stopped)
            }
            _ => (Standing::InService, Power::Running),
        }
    }

    /// As in kOps, any edit of a spec counts, whether or not it changes the server.
    fn outdated(&self, cluster_generation: u64, group_generation: u64) -> Outdated {
        if self.text("/status") == "ERROR" {
            return Outdated::Yes("status ERROR".into());
        }
        let generations = [
            ("cluster", "cluster_generation", cluster_generation),
            ("group", "ig_generation", group_generation),
        ];
        let differences = generations.into_iter().filter_map(|(noun, key, stored)| {
            let own = json::text(&self.0["metadata"][key]).unwrap_or("0");
            (own != stored.to_string()).then(|| format!("{noun} generation {own} -> {stored}"))
        });
        match Vec::from_iter(differences).join(", ") {
            none if none.is_empty() => Outdated::No,
            differences => Outdated::Yes(differences),
        }
    }
}

impl OpenStack {
    /// The cluster's servers. Nova cannot filter by metadata.
    pub(super) async fn servers(&self) -> Result<Vec<Server>, Fault> {
        let request =
            to_nova(Request::get(format!("list the servers of {} (Nova)", self.cluster()), "servers/detail"));
        let mut servers: Vec<_> =
            list(&self.nova, request, "servers").await?.into_iter().map(Server).collect();
        servers.retain(|it| {
            it.text("/metadata/k8s") == self.cluster() && !it.text("/status").ends_with("DELETED")
        });
        // Nova gives administrators the user data, which has credentials.
        for fields in servers.iter_mut().filter_map(|server| server.0.as_object_mut()) {
            fields.remove("OS-EXT-SRV-ATTR:user_data");
        }
        locked(&self.servers).clone_from(&servers);
        Ok(servers)
    }

    pub(super) fn machine(&self, server: &Server) -> Machine {
        let mut machine = Machine::new(server.id(), server.text("/created").parse().unwrap_or_default());
        machine.state = server.text("/status").into();
        (machine.standing, machine.power) = server.state();
        let group_generation = self.group_generations.get(&server.group()).copied().unwrap_or(0);
        machine.outdated = server.outdated(self.cluster_generation, group_generation);
        if server.0["locked"] == true {
            let remedy = format!("it is locked; run `openstack server unlock {}`", machine.id);
            machine.provider_data = Some(Arc::new(Protected(remedy)));
        }
        machine
    }

    pub(super) async fn delete(&self, id: &InstanceId) -> Result<(), Fault> {
        let request = Request::new(
            Method::DELETE,
            format!("delete {id} (Nova)"),
            format!("servers/{}", segment(id.as_str())),
        );
        unless_missing(self.nova.write(&to_nova(request)).await).map(drop)
    }

    pub(super) async fn console_output(&self, id: &InstanceId) -> Result<String, Fault> {
        let path = format!("servers/{}/action", segment(id.as_str()));
        let request = Request::post(format!("read the console of {id} (Nova)"), path)
            .json(&json!({"os-getConsoleOutput": {}}));
        Ok(json::scalar(&self.nova.read_json::<Value>(&to_nova(request)).await?["output"])
            .unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_in_error_may_still_run() {
        let state = |fields: Value| {
            let mut server =
                json!({"status": "ERROR", "OS-SRV-USG:launched_at": "2026-01-01T00:00:00.000000"});
            server.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
            Server(server).state()
        };
        assert_eq!(state(json!({"OS-EXT-STS:power_state": 1})), (Standing::InService, Power::Running));
        assert_eq!(state(json!({"OS-EXT-STS:power_state": 4})), (Standing::InService, Power::Stopped));
        assert_eq!(state(json!({"OS-EXT-STS:task_state": "deleting"})).0, Standing::Leaving);
    }

    #[test]
    fn a_generation_that_is_absent_is_zero() {
        let server = Server(json!({"metadata": {"ig_generation": "2"}}));
        assert_eq!(server.outdated(0, 2), Outdated::No);
        assert_eq!(server.outdated(1, 2), Outdated::Yes("cluster generation 0 -> 1".into()));
    }
}
