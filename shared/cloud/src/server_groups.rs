//! Instance groups on a cloud that has none. A group is the servers that carry its name, its size is the
//! stored `minSize`, and only a [`Refiller`] can create a server.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    fmt,
    sync::{Arc, Mutex},
};

use kops_model::{
    Fault, FaultKind, GroupName, InstanceId, Role, Skipped,
    cloud::{Capabilities, Fleet, FleetGroup, Machine, Pool, Refill},
    snapshot::{Group, Instance},
    spec::{GroupSpec, InstanceGroup, Specs},
};
use kops_provider::{Findings, GroupWork, Obstacle, ObstacleKind, Refiller};

use crate::{ConnectOptions, locked};

const NO_REFILLER: &str = "only kOps can create a server on this cloud, and this command does not run it";

/// How often a refill may succeed and create nothing.
const MAX_FRUITLESS_REFILLS: usize = 2;

pub(crate) const CAPABILITIES: Capabilities = {
    let mut capabilities = Capabilities::new("server", "the project");
    capabilities.refill = Refill::OnRequest;
    capabilities
};

/// The `provider_data` of a server that the cloud would refuse to delete. It has the remedy.
pub(crate) struct Protected(pub(crate) String);

pub(crate) struct ServerGroups {
    pub(crate) specs: Specs,
    refiller: Option<Arc<dyn Refiller>>,
    /// The group of each server that a reading has shown.
    seen: Mutex<BTreeMap<InstanceId, GroupName>>,
    /// For each refill so far, its group and the servers that the group had.
    refills: Mutex<Vec<(GroupName, Vec<InstanceId>)>>,
}

/// `minSize`, with kOps' default.
pub(crate) fn min_size(spec: &InstanceGroup) -> usize {
    spec.spec.min_size.map_or(if spec.spec.role == Role::Node { 2 } else { 1 }, |size| size as usize)
}

impl ServerGroups {
    pub(crate) fn new(options: &ConnectOptions<'_>) -> Self {
        Self {
            specs: options.specs.clone(),
            refiller: options.refiller.clone(),
            seen: Mutex::default(),
            refills: Mutex::default(),
        }
    }

    pub(crate) fn cluster(&self) -> &str {
        &self.specs.cluster.name
    }

    /// Sorts `servers` into the groups that they name.
    pub(crate) fn fleet(&self, servers: Vec<(GroupName, Machine)>) -> Fleet {
        let mut seen = locked(&self.seen);
        seen.extend(servers.iter().map(|(group, machine)| (machine.id.clone(), group.clone())));
        let groups = self.specs.groups.iter().map(|spec| {
            let mut group = FleetGroup::new(spec.clone(), format!("of {}", spec.name));
            let own = servers.iter().filter(|(name, _)| *name == spec.name);
            group.machines = own.map(|(_, machine)| machine.clone()).collect();
            let mut pool = Pool::default();
            (pool.min, pool.desired) = (min_size(spec), min_size(spec));
            pool.max = spec.spec.max_size.map_or(pool.min, |size| size as usize);
            // A project without any of the cluster's servers may be the wrong one, and must not be refilled.
            group.pool = (!seen.is_empty()).then_some(pool);
            group
        });
        Fleet::new(CAPABILITIES, groups.collect())
    }

    /// kOps' dry run does not look for the image and the machine type. `what_is_missing` names the one that
    /// the cloud does not have.
    pub(crate) async fn obstacles(
        &self,
        work: &[GroupWork<'_>],
        what_is_missing: impl AsyncFn(&GroupSpec) -> Result<Option<String>, Fault>,
    ) -> Findings {
        let (mut findings, mut answers) = (Findings::default(), BTreeMap::new());
        for GroupWork { group, selected, .. } in work {
            findings.obstacles.extend(above_min_size(group));
            findings.obstacles.extend(selected.iter().filter_map(|instance| protection(instance)));
            let (spec, key) = (&group.spec.spec, (&group.spec.spec.image, &group.spec.spec.machine_type));
            if let Entry::Vacant(entry) = answers.entry(key) {
                entry.insert(what_is_missing(spec).await);
            }
            match &answers[&key] {
                Ok(None) => {}
                Ok(Some(missing)) => {
                    let message = format!(
                        "the cloud has no {missing}, so kOps could not create its servers; edit the group"
                    );
                    findings.obstacles.push(Obstacle::new(ObstacleKind::NoRefill, group.name(), message));
                }
                Err(fault) => findings.skipped.push(Skipped::new("images and machine types", fault)),
            }
        }
        let checked = match &self.refiller {
            _ if work.is_empty() => Ok(()),
            Some(refiller) => refiller.check().await,
            None => Err(NO_REFILLER.into()),
        };
        if let Err(message) = checked {
            findings.obstacles.push(Obstacle::new(ObstacleKind::NoRefill, self.cluster(), message));
        }
        findings
    }

    /// Fails if the group of the server `id` could not be refilled.
    pub(crate) async fn prove_refill(&self, id: &InstanceId) -> Result<(), Fault> {
        let Some(group) = locked(&self.seen).get(id).cloned() else { return Ok(()) };
        let step = format!("prove that {group} can be refilled");
        let proof = self.refiller(&step)?.prove(&group).await;
        proof.map_err(|cause| Fault::new(FaultKind::Denied, step, cause))
    }

    /// Comes before each deletion.
    pub(crate) async fn require_proven_refill(&self, id: &InstanceId) -> Result<(), Fault> {
        self.refiller(&format!("delete {id}"))?.require_proof().await
    }

    pub(crate) async fn refill(&self, group: &Group) -> Result<(), Fault> {
        let step = format!("refill {}", group.name());
        let attempt = (group.name().clone(), Vec::from_iter(group.instances.iter().map(|it| it.id.clone())));
        if locked(&self.refills).iter().filter(|earlier| **earlier == attempt).count()
            >= MAX_FRUITLESS_REFILLS
        {
            let cause = format!("that has succeeded {MAX_FRUITLESS_REFILLS} times and created no server");
            return Err(Fault::new(FaultKind::Rejected, step, cause));
        }
        self.refiller(&step)?.refill(group.name()).await?;
        locked(&self.refills).push(attempt);
        Ok(())
    }

    fn refiller(&self, step: &str) -> Result<&dyn Refiller, Fault> {
        self.refiller.as_deref().ok_or_else(|| Fault::new(FaultKind::Rejected, step, NO_REFILLER))
    }
}

fn above_min_size(group: &Group) -> Option<Obstacle> {
    let (servers, size) = (group.attached().count(), group.desired());
    let message = format!(
        "it has {servers} servers, and kOps refills it only to its minSize of {size}, so it would shrink; raise minSize"
    );
    (servers > size).then(|| Obstacle::new(ObstacleKind::NoReplacement, group.name(), message))
}

fn protection(instance: &Instance) -> Option<Obstacle> {
    let Protected(message) = instance.provider_data.as_ref()?.downcast_ref()?;
    Some(Obstacle::new(ObstacleKind::TerminationProtection, &instance.id, message.clone()))
}

impl fmt::Debug for ServerGroups {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServerGroups").field("cluster", &self.cluster()).finish_non_exhaustive()
    }
}
