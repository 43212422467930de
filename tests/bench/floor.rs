//! The floor, a lower bound for a roll's time: a script that makes the same changes with no safety checks.
//!
//! It keeps kOps' order of groups, a surge of 1 and both margins. It shares no code with the plugins,
//! and like a script it panics when a step fails.

use std::{
    sync::Mutex,
    thread::{self, sleep},
    time::{Duration, Instant},
};

use kops_lab::{Lab, Object};
use serde_json::{Value, json};

use crate::measure::DEADLINE;

const POLL: Duration = Duration::from_millis(100);
const MIN_READY: Duration = Duration::from_secs(10);
const POST_DRAIN_DELAY: Duration = Duration::from_secs(5);

struct Script<'a> {
    lab: &'a Lab,
    /// Lets only one node drain at a time.
    drain_lock: Mutex<()>,
}

/// Replaces every instance of these groups, the workers' all at once if `parallel`.
pub fn roll(lab: &Lab, control_plane: &[&str], workers: &[&str], parallel: bool) {
    let script = &Script { lab, drain_lock: Mutex::new(()) };
    control_plane.iter().for_each(|group| script.roll_control_plane(group));
    if parallel {
        thread::scope(|scope| {
            workers.iter().for_each(|group| drop(scope.spawn(|| script.roll_workers(group))))
        });
    } else {
        workers.iter().for_each(|group| script.roll_workers(group));
    }
}

/// Replaces the instances of one group: the canary boots first, and then all the rest at once.
pub fn roll_wide(lab: &Lab, group: &str) {
    let (script, old) = (&Script { lab, drain_lock: Mutex::new(()) }, lab.instances(group));
    script.taint(&old);
    script.detach(group, &old[0]);
    script.await_replacements(group, &old, 1);
    old[1..].iter().for_each(|id| script.detach(group, id));
    thread::scope(|scope| {
        scope.spawn(|| script.drain_and_terminate(&old[0]));
        script.await_replacements(group, &old, old.len());
        old[1..].iter().for_each(|id| drop(scope.spawn(|| script.drain_and_terminate(id))));
    });
}

impl Script<'_> {
    fn roll_control_plane(&self, group: &str) {
        let old = self.lab.instances(group);
        for (done, id) in old.iter().enumerate() {
            self.drain_and_terminate(id);
            self.await_replacements(group, &old, done + 1);
        }
    }

    fn roll_workers(&self, group: &str) {
        let old = self.lab.instances(group);
        self.taint(&old);
        for (done, id) in old.iter().enumerate() {
            self.detach(group, id);
            self.await_replacements(group, &old, done + 1);
            self.drain_and_terminate(id);
        }
    }

    /// Without the taint, pods would land on old nodes and have to move again.
    fn taint(&self, nodes: &[String]) {
        let taint = json!({"key": "kops.k8s.io/scheduled-for-update", "effect": "PreferNoSchedule"});
        for id in nodes {
            self.lab.patch(&format!("/api/v1/nodes/{id}"), json!({"spec": {"taints": [taint]}}));
        }
    }

    fn detach(&self, group: &str, id: &str) {
        self.aws(&format!(
            "Version=2011-01-01&Action=DetachInstances&AutoScalingGroupName={}\
             &InstanceIds.member.1={id}&ShouldDecrementDesiredCapacity=false",
            self.lab.asg(group)
        ));
    }

    /// Waits until `count` new Nodes can take pods and their daemon and static pods are Ready, and then for
    /// `MIN_READY`.
    fn await_replacements(&self, group: &str, old: &[String], count: usize) {
        let is_healthy = |node: &&String| {
            let mut pods = self.lab.pods_on(node);
            pods.retain(|pod| !is_evictable(pod));
            !pods.is_empty()
                && pods.iter().all(Object::is_ready)
                && self.lab.node(node).is_some_and(|node| takes_pods(&node))
        };
        poll("a replacement", || {
            let nodes = self.lab.ready_nodes(group);
            nodes.iter().filter(|node| !old.contains(node)).filter(is_healthy).count() >= count
        });
        sleep(MIN_READY);
    }

    fn drain_and_terminate(&self, id: &str) {
        let drain_lock = self.drain_lock.lock();
        self.lab.patch(&format!("/api/v1/nodes/{id}"), json!({"spec": {"unschedulable": true}}));
        poll("an empty node", || {
            let mut pods = self.lab.pods_on(id);
            pods.retain(is_evictable);
            pods.iter().filter(|pod| !pod.is_terminating()).for_each(|pod| self.evict(pod));
            pods.is_empty()
        });
        drop(drain_lock);
        sleep(POST_DRAIN_DELAY);
        self.aws(&format!("Version=2016-11-15&Action=TerminateInstances&InstanceId.1={id}"));
    }

    fn evict(&self, pod: &Value) {
        let path = format!("/api/v1/namespaces/{}/pods/{}/eviction", pod.namespace(), pod.name());
        let eviction =
            json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name()}});
        let (status, answer) = self.lab.request("POST", &path, eviction);
        assert!(matches!(status, 200 | 201 | 404 | 429), "POST {path}: {answer}");
    }

    fn aws(&self, query: &str) {
        let (status, answer) = self.lab.aws().call(query);
        assert_eq!(status, 200, "{query}: {answer}");
    }
}

/// A new Node is Ready before the controllers have lifted its taints. Only the taint of its role stays.
fn takes_pods(node: &Value) -> bool {
    node["spec"]["taints"].each().all(|taint| taint["key"].text().starts_with("node-role.kubernetes.io/"))
}

/// Whether a drain moves this pod. The others belong to their node.
fn is_evictable(pod: &Value) -> bool {
    pod["metadata"]["ownerReferences"][0]["kind"] == "ReplicaSet"
}

fn poll(what: &str, holds: impl Fn() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < DEADLINE, "the floor timed out waiting for {what}");
        sleep(POLL);
    }
}
