//! The simulated account, and the ways a test arranges it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use super::resources::{split_target, target_key};
use super::{
    ApiBalancer, Balancer, BalancerKind, Bucket, Call, CallHook, EndHook, EndedBy, Faults, Group, GroupSetup,
    Instance, Launch, Object, Role, State, Tags, Target, TargetState, Template, TemplateData, Timing,
    Version, Volume, Withdrawal,
};

pub(super) const ACCOUNT: &str = "123456789012";
pub(super) const VPC: &str = "vpc-0a1b2c3d4e5f60718";
pub(super) const SUBNET: &str = "subnet-0f1e2d3c4b5a69788";
pub(super) const INSTANCE_TYPE: &str = "t3.medium";
const HANDLER_HOOK: &str = "-NTHLifecycleHook";
const DAY: Duration = Duration::from_secs(24 * 60 * 60);

/// One AWS account. Its methods panic when given a group, instance or balancer that does not exist.
pub struct World {
    /// The region that holds everything but buckets. Calls signed for another get the same answers.
    pub region: String,
    /// Auto Scaling groups by name.
    pub groups: BTreeMap<String, Group>,
    /// Every instance there has been, by id.
    pub instances: BTreeMap<String, Instance>,
    /// Launch templates by name, which is that of their Auto Scaling group.
    pub templates: BTreeMap<String, Template>,
    /// etcd volumes by id.
    pub volumes: BTreeMap<String, Volume>,
    /// Target groups by ARN, and classic load balancers by name.
    pub balancers: BTreeMap<String, Balancer>,
    /// API load balancers by ARN.
    pub api_balancers: BTreeMap<String, ApiBalancer>,
    /// Buckets by name.
    pub buckets: BTreeMap<String, Bucket>,
    /// Tokens that SSO accepts. It issues the keys `ASIASSO1`, `ASIASSO2`, ...; STS issues `ASIAROLE1`, ...
    /// and, for a web identity, `ASIAWEB1`, ...
    pub sso_tokens: BTreeSet<String>,
    /// How long keys from SSO and STS say they last; an hour by default. Only `faults` makes them fail.
    pub credential_lifetime: Duration,
    /// Whether calls must be signed, rightly and at about the right time. They must by default.
    pub checks_signatures: bool,
    /// Secrets by access key. Any other key must be signed with `lab` or `dummy`, unless STS or SSO issued it.
    pub secrets: BTreeMap<String, String>,
    /// How far AWS's clock is ahead of this machine's; negative for behind. It shows in every time that AWS
    /// reports. EC2, Auto Scaling and load balancing put up with 5 minutes, and S3 and STS with 15.
    pub clock_ahead_seconds: i64,
    /// Whether instances have the interfaces and addresses of a busy VPC CNI node: about 26 KB of XML each.
    pub bulky_instances: bool,
    /// The speed at which each answer is sent, after any compression. Unlimited by default.
    pub bytes_per_second: Option<usize>,
    /// Actions that always get a 500, as [`Call::iam_action`] spells them.
    pub failing: BTreeSet<String>,
    /// Whether a missing key gives 403 although listing works, as when `s3:ListBucket` is tied to a prefix.
    pub hides_missing_keys: bool,
    /// Whether `If-Match` is compared with the bare ETag, so that a quoted one gives 412, as in some
    /// S3-compatible stores.
    pub wants_unquoted_if_match: bool,
    /// From `DetachInstances` until the instance's targets begin to drain. It is `Detaching` until they have
    /// had their delay. 300 ms by default; with zero, a detach is over at once.
    pub detach_delay: Duration,
    /// What goes wrong.
    pub faults: Faults,
    /// How long things take.
    pub timing: Timing,
    /// Every call so far, failed ones too, oldest first.
    pub calls: Vec<Call>,
    /// Every time so far that a call took a healthy target out of a load balancer, oldest first.
    pub withdrawals: Vec<Withdrawal>,
    /// If set, a new target passes its health checks only once it is among these, or is a bastion.
    pub(crate) joined: Option<BTreeSet<String>>,
    /// The first two bytes of each new instance's address. They are loopback's, unless the nodes are real.
    pub(crate) network: [u8; 2],
    /// What each new instance weighs, by group.
    pub(super) weights: BTreeMap<String, usize>,
    /// The state names reported for unhealthy targets, by balancer and target.
    pub(super) raw_target_states: BTreeMap<(String, String), String>,
    /// The versions that a test has set, by the name of their template and their number.
    pub(super) template_data: BTreeMap<(String, u32), TemplateData>,
    pub(super) now: Instant,
    pub(super) end_hooks: Vec<EndHook>,
    pub(super) call_hooks: Vec<Arc<CallHook>>,
    /// Separate from `ids`, so that random faults do not change which ids are generated.
    pub(super) dice: fastrand::Rng,
    ids: fastrand::Rng,
}

