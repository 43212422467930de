//! The things that exist in the simulated account. Tests may change any public field.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::time::{Duration, Instant, SystemTime};

/// Values by tag key.
pub type Tags = BTreeMap<String, String>;

/// An instance group's role in kOps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Role {
    /// Runs etcd and the API server. Its group is named `<group>.masters.<cluster>`.
    ControlPlane,
    /// Runs only the API server. Its group is named `<group>.apiservers.<cluster>`.
    ApiServer,
    /// A worker. Its group is named `<group>.<cluster>`.
    Node,
    /// An SSH gateway, which never becomes a Node. Its group is named like a worker's.
    Bastion,
}

/// What [`World::add_group`](super::World::add_group) builds.
#[derive(Clone, Debug)]
pub struct GroupSetup {
    /// The cluster's name.
    pub cluster: String,
    /// The instance group's name.
    pub name: String,
    /// The instance group's role.
    pub role: Role,
    /// Minimum, maximum and desired size, and the number of instances to begin with.
    pub size: usize,
    /// The availability zone. Empty means the region's first.
    pub zone: String,
    /// ARNs from [`World::add_target_group`](super::World::add_target_group).
    pub target_groups: Vec<String>,
    /// Names given to [`World::add_classic`](super::World::add_classic).
    pub classic: Vec<String>,
}

impl GroupSetup {
    /// A group in the region's first zone, with no load balancers.
    pub fn new(cluster: &str, name: &str, role: Role, size: usize) -> Self {
        let (cluster, name) = (cluster.into(), name.into());
        Self { cluster, name, role, size, zone: String::new(), target_groups: vec![], classic: vec![] }
    }
}

/// An Auto Scaling group.
#[derive(Clone, Debug)]
pub struct Group {
    /// The Auto Scaling name, which is also the name of its launch template.
    pub name: String,
    /// The cluster's name.
    pub cluster: String,
    /// The name that kOps knows it by.
    pub instance_group: String,
    /// The instance group's role.
    pub role: Role,
    /// Where it launches.
    pub zone: String,
    /// Raising this launches. Lowering it ends unprotected instances, oldest first.
    pub desired: usize,
    /// The least `desired` that a call may set.
    pub min: usize,
    /// The most `desired` that a call may set.
    pub max: usize,
    /// What it launches from.
    pub launch: Launch,
    /// Honoured: `Launch`, `Terminate`, `HealthCheck`, `ReplaceUnhealthy` and `AddToLoadBalancer`.
    pub suspended: BTreeSet<String>,
    /// While set, launches fail, and a `Failed` activity carries this message.
    pub launch_error: Option<String>,
    /// A hook's name, and how long it keeps running, in `Terminating:Wait`, what Auto Scaling terminates.
    /// By default it is kOps' `<group>-NTHLifecycleHook` of 300 s, which a lab's termination handler completes.
    pub termination_hook: Option<(String, Duration)>,
    /// The status of its latest instance refresh, such as `InProgress`. The refresh itself does nothing.
    pub refresh_status: Option<String>,
    /// `Some("Delete in progress")` for a group on its way out.
    pub status: Option<String>,
    /// The warm pool's size. Launches draw on the pool first, whatever its template, and it refills.
    pub warm_size: usize,
    /// ARNs of its target groups.
    pub target_groups: Vec<String>,
    /// Names of its classic load balancers.
    pub classic: Vec<String>,
    /// Its tags, which new instances inherit.
    pub tags: Tags,
    /// Scaling activities, oldest first.
    pub activities: Vec<Activity>,
}

impl Group {
    pub(crate) fn balancers(&self) -> Vec<String> {
        self.target_groups.iter().chain(&self.classic).cloned().collect()
    }
}

/// What a group launches from. The template is the one in `World::templates` under the group's name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Launch {
    /// The launch template.
    Template(Version),
    /// The launch template, inside a mixed instances policy.
    Mixed(Version),
    /// A launch configuration of this name.
    Configuration(String),
}

/// How a group names a version of its template.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    /// `$Latest`
    Latest,
    /// `$Default`
    Default,
    /// A fixed number.
    Number(u32),
}

/// A launch template.
#[derive(Clone, Debug)]
pub struct Template {
    /// Its `lt-` id.
    pub id: String,
    /// What `$Latest` means.
    pub latest: u32,
    /// What `$Default` means.
    pub default: u32,
    /// The user data of all its versions.
    pub user_data: String,
    /// Its tags.
    pub tags: Tags,
}

/// A scaling activity.
#[derive(Clone, Debug)]
pub struct Activity {
    /// Its id.
    pub id: String,
    /// What the group set out to do.
    pub description: String,
    /// Why it failed, if it did.
    pub error: Option<String>,
    /// When it began.
    pub at: SystemTime,
}

