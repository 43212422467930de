//! Checks each change to a Node, a pod or an instance as it happens.
//!
//! Terminations arrive with the AWS world locked, so nothing here locks the world while holding the record.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use serde_json::Value;
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::limits::{self, covers, is_healthy};
use super::moves::Moves;
use super::{Event, EventKind, Record, Rules, is_tainted};
use crate::client::{Client, pods_on_path};
use crate::machine::Machines;
use crate::objects::{EXCLUDE_LABEL, NODES, PODS, needs_eviction};
use crate::watch_cache::WatchCache;
use crate::{Fleet, Locked, Machine, Object, Power, Role, Store, termination_handler};

/// The end of an instance.
pub(crate) struct Termination {
    /// As it was just before.
    pub machine: Machine,
    pub by_call: bool,
    pub still_in_balancers: Vec<String>,
}

pub(crate) struct Checker {
    pub nodes: Arc<WatchCache>,
    pub pods: Arc<WatchCache>,
    pub(super) client: Client,
    pub(super) store: Store,
    pub(super) machines: Machines,
    pub(super) runtime: Handle,
    pub(super) record: Mutex<Record>,
    pub(super) rules: Mutex<Rules>,
    /// Terminations whose consistent reads are still under way.
    pub(super) pending_termination_checks: watch::Sender<usize>,
    pub(super) fleet: Fleet,
    pub(super) moves: Mutex<Moves>,
    budgets: Arc<WatchCache>,
    workloads: [Arc<WatchCache>; 2],
    ended: Mutex<BTreeSet<String>>,
}

impl Checker {
    pub fn start(client: &Client, fleet: Fleet, store: Store, machines: Machines) -> Arc<Self> {
        let follow = |path| WatchCache::follow(client, path);
        let checker = Arc::new(Self {
            nodes: follow(NODES),
            pods: follow(PODS),
            budgets: follow("/apis/policy/v1/poddisruptionbudgets"),
            workloads: ["/apis/apps/v1/deployments", "/apis/apps/v1/statefulsets"].map(follow),
            client: client.clone(),
            store,
            machines,
            fleet,
            runtime: Handle::current(),
            record: Mutex::default(),
            rules: Mutex::default(),
            pending_termination_checks: watch::Sender::new(0),
            ended: Mutex::default(),
            moves: Mutex::default(),
        });
        let listen = |cache: &WatchCache, judge: fn(&Self, &Value, &Value)| {
            let checker = Arc::downgrade(&checker);
            cache.listen(move |old, new| {
                checker.upgrade().iter().for_each(|checker| judge(checker, old, new))
            });
        };
        listen(&checker.nodes, Self::node_changed);
        listen(&checker.pods, Self::pod_changed);
        checker
    }

    /// On GCE a new instance may have the name of one that has ended.
    pub fn launched(&self, id: &str) {
        if self.fleet.host(id).is_some_and(|host| host.is_namesake) {
            self.ended.locked().remove(id);
            self.record.locked().originals.remove(id);
        }
    }

    pub fn terminated(self: &Arc<Self>, Termination { machine, by_call, still_in_balancers }: Termination) {
        let id = &machine.id;
        if !self.ended.locked().insert(id.clone()) {
            return;
        }
        self.add_event(id, if by_call { EventKind::Terminated } else { EventKind::Lost });
        if !by_call {
            return;
        }
        if !self.record.locked().originals.contains(id) {
            self.add_violation(format!("{id} was terminated, though it was launched after recording began"));
        }
        if machine.role == Role::ControlPlane {
            for other in self.members_down().iter().filter(|&group| *group != machine.group) {
                self.add_violation(format!("{id} was terminated while the etcd member of {other} was down"));
            }
        }
        let works = self.fleet.host(id).is_some_and(|host| host.joined && !host.faults.dead);
        if !works || machine.power != Power::Running {
            return;
        }
        // Deregistering the only API server would just lengthen the outage.
        let is_peer = |other: &Machine| other.role == Role::ControlPlane && other.group != machine.group;
        if machine.role != Role::ControlPlane || self.fleet.hosts().iter().any(|host| is_peer(&host.machine))
        {
            for balancer in still_in_balancers {
                self.add_violation(format!("{id} was terminated while in the load balancer {balancer}"));
            }
        }
        self.check_moved_workloads(id);
        self.pending_termination_checks.send_modify(|open| *open += 1);
        let (checker, ended) = (self.clone(), self.ended.locked().clone());
        self.runtime.spawn(async move {
            if let Err(error) = checker.check_termination(&machine, &ended).await {
                checker.add_violation(format!(
                    "the termination of {} could not be checked: {error:#}",
                    machine.id
                ));
            }
            checker.pending_termination_checks.send_modify(|open| *open -= 1);
        });
    }