impl World {
    pub(super) fn new(region: &str) -> Self {
        Self {
            region: region.into(),
            groups: BTreeMap::new(),
            instances: BTreeMap::new(),
            templates: BTreeMap::new(),
            volumes: BTreeMap::new(),
            balancers: BTreeMap::new(),
            api_balancers: BTreeMap::new(),
            buckets: BTreeMap::new(),
            sso_tokens: BTreeSet::new(),
            credential_lifetime: Duration::from_secs(3600),
            checks_signatures: true,
            secrets: BTreeMap::new(),
            clock_ahead_seconds: 0,
            bulky_instances: false,
            bytes_per_second: None,
            failing: BTreeSet::new(),
            hides_missing_keys: false,
            wants_unquoted_if_match: false,
            detach_delay: Duration::from_millis(300),
            weights: BTreeMap::new(),
            raw_target_states: BTreeMap::new(),
            template_data: BTreeMap::new(),
            faults: Faults::default(),
            timing: Timing::default(),
            calls: Vec::new(),
            withdrawals: Vec::new(),
            joined: None,
            network: [127, 20],
            now: Instant::now(),
            end_hooks: Vec::new(),
            call_hooks: Vec::new(),
            dice: fastrand::Rng::with_seed(1),
            ids: fastrand::Rng::with_seed(2),
        }
    }

    /// Adds a group as kOps would have made it, and returns its Auto Scaling name. Its instances are a day
    /// old, up to date, in service and healthy in its balancers. A control-plane group gets etcd volumes.
    pub fn add_group(&mut self, setup: GroupSetup) -> String {
        let group = self.new_group(setup);
        let name = group.name.clone();
        self.add_template(&group);
        for _ in 0..group.desired {
            let id = self.seed(&group, "InService", State::Running);
            let target = Target { state: TargetState::Healthy, since: self.now };
            for key in group.balancers() {
                self.balancer(&key).targets.insert(id.clone(), target);
            }
        }
        group.balancers().iter().for_each(|key| self.balancer(key).reset_lowest_healthy());
        if group.role == Role::ControlPlane {
            self.add_etcd_volumes(&group);
        }
        self.groups.insert(name.clone(), group);
        self.move_volumes();
        name
    }

    /// Changes what the group launches, however it names that, so that all its instances are outdated.
    pub fn outdate(&mut self, asg: &str) {
        let template = self.templates.get_mut(asg).unwrap_or_else(|| panic!("no template {asg}"));
        template.latest += 1;
        let latest = template.latest;
        match self.groups.get_mut(asg).map(|group| &mut group.launch) {
            Some(Launch::Template(version) | Launch::Mixed(version)) => match version {
                Version::Latest => {}
                Version::Default => template.default = latest,
                Version::Number(number) => *number = latest,
            },
            Some(Launch::Configuration(name)) => *name = format!("{asg}-{latest}"),
            // Karpenter's templates have no group.
            None => {}
        }
    }

    /// Gives the group a mixed instances policy in which every instance counts for `weight`. Its sizes are
    /// then in units of capacity, and are multiplied so that it keeps the instances it has.
    pub fn set_weight(&mut self, asg: &str, weight: usize) {
        let group = self.group(asg);
        if let Launch::Template(version) = group.launch {
            group.launch = Launch::Mixed(version);
        }
        (group.min, group.desired, group.max) =
            (group.min * weight, group.desired * weight, group.max * weight);
        self.weights.insert(asg.into(), weight);
        for id in self.members(asg) {
            self.instance(&id).weight = Some(weight);
        }
    }

