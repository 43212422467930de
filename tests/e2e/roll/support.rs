//! What the tests of a roll share: a way to pause it at a chosen write, and assertions on how it ended.

use std::{
    path::PathBuf,
    process::Command,
    sync::mpsc::{self, Receiver, Sender},
    time::Instant,
};

use kops_lab::{
    ApiRequest, Budget, EventKind, Lab, Object,
    aws::{Call, Target, TargetState},
};
use serde_json::{Value, json};

use crate::plugin::{Ended, Running, SHORT_DELAYS, kubectl};

pub const CONTROL_PLANE: [&str; 3] =
    ["control-plane-us-east-1a", "control-plane-us-east-1b", "control-plane-us-east-1c"];
pub const WITHOUT_SURGE: &str = "--max-surge 0 --max-unavailable 1";
pub const LEASE: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/kops-rolling-update";

/// The IAM actions that kOps' own rolling update needs.
pub const KOPS_ACTIONS: [&str; 18] = [
    "autoscaling:DescribeAutoScalingGroups",
    "autoscaling:DescribeTags",
    "autoscaling:DescribeWarmPool",
    "autoscaling:DetachInstances",
    "ec2:CreateTags",
    "ec2:DescribeAvailabilityZones",
    "ec2:DescribeInstances",
    "ec2:DescribeLaunchTemplates",
    "ec2:DescribeRegions",
    "ec2:TerminateInstances",
    "elasticloadbalancing:DeregisterInstancesFromLoadBalancer",
    "elasticloadbalancing:DeregisterTargets",
    "elasticloadbalancing:DescribeInstanceHealth",
    "elasticloadbalancing:DescribeLoadBalancers",
    "elasticloadbalancing:DescribeTags",
    "elasticloadbalancing:DescribeTargetHealth",
    "s3:GetObject",
    "s3:ListBucket",
];

/// A write whose answer is held back. It takes effect even if the roll is killed meanwhile.
pub enum Write {
    Api(ApiRequest),
    Aws(Call),
}

impl Write {
    /// Whether it is this AWS action, or an API request with this in its path.
    pub fn is(&self, name: &str) -> bool {
        match self {
            Self::Api(request) => request.status < 300 && request.path.contains(name),
            Self::Aws(call) => call.action == name,
        }
    }
}

/// Holds back the answer to each write until the test has seen it.
pub struct WriteBarrier(Receiver<(Write, Sender<()>)>);

impl WriteBarrier {
    /// The test must not use the simulated AWS until `on_write` returns, since a held call keeps it locked.
    pub fn install(lab: &Lab) -> Self {
        let (sender, writes) = mpsc::channel();
        let hold = move |write| {
            let (release, released) = mpsc::channel();
            _ = sender.send((write, release));
            _ = released.recv();
        };
        let hold_call = hold.clone();
        lab.front().after_request(move |request| {
            if request.is_write() {
                hold(Write::Api(request.clone()));
            }
        });
        lab.aws().before_call(Box::new(move |call, _| {
            if call.is_write() {
                hold_call(Write::Aws(call.clone()));
            }
        }));
        Self(writes)
    }

    /// Lets writes pass up to the first that is `wanted`, and runs `act` before that one is answered.
    #[track_caller]
    pub fn on_write(self, mut wanted: impl FnMut(&Write) -> bool, act: impl FnOnce()) {
        let began = Instant::now();
        loop {
            let left = (Lab::TIMEOUT * 2).saturating_sub(began.elapsed());
            let (write, _release) = self.0.recv_timeout(left).expect("the awaited write");
            if wanted(&write) {
                return act();
            }
        }
    }
}

/// Presses Ctrl-C.
pub fn interrupt(running: &Running) {
    let kill = format!("kill -INT {}", running.child.id());
    assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
}

/// The sorted instances of these groups.
pub fn instances(lab: &Lab, groups: &[&str]) -> Vec<String> {
    sorted(groups.iter().flat_map(|group| lab.instances(group)))
}

pub fn sorted(names: impl IntoIterator<Item = impl Into<String>>) -> Vec<String> {
    let mut names: Vec<_> = names.into_iter().map(Into::into).collect();
    names.sort();
    names
}

/// The instances that calls have ended since recording began, sorted.
pub fn terminated(lab: &Lab) -> Vec<String> {
    sorted(lab.recorder().nodes(EventKind::Terminated))
}