    /// Reads from the API server, since a watch cache may be older than what the terminating client saw.
    async fn check_termination(&self, machine: &Machine, ended: &BTreeSet<String>) -> Result<()> {
        let (id, pods_path) = (&machine.id, pods_on_path(&machine.id));
        let (pods, nodes) = tokio::try_join!(self.client.list(&pods_path), self.client.list(NODES))?;
        let (returned, undrained): (Vec<_>, Vec<_>) =
            pods.iter().filter(|pod| needs_eviction(pod)).partition(|pod| self.moves.locked().came_back(pod));
        // Evicting these again would be futile, so they may end with the node if their budgets allow.
        returned.into_iter().filter(|pod| is_healthy(pod)).for_each(|pod| self.check_budgets(pod, Some(id)));
        let undrained: Vec<_> = undrained.into_iter().map(full_name).collect();
        if !undrained.is_empty() {
            self.add_violation(format!("{id} was terminated with pods on it: {}", undrained.join(", ")));
        }
        self.check_order(machine, "terminated");
        if nodes.iter().any(|node| node.name() == id && self.takes_pods(node, machine)) {
            let left = nodes
                .iter()
                .filter(|node| self.serves_group(node, &machine.group) && !ended.contains(node.name()));
            self.check_capacity(machine, "terminated", left.count());
        }
        Ok(())
    }

    fn node_changed(&self, old: &Value, new: &Value) {
        if new.is_null() {
            return self.add_event(old.name(), EventKind::Deleted);
        }
        let id = new.name();
        if new.is_ready() != old.is_ready() {
            self.add_event(id, if new.is_ready() { EventKind::Ready } else { EventKind::Unready });
        }
        if is_tainted(new) && !is_tainted(old) {
            self.add_event(id, EventKind::Tainted);
        }
        if new.is_cordoned() == old.is_cordoned() {
            return;
        }
        if old.is_cordoned() {
            return self.add_event(id, EventKind::Uncordoned);
        }
        if new["metadata"]["labels"][EXCLUDE_LABEL] == termination_handler::NAME && !self.is_alive(id) {
            return;
        }
        self.add_event(id, EventKind::Cordoned);
        let draining = self
            .nodes
            .matching(|node| node.is_cordoned() && (node.name() == id || self.is_alive(node.name())));
        self.update(|record| record.most_draining = record.most_draining.max(draining.len()));
        if let Some(host) = self.fleet.host(id).filter(|host| old.is_ready() && !host.faults.dead) {
            self.check_order(&host.machine, "cordoned");
            // If the instance has already ended, this event is late, and a count would include later changes.
            if self.is_alive(id) && self.takes_pods(old, &host.machine) {
                let left = self.nodes.matching(|node| {
                    self.serves_group(node, &host.machine.group) && self.is_alive(node.name())
                });
                self.check_capacity(&host.machine, "cordoned", left.len());
            }
        }
    }

    fn pod_changed(&self, old: &Value, new: &Value) {
        self.moves.locked().saw(new);
        if old.is_null() || old.is_terminating() {
            return;
        }
        if is_healthy(old)
            && !is_healthy(new)
            && let Some(app) = old["metadata"]["labels"]["app"].as_str()
        {
            let ready = self.ready_pods(old.namespace(), app);
            self.update(|record| {
                let lowest = record.lowest_ready.entry((old.namespace().into(), app.into())).or_insert(ready);
                *lowest = ready.min(*lowest);
            });
        }
        // A pod that vanishes with its machine is covered by the check of that termination.
        let is_removed = new.is_terminating() || (new.is_null() && self.is_alive(old.node_name()));
        if !is_removed || !needs_eviction(old) {
            return;
        }
        self.add_event(old.node_name(), EventKind::PodLeaving(full_name(old)));
        let node = old.node_name();
        let pods_on_node = self.pods.matching(|pod| pod.node_name() == node);
        self.moves.locked().removed(old, &pods_on_node);
        let leaving = self.pods.matching(|pod| pod.is_terminating() && needs_eviction(pod));
        let evicting = self.nodes.matching(|node| {
            node.is_cordoned()
                && self.is_alive(node.name())
                && leaving.iter().any(|pod| pod.node_name() == node.name())
        });
        self.update(|record| record.most_evicting = record.most_evicting.max(evicting.len()));
        if is_healthy(old) {
            self.check_budgets(old, None);
        }
        // A rollback moves unready pods off the new nodes at once, since those get no traffic.
        let is_rolled_back =
            !old.is_ready() && self.fleet.host(node).is_some_and(|host| !host.machine.seeded);
        let is_cordoned = !self.nodes.matching(|it| it.name() == node && it.is_cordoned()).is_empty();
        if self.is_alive(node) && is_cordoned && !is_rolled_back {
            self.check_traffic_has_left(node, &full_name(old));
        }
    }