/// An instance's state in EC2.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// Launched less than [`Timing::launch`] ago.
    Pending,
    /// Powered on.
    Running,
    /// Powered off, as in a warm pool.
    Stopped,
    /// Terminating, for [`Timing::shutdown`].
    ShuttingDown,
    /// Gone, though EC2 still lists it.
    Terminated,
}

impl State {
    /// EC2's name for it, such as `shutting-down`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Running => "running",
            Self::Stopped => "stopped",
            Self::ShuttingDown => "shutting-down",
            Self::Terminated => "terminated",
        }
    }
}

/// An EC2 instance. It stays in `World::instances` after it has terminated.
#[derive(Clone, Debug)]
pub struct Instance {
    /// Its `i-` id. The order of ids says nothing of age.
    pub id: String,
    /// The cluster's name.
    pub cluster: String,
    /// The instance group's name.
    pub instance_group: String,
    /// The instance group's role.
    pub role: Role,
    /// Its Auto Scaling group; `None` once detached, and for Karpenter's instances.
    pub asg: Option<String>,
    /// Its state in Auto Scaling: `Pending`, `InService`, `Terminating`, `Terminating:Wait`, `Terminated`,
    /// `Warmed:Stopped`, `Detaching` or `Detached`; empty for Karpenter's. A test may set another, such as
    /// `Standby`.
    pub lifecycle: String,
    /// Its state in EC2.
    pub state: State,
    /// Its availability zone.
    pub zone: String,
    /// An address of its own on loopback, so that whatever dials it stays on this machine.
    pub private_ip: Ipv4Addr,
    /// The launch time that EC2 reports.
    pub launched: SystemTime,
    /// When it was really created, or left the warm pool.
    pub started: Instant,
    /// Whether a test's set-up made it, rather than its group.
    pub seeded: bool,
    /// The template version it was launched from.
    pub template_version: u32,
    /// The launch configuration it was launched from, if not a template.
    pub launch_configuration: Option<String>,
    /// Whether it is protected from scale-in.
    pub protected: bool,
    /// EC2's termination protection. `TerminateInstances` honours it, and Auto Scaling does not.
    pub disable_api_termination: bool,
    /// The units of capacity that it counts for, in a group that has weights.
    pub weight: Option<usize>,
    /// Its tags.
    pub tags: Tags,
    /// What `GetConsoleOutput` returns.
    pub console: String,
    /// Set once its termination is accepted. Auto Scaling may keep it running a while longer, for load balancers
    /// to drain and for its hook.
    pub ended: Option<Ending>,
    /// How many accepted calls, to either service, asked to terminate it.
    pub terminate_calls: u32,
    /// Whether the detach that is under way has yet to reach the load balancers.
    pub(super) owes_deregistration: bool,
    pub(super) state_since: Instant,
    pub(super) lifecycle_since: Instant,
    /// The group that still lists it as in service, and until when.
    pub(super) stale: Option<(String, Instant)>,
}

impl Instance {
    /// Whether it is powered on, as a kubelet would need.
    pub fn is_running(&self) -> bool {
        self.state == State::Running
    }

    /// Whether it is shutting down or terminated.
    pub fn is_gone(&self) -> bool {
        matches!(self.state, State::ShuttingDown | State::Terminated)
    }

    /// Whether it is in a warm pool.
    pub fn is_warm(&self) -> bool {
        self.lifecycle.starts_with("Warmed")
    }

    /// Whether its group counts it towards the desired size, as it does until it notices an end.
    pub(super) fn is_counted(&self) -> bool {
        self.lifecycle == "InService" || self.lifecycle.starts_with("Pending")
    }
}

/// How an instance came to its end.
#[derive(Clone, Debug)]
pub struct Ending {
    /// When.
    pub at: Instant,
    /// Who asked.
    pub by: EndedBy,
    /// Keys in `World::balancers` where it was still registered or draining at that moment.
    pub still_in_balancers: Vec<String>,
}

/// Who ended an instance.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EndedBy {
    /// `TerminateInstances`.
    Ec2Call,
    /// `TerminateInstanceInAutoScalingGroup`.
    AutoScalingCall,
    /// A spot loss or a scale-in.
    Cloud,
}

/// How long things take. A change also applies to what is under way, except for `stale`.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// From `Pending` to running and `InService`. 200 ms by default.
    pub launch: Duration,
    /// Until a group notices that EC2 terminated a member, and replaces it. 300 ms.
    pub notice: Duration,
    /// How long a group goes on listing a terminated or detached instance as `InService`. 100 ms.
    pub stale: Duration,
    /// From registered to healthy. 100 ms.
    pub target_healthy: Duration,
    /// From `shutting-down` to `terminated`. 100 ms.
    pub shutdown: Duration,
}

impl Default for Timing {
    fn default() -> Self {
        let ms = Duration::from_millis;
        Self { launch: ms(200), notice: ms(300), stale: ms(100), target_healthy: ms(100), shutdown: ms(100) }
    }
}

