//! Says why the Kubernetes API is down, from what the cloud shows of the control plane.

mod cause;
mod console;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use jiff::Timestamp;
use kops_etcd::member_health;
use kops_model::{
    Contact, GroupName, InstanceId, Role, Skipped, Standing,
    cloud::{BackendState, Power},
    snapshot::{Group, Instance, Snapshot},
};
use serde::Serialize;

pub use self::cause::Cause;
use self::console::Console;

/// The port on which a load balancer reaches an API server.
const API_PORT: u16 = 443;

/// What was read besides the snapshot, which has the backends, the etcd volumes and the launch errors.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Evidence {
    /// How our latest attempt to connect ended.
    pub contact: Option<Contact>,
    /// Whether the API's name still resolves to kOps' placeholder.
    pub has_placeholder: bool,
    /// The console output of each machine.
    pub consoles: BTreeMap<InstanceId, String>,
    /// What could not be read.
    pub skipped: Vec<Skipped>,
}

/// The control plane as the cloud shows it, and the likely reason why its API is down.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Diagnosis {
    /// When the cloud was read.
    #[serde(skip)]
    pub taken: Timestamp,
    /// One for each machine, and one for each group that has none.
    pub machines: Vec<Machine>,
    /// The likely cause.
    pub cause: Cause,
    /// The same in a sentence or two.
    pub explanation: String,
    /// The commands to run next. None changes anything without `--yes` or an edit.
    pub next: Vec<String>,
    /// What could not be read.
    pub skipped: Vec<Skipped>,
}

/// One machine of the control plane. What was not read is absent.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Machine {
    /// Its instance group.
    pub group: GroupName,
    /// Absent if the group has no machine.
    pub instance: Option<InstanceId>,
    /// `running`, `starting`, `stopped`, `terminating` or `missing`.
    pub state: &'static str,
    /// When it was last started.
    pub launched: Option<Timestamp>,
    /// `healthy`, `unhealthy`, `unregistered`, or `none` if its group has no load balancer.
    pub load_balancer: Option<&'static str>,
    /// `attached`, `not attached`, or `none` if it runs no etcd.
    pub etcd_volumes: Option<&'static str>,
    /// Why its group's latest launch failed.
    pub launch_error: Option<String>,
    /// The telling lines of its console.
    pub console: Vec<String>,
    #[serde(skip)]
    has_failed_to_boot: bool,
}

const RUNNING: &str = "running";
const STARTING: &str = "starting";
const STOPPED: &str = "stopped";
const HEALTHY: &str = "healthy";
const NOT_ATTACHED: &str = "not attached";
const NONE: &str = "none";

/// The groups that run etcd or an API server.
pub fn groups(snapshot: &Snapshot) -> impl Iterator<Item = &Group> {
    member_health::groups(snapshot)
        .chain(snapshot.groups.iter().filter(|group| group.role() == Role::ApiServer))
}

/// `snapshot` must have the cloud.
pub fn diagnose(snapshot: &Snapshot, evidence: Evidence) -> Diagnosis {
    let mut machines = Vec::new();
    for group in groups(snapshot) {
        let missing = Machine {
            group: group.name().clone(),
            instance: None,
            state: "missing",
            launched: None,
            load_balancer: None,
            etcd_volumes: None,
            launch_error: snapshot.launch_errors.get(group.name()).cloned(),
            console: Vec::new(),
            has_failed_to_boot: false,
        };
        let before = machines.len();
        for instance in group.instances.iter().filter(|instance| instance.standing != Standing::Warm) {
            let console = evidence.consoles.get(&instance.id).map(|it| Console::read(it)).unwrap_or_default();
            machines.push(Machine {
                instance: Some(instance.id.clone()),
                state: state(instance),
                launched: instance.launched,
                load_balancer: load_balancer(snapshot, group, instance),
                etcd_volumes: etcd_volumes(snapshot, group, instance),
                console: console.lines,
                has_failed_to_boot: console.has_failed_to_boot,
                ..missing.clone()
            });
        }
        if machines.len() == before {
            machines.push(missing);
        }
    }
    let cause::Finding { cause, explanation, next } = cause::find(snapshot, &machines, &evidence);
    Diagnosis { taken: snapshot.taken, machines, cause, explanation, next, skipped: evidence.skipped }
}

fn state(instance: &Instance) -> &'static str {
    match instance.power {
        Power::ShuttingDown => "terminating",
        _ if instance.standing == Standing::Leaving => "terminating",
        Power::Pending => STARTING,
        Power::Running => RUNNING,
        Power::Stopped => STOPPED,
    }
}

fn etcd_volumes(snapshot: &Snapshot, group: &Group, instance: &Instance) -> Option<&'static str> {
    if group.role() == Role::ApiServer {
        return Some(NONE);
    }
    Some(if snapshot.etcd_volumes.as_ref()?.contains(&instance.id) { "attached" } else { NOT_ATTACHED })
}

fn load_balancer(snapshot: &Snapshot, group: &Group, instance: &Instance) -> Option<&'static str> {
    if group.balancers().is_empty() {
        // Some providers do not read the load balancer that the spec asks for.
        return snapshot.specs.cluster.spec.api.load_balancer.is_none().then_some(NONE);
    }
    let mut backends = Vec::new();
    for balancer in group.balancers() {
        backends
            .extend(snapshot.backends_of(balancer).ok()?.iter().filter(|backend| backend.id == instance.id));
    }
    // Other ports, such as that of kops-controller, say nothing about the API server.
    if backends.iter().any(|backend| backend.port == Some(API_PORT)) {
        backends.retain(|backend| backend.port == Some(API_PORT));
    }
    Some(match backends[..] {
        [] => "unregistered",
        _ if backends.iter().all(|backend| backend.state == BackendState::Healthy) => HEALTHY,
        _ => "unhealthy",
    })
}