/// The instance of each event of one kind, sorted.
pub fn instances_with_event(ended: &Ended, kind: &str) -> Vec<String> {
    sorted(ended.events().iter().filter(|event| event["event"] == kind).map(|event| event["instance"].text()))
}

pub fn node_path(name: &str) -> String {
    format!("/api/v1/nodes/{name}")
}

pub fn lock_holder(lab: &Lab) -> Option<String> {
    lab.find(LEASE)?["spec"]["holderIdentity"].as_str().map(Into::into)
}

/// Frees the lock of a killed roll, so that the next run need not wait for the Lease to expire.
pub fn clear_dead_holder(lab: &Lab) {
    lab.patch(LEASE, json!({"spec": {"holderIdentity": null}}));
}

/// The only blocker in a JSON plan.
#[track_caller]
pub fn only_blocker(plan: &Ended) -> Value {
    let blockers = plan.json()["blockers"].take();
    assert_eq!(blockers.each().len(), 1, "{blockers}");
    blockers[0].clone()
}

/// Puts a group behind a classic load balancer of its own name.
pub fn add_classic_balancer(lab: &Lab, group: &str) {
    let asg = lab.asg(group);
    lab.aws().with(|world| {
        let name = world.add_classic(group);
        let healthy = Target { state: TargetState::Healthy, since: Instant::now() };
        world.balancer(&name).targets = world.members(&asg).into_iter().map(|id| (id, healthy)).collect();
        world.group(&asg).classic.push(name);
        world.reset_lowest_healthy();
    });
}

/// A kubeconfig with the rights that kOps needs, and the Lease. They do not include listing budgets.
pub fn kubeconfig_with_the_rights_of_kops(lab: &Lab) -> PathBuf {
    let (version, metadata) = ("rbac.authorization.k8s.io/v1", json!({"name": "kops"}));
    lab.apply(json!({"apiVersion": version, "kind": "ClusterRole", "metadata": metadata, "rules": [
        {"apiGroups": [""], "resources": ["nodes"], "verbs": ["list", "patch"]},
        {"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "get"]},
        {"apiGroups": [""], "resources": ["pods/eviction"], "verbs": ["create"]},
        {"apiGroups": ["apps"], "resources": ["daemonsets"], "verbs": ["get"]},
        {"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": ["create"]},
        {"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": ["get", "update"],
            "resourceNames": ["kops-rolling-update"]},
    ]}));
    lab.apply(json!({
        "apiVersion": version, "kind": "ClusterRoleBinding", "metadata": metadata,
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "kops"},
        "subjects": [{"kind": "ServiceAccount", "name": "kops", "namespace": "default"}],
    }));
    lab.service_account_kubeconfig("default", "kops")
}

/// Deploys an app with no budget whose pods are sure to start on different nodes, and to move to new ones.
pub fn deploy_one_per_node(lab: &Lab, app: &str, replicas: usize) {
    lab.deploy_with(app, replicas, Budget::None, |pod| {
        let apart =
            json!({"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": app}}});
        pod["spec"]["affinity"]["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"] =
            json!([apart]);
    });
    lab.wait_for_deployment(app);
}

/// `abort --yes` with [`SHORT_DELAYS`] and these further arguments.
pub fn abort(lab: &Lab, args: &str) -> Command {
    kubectl(lab, &format!("kops-rolling-update abort --yes {} {args}", SHORT_DELAYS.join(" ")))
}

#[track_caller]
pub fn assert_nothing_changed(lab: &Lab) {
    let writes = (lab.front().writes(), lab.aws().with(|world| world.writes()));
    assert!(writes.0.is_empty() && writes.1.is_empty(), "{writes:#?}");
}

/// Exactly `old` was terminated, with no violation; `groups` have their old size; no mark or lock is left.
#[track_caller]
pub fn assert_replaced(lab: &Lab, groups: &[&str], old: &[String]) {
    lab.recorder().assert_no_violations();
    assert_eq!(terminated(lab), old);
    let new = instances(lab, groups);
    assert_eq!(new.len(), old.len());
    assert!(new.iter().all(|id| lab.node(id).is_some_and(|node| node.is_ready())), "{new:?}");
    assert_eq!(lab.recorder().leftovers(), [""; 0]);
    assert_eq!(lock_holder(lab), None);
}