/// An etcd volume. It moves to a running instance of its group once its holder has terminated.
#[derive(Clone, Debug)]
pub struct Volume {
    /// The control-plane group that it belongs to.
    pub asg: String,
    /// The instance that holds it.
    pub attached_to: Option<String>,
    /// While set, it attaches to no new instance.
    pub stuck: bool,
    /// Its tags.
    pub tags: Tags,
}

/// Which API a [`Balancer`] belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BalancerKind {
    /// An ELBv2 target group.
    TargetGroup,
    /// A classic load balancer.
    Classic,
}

/// A target group or a classic load balancer: something that instances register with.
#[derive(Clone, Debug)]
pub struct Balancer {
    /// Which of the two it is.
    pub kind: BalancerKind,
    /// How long a deregistered target drains.
    pub deregistration_delay: Duration,
    /// Targets by instance id, or by `ID:PORT` on another port than the usual 443. One that has drained is
    /// removed.
    pub targets: BTreeMap<String, Target>,
    /// While set, new targets turn unhealthy instead of healthy.
    pub fail_new_targets: bool,
    /// The fewest healthy targets since it was last reset, which `add_group` also does.
    pub lowest_healthy: usize,
    /// Its tags.
    pub tags: Tags,
}

impl Balancer {
    /// How many targets are healthy now.
    pub fn healthy(&self) -> usize {
        self.targets.values().filter(|target| target.state == TargetState::Healthy).count()
    }

    /// The keys of an instance's targets, on any port.
    pub fn keys_of(&self, id: &str) -> Vec<String> {
        self.targets.keys().filter(|key| split_target(key).0 == id).cloned().collect()
    }

    /// Starts `lowest_healthy` afresh from the present count.
    pub fn reset_lowest_healthy(&mut self) {
        self.lowest_healthy = self.healthy();
    }
}

/// The port of every target group.
pub(super) const PORT: u16 = 443;

/// See [`Balancer::targets`].
pub(super) fn target_key(id: &str, port: u16) -> String {
    if port == PORT { id.into() } else { format!("{id}:{port}") }
}

pub(super) fn split_target(key: &str) -> (&str, u16) {
    key.split_once(':').map_or((key, PORT), |(id, port)| (id, port.parse().unwrap_or(PORT)))
}

/// An instance's registration with a [`Balancer`].
#[derive(Clone, Copy, Debug)]
pub struct Target {
    /// Its health.
    pub state: TargetState,
    /// When it entered that state.
    pub since: Instant,
}

/// A call took a healthy target out of a [`Balancer`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Withdrawal {
    /// When the target stopped serving.
    pub at: Instant,
    /// The key in `World::balancers`.
    pub balancer: String,
    /// The target's instance.
    pub instance: String,
    /// How many instances were healthy targets just afterwards.
    pub healthy_left: usize,
    /// The desired size of the groups behind the balancer.
    pub wanted: usize,
}

/// A target's health.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TargetState {
    /// Registered less than [`Timing::target_healthy`] ago, or in a lab has no Node yet.
    Initial,
    /// Serving.
    Healthy,
    /// Failing its checks, until a test says otherwise.
    Unhealthy,
    /// Deregistered, and within the delay.
    Draining,
    /// Still registered, though the instance is shutting down.
    Unused,
}

/// A network load balancer in front of the Kubernetes API.
#[derive(Clone, Debug)]
pub struct ApiBalancer {
    /// Its name.
    pub name: String,
    /// The address that clients are given.
    pub dns_name: String,
    /// Its tags.
    pub tags: Tags,
}

/// An S3 bucket.
#[derive(Clone, Debug)]
pub struct Bucket {
    /// Requests signed for another region are redirected.
    pub region: String,
    /// Objects by key.
    pub objects: BTreeMap<String, Object>,
}

/// An S3 object.
#[derive(Clone, Debug)]
pub struct Object {
    /// Its content.
    pub body: Vec<u8>,
    /// A digest of the content, in quotes.
    pub etag: String,
    /// The `x-amz-server-side-encryption` header it was written with.
    pub encryption: Option<String>,
    /// The `x-amz-acl` header it was written with.
    pub acl: Option<String>,
    /// The KMS key it was written with.
    pub kms_key: Option<String>,
    /// Its explicit ACL, as permissions such as `READ` with a canonical user id. Empty leaves it to its owner.
    pub grants: BTreeSet<(String, String)>,
    /// When it was written.
    pub modified: SystemTime,
}

impl Object {
    pub(super) fn new(body: Vec<u8>) -> Self {
        let digest = ring::digest::digest(&ring::digest::SHA256, &body);
        let hex: String = digest.as_ref()[..16].iter().map(|byte| format!("{byte:02x}")).collect();
        let (kms_key, grants) = Default::default();
        Self {
            kms_key,
            grants,
            body,
            etag: format!("\"{hex}\""),
            encryption: None,
            acl: None,
            modified: SystemTime::now(),
        }
    }
}