    /// Adds the launch template that kOps up to 1.33 makes for a Karpenter group, and returns its name for
    /// [`World::outdate`]. Instances added to that group afterwards have the `aws:ec2launchtemplate:*` tags.
    pub fn add_karpenter_template(&mut self, cluster: &str, group: &str) -> String {
        let pool = self.new_group(GroupSetup::new(cluster, group, Role::Node, 0));
        self.add_template(&pool);
        pool.name
    }

    /// Registers an instance with a target group on a port of its own, healthy at once. Auto Scaling knows
    /// only the group's port, 443, and leaves any other alone.
    pub fn add_target(&mut self, arn: &str, id: &str, port: u16) {
        let target = Target { state: TargetState::Healthy, since: self.now };
        self.balancer(arn).targets.insert(target_key(id, port), target);
    }

    /// Makes a target unhealthy, and has its target group report it as `state`, such as `unhealthy.draining`
    /// or `unavailable`, until it is deregistered.
    pub fn set_raw_target_state(&mut self, arn: &str, target: &str, state: &str) {
        let unhealthy = Target { state: TargetState::Unhealthy, since: self.now };
        self.balancer(arn).targets.insert(target.into(), unhealthy);
        self.raw_target_states.insert((arn.into(), target.into()), state.into());
    }

    /// Grows the group's warm pool by one `Warmed:Stopped` instance, and returns its id.
    pub fn add_warm(&mut self, asg: &str) -> String {
        self.group(asg).warm_size += 1;
        let group = self.group(asg).clone();
        self.seed(&group, "Warmed:Stopped", State::Stopped)
    }

    /// Adds a running worker that is tagged for `group` but in no Auto Scaling group. Nothing replaces it.
    pub fn add_karpenter_instance(&mut self, cluster: &str, group: &str) -> String {
        let pool = self.new_group(GroupSetup::new(cluster, group, Role::Node, 0));
        let id = self.seed(&pool, "", State::Running);
        let instance = self.instance(&id);
        instance.asg = None;
        instance.tags.remove("aws:autoscaling:groupName");
        instance.tags.insert("karpenter.sh/nodepool".into(), group.into());
        id
    }

    /// Tags and detaches an instance as kOps does, but at once, so that its group launches another.
    pub fn detach(&mut self, id: &str) {
        let instance = self.instance(id);
        let asg = instance.asg.clone().unwrap_or_else(|| panic!("{id} is in no group"));
        instance.tags.insert("kops.k8s.io/detached-from-asg".into(), asg);
        self.detach_at_once(id);
    }

    /// Takes an instance away without warning, as the spot market does.
    pub fn lose(&mut self, id: &str) {
        self.terminate(id, EndedBy::Cloud);
    }

    /// Adds an empty target group, and returns its ARN.
    pub fn add_target_group(&mut self, name: &str, deregistration_delay: Duration) -> String {
        let arn = self.balancing_arn("targetgroup", name);
        self.add_balancer(&arn, BalancerKind::TargetGroup, deregistration_delay);
        arn
    }

    /// Adds an empty classic load balancer that drains for 100 ms, and returns its name.
    pub fn add_classic(&mut self, name: &str) -> String {
        self.add_balancer(name, BalancerKind::Classic, Duration::from_millis(100));
        name.into()
    }

    /// Adds a network load balancer tagged as the cluster's API, and returns its ARN.
    pub fn add_api_balancer(&mut self, cluster: &str, dns_name: &str) -> String {
        let name = format!("api-{}", cluster.replace('.', "-"));
        let arn = self.balancing_arn("loadbalancer/net", &name);
        let tags = cluster_tags(cluster, &format!("api.{cluster}"));
        self.api_balancers.insert(arn.clone(), ApiBalancer { name, dns_name: dns_name.into(), tags });
        arn
    }

    /// Starts every balancer's `lowest_healthy` afresh.
    pub fn reset_lowest_healthy(&mut self) {
        self.balancers.values_mut().for_each(Balancer::reset_lowest_healthy);
    }

    /// Creates a bucket, or moves one with its objects to `region`.
    pub fn create_bucket(&mut self, name: &str, region: &str) {
        self.bucket(name).region = region.into();
    }

    /// Writes an object. A missing bucket is created in the world's region.
    pub fn put_object(&mut self, bucket: &str, key: &str, bytes: impl Into<Vec<u8>>) {
        self.bucket(bucket).objects.insert(key.into(), Object::new(bytes.into()));
    }

