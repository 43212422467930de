//! The floor: how long the roll takes for a script that checks nothing but what it awaits.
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
const HEALTH: Duration = Duration::from_secs(10);
const AFTER_DRAIN: Duration = Duration::from_secs(5);

struct Script<'a> {
    lab: &'a Lab,
    /// Held by the one node that may evict.
    turn: Mutex<()>,
}

/// Replaces every instance of these groups, the workers' all at once if `parallel`.
pub fn roll(lab: &Lab, control_plane: &[&str], workers: &[&str], parallel: bool) {
    let script = &Script { lab, turn: Mutex::new(()) };
    control_plane.iter().for_each(|group| script.roll_control_plane(group));
    if parallel {
        thread::scope(|scope| {
            workers.iter().for_each(|group| drop(scope.spawn(|| script.roll_workers(group))))
        });
    } else {
        workers.iter().for_each(|group| script.roll_workers(group));
    }
}

impl Script<'_> {
    fn roll_control_plane(&self, group: &str) {
        let old = self.lab.instances(group);
        for (done, id) in old.iter().enumerate() {
            self.retire(id);
            self.await_replacements(group, &old, done + 1);
        }
    }

    fn roll_workers(&self, group: &str) {
        let (old, asg) = (self.lab.instances(group), self.lab.asg(group));
        // Without the taint, pods would land on old nodes and have to move again.
        let taint = json!({"key": "kops.k8s.io/scheduled-for-update", "effect": "PreferNoSchedule"});
        for id in &old {
            self.lab.patch(&format!("/api/v1/nodes/{id}"), json!({"spec": {"taints": [taint]}}));
        }
        for (done, id) in old.iter().enumerate() {
            self.aws(&format!(
                "Version=2011-01-01&Action=DetachInstances&AutoScalingGroupName={asg}\
                 &InstanceIds.member.1={id}&ShouldDecrementDesiredCapacity=false"
            ));
            self.await_replacements(group, &old, done + 1);
            self.retire(id);
        }
    }

    /// Health starts once a Node can take pods, and its own run: its daemon, and on the control plane etcd
    /// and the rest.
    fn await_replacements(&self, group: &str, old: &[String], count: usize) {
        let is_healthy = |node: &&String| {
            let mut pods = self.lab.pods_on(node);
            pods.retain(|pod| !moves(pod));
            !pods.is_empty()
                && pods.iter().all(Object::is_ready)
                && self.lab.node(node).is_some_and(|node| takes_pods(&node))
        };
        poll("a replacement", || {
            let nodes = self.lab.ready_nodes(group);
            nodes.iter().filter(|node| !old.contains(node)).filter(is_healthy).count() >= count
        });
        sleep(HEALTH);
    }

    fn retire(&self, id: &str) {
        let turn = self.turn.lock();
        self.lab.patch(&format!("/api/v1/nodes/{id}"), json!({"spec": {"unschedulable": true}}));
        poll("an empty node", || {
            let mut pods = self.lab.pods_on(id);
            pods.retain(moves);
            pods.iter().filter(|pod| !pod.is_terminating()).for_each(|pod| self.evict(pod));
            pods.is_empty()
        });
        drop(turn);
        sleep(AFTER_DRAIN);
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

/// A new Node is Ready before the controllers have lifted its taints. Only its role's stays.
fn takes_pods(node: &Value) -> bool {
    node["spec"]["taints"].each().all(|taint| taint["key"].text().starts_with("node-role.kubernetes.io/"))
}

/// Whether a drain moves this pod. The others belong to their node.
fn moves(pod: &Value) -> bool {
    pod["metadata"]["ownerReferences"][0]["kind"] == "ReplicaSet"
}

fn poll(what: &str, holds: impl Fn() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < DEADLINE, "the floor waited in vain for {what}");
        sleep(POLL);
    }
}
