//! The list of machines, which is all that the kubelets know of a cloud.

use std::sync::Arc;

use crate::aws::{Instance, Role, State};

pub(crate) type Machines = Arc<dyn Fn() -> Vec<Machine> + Send + Sync>;

/// All that a kubelet needs to know of its instance.
#[derive(Clone, Debug)]
pub struct Machine {
    /// The instance id, which names the Node.
    pub id: String,
    /// The instance group's name in kOps.
    pub group: String,
    /// The instance group's role. Bastions get no Node.
    pub role: Role,
    /// Its availability zone.
    pub zone: String,
    /// Its private address.
    pub address: String,
    /// Whether it runs.
    pub power: Power,
    /// Whether the lab started with it. Such a machine joins with no boot delay.
    pub seeded: bool,
}

/// How far a machine is in its life. It only moves forward.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Power {
    /// Pending, or stopped in a warm pool.
    Off,
    /// Its kubelet can run.
    Running,
    /// Nothing on it runs, but it still holds its etcd volumes.
    ShuttingDown,
    /// Gone. So is a machine that is no longer listed.
    Terminated,
}

impl From<&Instance> for Machine {
    fn from(instance: &Instance) -> Self {
        Self {
            id: instance.id.clone(),
            group: instance.instance_group.clone(),
            role: instance.role,
            zone: instance.zone.clone(),
            address: instance.private_ip.to_string(),
            power: match instance.state {
                State::Pending | State::Stopped => Power::Off,
                State::Running => Power::Running,
                State::ShuttingDown => Power::ShuttingDown,
                State::Terminated => Power::Terminated,
            },
            seeded: instance.seeded,
        }
    }
}