    /// An object, if it exists.
    pub fn object(&self, bucket: &str, key: &str) -> Option<&Object> {
        self.buckets.get(bucket)?.objects.get(key)
    }

    /// The group with this Auto Scaling name.
    pub fn group(&mut self, asg: &str) -> &mut Group {
        self.groups.get_mut(asg).unwrap_or_else(|| panic!("no group {asg}"))
    }

    /// The instance with this id.
    pub fn instance(&mut self, id: &str) -> &mut Instance {
        self.instances.get_mut(id).unwrap_or_else(|| panic!("no instance {id}"))
    }

    /// The target group with this ARN, or the classic load balancer with this name.
    pub fn balancer(&mut self, key: &str) -> &mut Balancer {
        self.balancers.get_mut(key).unwrap_or_else(|| panic!("no balancer {key}"))
    }

    /// Sorted ids of the group's instances that are pending or in service, and have not ended.
    pub fn members(&self, asg: &str) -> Vec<String> {
        let is_member = |i: &&Instance| i.asg.as_deref() == Some(asg) && i.is_counted() && i.ended.is_none();
        self.instances.values().filter(is_member).map(|i| i.id.clone()).collect()
    }

    /// The instances that kOps' default hook holds.
    pub(crate) fn awaiting_handler(&self) -> Vec<String> {
        let is_held = |i: &&Instance| {
            let hook = self.group_of(&i.id).and_then(|group| group.termination_hook.as_ref());
            i.lifecycle == "Terminating:Wait" && hook.is_some_and(|(name, _)| name.ends_with(HANDLER_HOOK))
        };
        self.instances.values().filter(is_held).map(|i| i.id.clone()).collect()
    }

    /// How many instances are healthy targets of a balancer, on however many ports.
    pub(crate) fn healthy_instances(&self, key: &str) -> usize {
        let healthy = self.balancers[key].targets.iter().filter(|(_, it)| it.state == TargetState::Healthy);
        healthy.map(|(target, _)| split_target(target).0).collect::<BTreeSet<_>>().len()
    }

    /// How many instances the groups behind a balancer should have.
    pub(crate) fn wanted_in(&self, key: &str) -> usize {
        let behind = self.groups.values().filter(|group| group.balancers().iter().any(|own| own == key));
        behind.map(|group| group.desired.div_ceil(*self.weights.get(&group.name).unwrap_or(&1))).sum()
    }

    /// The calls that asked for a change, whether or not they were carried out.
    pub fn writes(&self) -> Vec<Call> {
        self.calls.iter().filter(|call| call.is_write()).cloned().collect()
    }

    pub(super) fn new_id(&mut self, prefix: &str) -> String {
        format!("{prefix}-0{:016x}", self.ids.u64(..))
    }

    /// Creates an instance from what the group launches now.
    pub(super) fn new_instance(&mut self, group: &Group, lifecycle: &str, state: State) -> String {
        let id = self.new_id("i");
        let template = self.templates.get(&group.name);
        let (template_version, launch_configuration) = match &group.launch {
            Launch::Template(version) | Launch::Mixed(version) => match version {
                Version::Latest => (template.map_or(1, |t| t.latest), None),
                Version::Default => (template.map_or(1, |t| t.default), None),
                Version::Number(number) => (*number, None),
            },
            Launch::Configuration(name) => (template.map_or(1, |t| t.latest), Some(name.clone())),
        };
        let mut tags = group.tags.clone();
        tags.insert("aws:autoscaling:groupName".into(), group.name.clone());
        if let (Some(template), None) = (template, &launch_configuration) {
            tags.insert("aws:ec2launchtemplate:id".into(), template.id.clone());
            tags.insert("aws:ec2launchtemplate:version".into(), template_version.to_string());
        }
        let serial = self.instances.len();
        let instance = Instance {
            id: id.clone(),
            cluster: group.cluster.clone(),
            instance_group: group.instance_group.clone(),
            role: group.role,
            asg: Some(group.name.clone()),
            lifecycle: lifecycle.into(),
            state,
            zone: group.zone.clone(),
            private_ip: Ipv4Addr::new(
                self.network[0],
                self.network[1],
                (serial / 240) as u8,
                (serial % 240 + 10) as u8,
            ),
            launched: SystemTime::now(),
            started: self.now,
            seeded: false,
            template_version,
            launch_configuration,
            protected: false,
            disable_api_termination: false,
            weight: self.weights.get(&group.name).copied(),
            tags,
            console: format!("[    0.000000] Booting Linux on {id}\n"),
            ended: None,
            terminate_calls: 0,
            owes_deregistration: false,
            state_since: self.now,
            lifecycle_since: self.now,
            stale: None,
        };
        self.instances.insert(id.clone(), instance);
        id
    }