    fn check_moved_workloads(&self, id: &str) {
        let originals = self.record.locked().originals.clone();
        let on_new_nodes =
            self.pods.matching(|pod| !originals.contains(pod.node_name()) && !pod.is_terminating());
        let failing = on_new_nodes.iter().find(|pod| self.moves.locked().fails_after_move(pod));
        if let Some(pod) = failing {
            self.add_violation(format!(
                "{id} was terminated while the moved pod {} failed on a new node",
                full_name(pod)
            ));
        }
    }

    /// The pods on `ended_node` count as unhealthy, whatever their status is.
    fn check_budgets(&self, removed: &Value, ended_node: Option<&str>) {
        for budget in self.budgets.matching(|budget| covers(budget, removed.namespace(), removed)) {
            let pods =
                self.pods.matching(|pod| covers(&budget, pod.namespace(), pod) && !pod.is_terminating());
            let owns =
                |workload: &Value| covers(&budget, workload.namespace(), &workload["spec"]["template"]);
            let owners = self.workloads.iter().flat_map(|cache| cache.matching(owns));
            let replicas = owners.filter_map(|owner| owner["spec"]["replicas"].as_u64()).reduce(|a, b| a + b);
            let required =
                limits::pods_required(&budget, replicas.map_or(pods.len() + 1, |count| count as usize));
            let healthy =
                pods.iter().filter(|pod| is_healthy(pod) && Some(pod.node_name()) != ended_node).count();
            if healthy < required {
                let (budget, pod) = (full_name(&budget), removed.name());
                self.add_violation(format!("budget {budget} was broken: without {pod}, {healthy} of the required {required} pods are healthy"));
            }
        }
    }

    fn check_order(&self, machine: &Machine, action: &str) {
        if machine.role != Role::Node || !self.rules.locked().control_plane_first {
            return;
        }
        let any_outdated = self.store.aws.with(|world| {
            let mut live =
                world.instances.values().filter(|it| it.role == Role::ControlPlane && it.ended.is_none());
            live.any(|it| {
                it.asg.as_ref().is_none_or(|asg| it.template_version != world.templates[asg].latest)
            })
        });
        if any_outdated || !self.members_down().is_empty() {
            self.add_violation(format!(
                "the worker {} was {action} before the control plane was done",
                machine.id
            ));
        }
    }

    /// Includes a member whose instance has ended, but is kept running by Auto Scaling.
    fn members_down(&self) -> Vec<String> {
        let terminating = self.fleet.hosts().into_iter().filter(|host| {
            host.machine.role == Role::ControlPlane && host.serves() && !self.is_alive(&host.machine.id)
        });
        terminating.map(|host| host.machine.group).chain(self.fleet.members_down()).collect()
    }

    pub(super) fn ready_pods(&self, namespace: &str, app: &str) -> usize {
        let is_of_app = |pod: &Value| pod.namespace() == namespace && pod["metadata"]["labels"]["app"] == app;
        self.pods.matching(|pod| is_of_app(pod) && is_healthy(pod)).len()
    }

    pub(super) fn is_alive(&self, id: &str) -> bool {
        !self.ended.locked().contains(id)
    }

    fn update(&self, edit: impl FnOnce(&mut Record)) {
        edit(&mut self.record.locked());
    }

    fn add_event(&self, node: &str, kind: EventKind) {
        self.update(|record| {
            let at = record.began.map(|began| began.elapsed()).unwrap_or_default();
            record.timeline.push(Event { at, node: node.into(), kind });
        });
    }

    pub(super) fn add_violation(&self, violation: String) {
        self.update(|record| record.violations.push(violation));
    }
}

fn full_name(object: &Value) -> String {
    format!("{}/{}", object.namespace(), object.name())
}