    fn seed(&mut self, group: &Group, lifecycle: &str, state: State) -> String {
        let id = self.new_instance(group, lifecycle, state);
        let instance = self.instance(&id);
        instance.seeded = true;
        instance.launched -= DAY;
        id
    }

    fn new_group(&self, setup: GroupSetup) -> Group {
        let (infix, roles): (_, &[_]) = match setup.role {
            Role::ControlPlane => ("masters.", &["control-plane", "master"]),
            Role::ApiServer => ("apiservers.", &["apiserver"]),
            Role::Node => ("", &["node"]),
            Role::Bastion => ("", &["bastion"]),
        };
        let name = format!("{}.{infix}{}", setup.name, setup.cluster);
        let mut tags = cluster_tags(&setup.cluster, &name);
        tags.insert("kops.k8s.io/instancegroup".into(), setup.name.clone());
        tags.extend(roles.iter().map(|role| (format!("k8s.io/role/{role}"), "1".into())));
        let termination_hook = Some((format!("{}{HANDLER_HOOK}", setup.name), Duration::from_secs(300)));
        Group {
            name,
            cluster: setup.cluster,
            instance_group: setup.name,
            role: setup.role,
            zone: if setup.zone.is_empty() { format!("{}a", self.region) } else { setup.zone },
            desired: setup.size,
            min: setup.size,
            max: setup.size,
            launch: Launch::Template(Version::Latest),
            suspended: BTreeSet::new(),
            launch_error: None,
            termination_hook,
            refresh_status: None,
            status: None,
            warm_size: 0,
            target_groups: setup.target_groups,
            classic: setup.classic,
            tags,
            activities: Vec::new(),
        }
    }

    fn add_template(&mut self, group: &Group) {
        let (id, tags) = (self.new_id("lt"), group.tags.clone());
        let template = Template { id, latest: 1, default: 1, user_data: String::new(), tags };
        self.templates.insert(group.name.clone(), template);
    }

    fn add_etcd_volumes(&mut self, group: &Group) {
        let member = group.instance_group.rsplit('-').next().unwrap_or_default();
        for etcd in ["main", "events"] {
            let mut tags = cluster_tags(&group.cluster, &format!("{member}.etcd-{etcd}.{}", group.cluster));
            tags.insert(format!("k8s.io/etcd/{etcd}"), format!("{member}/{member}"));
            tags.insert("k8s.io/role/control-plane".into(), "1".into());
            let id = self.new_id("vol");
            self.volumes
                .insert(id, Volume { asg: group.name.clone(), attached_to: None, stuck: false, tags });
        }
    }

    fn add_balancer(&mut self, key: &str, kind: BalancerKind, deregistration_delay: Duration) {
        let (targets, tags) = Default::default();
        let balancer = Balancer {
            kind,
            deregistration_delay,
            targets,
            fail_new_targets: false,
            lowest_healthy: 0,
            tags,
        };
        self.balancers.insert(key.into(), balancer);
    }

    fn balancing_arn(&mut self, kind: &str, name: &str) -> String {
        let suffix = self.ids.u64(..);
        format!("arn:aws:elasticloadbalancing:{}:{ACCOUNT}:{kind}/{name}/{suffix:016x}", self.region)
    }

    pub(super) fn bucket(&mut self, name: &str) -> &mut Bucket {
        let empty = Bucket { region: self.region.clone(), objects: BTreeMap::new() };
        self.buckets.entry(name.into()).or_insert(empty)
    }
}

fn cluster_tags(cluster: &str, name: &str) -> Tags {
    Tags::from([
        ("KubernetesCluster".into(), cluster.into()),
        (format!("kubernetes.io/cluster/{cluster}"), "owned".into()),
        ("Name".into(), name.into()),
    ])
}
