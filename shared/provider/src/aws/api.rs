//! The calls that the provider makes to AWS, and what they return.

#![allow(async_fn_in_trait, reason = "a provider runs on one task, so its futures need not be Send")]

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use jiff::Timestamp;
use kops_model::{
    Fault, GroupName, InstanceId, Role,
    cloud::{Backend, Power},
};

use super::TemplateVersion;

/// EC2, Auto Scaling and Elastic Load Balancing, for one cluster.
pub trait Api {
    /// Lists the cluster's Auto Scaling groups and instances.
    async fn list(&self) -> Result<Listing, Fault>;
    /// Like [`Api::list`], with the launch template versions that were last looked up. If `watched` is
    /// given, warm pools and lifecycle hooks are read only for the Auto Scaling groups with those names.
    async fn list_again(&self, watched: Option<&BTreeSet<String>>) -> Result<Listing, Fault>;
    /// Like [`Api::list_again`]. EC2's instances outside the `awaited` groups may be those that it last listed.
    async fn list_awaited(
        &self,
        watched: &BTreeSet<String>,
        _awaited: &BTreeSet<GroupName>,
    ) -> Result<Listing, Fault> {
        self.list_again(Some(watched)).await
    }
    /// The instances that have all their etcd volumes attached.
    async fn etcd_volume_holders(&self) -> Result<BTreeSet<InstanceId>, Fault>;
    /// The user data that instances get from `launch`, as text.
    async fn user_data(&self, launch: &Launch) -> Result<String, Fault>;
    /// Those of these versions of a launch template that exist. With `None`, the default, a plan does not
    /// look into templates.
    async fn template_versions(
        &self,
        _id: &str,
        _versions: &[&str],
    ) -> Result<Option<Vec<TemplateVersion>>, Fault> {
        Ok(None)
    }
    /// The names of those of these images that still exist, by id.
    async fn image_names(&self, _ids: &[&str]) -> Result<BTreeMap<String, String>, Fault> {
        Ok(BTreeMap::new())
    }
    /// Why the latest launch of an Auto Scaling group failed, if it did.
    async fn launch_error(&self, group: &str) -> Result<Option<String>, Fault>;
    /// The id and status of an instance refresh that is under way in an Auto Scaling group.
    async fn active_refresh(&self, group: &str) -> Result<Option<String>, Fault>;
    /// The end of an instance's console output.
    async fn console_tail(&self, id: &InstanceId) -> Result<String, Fault>;
    /// All that EC2 keeps of that output.
    async fn console(&self, id: &InstanceId) -> Result<String, Fault> {
        self.console_tail(id).await
    }
    /// Whether EC2 would refuse to terminate the instance. Auto Scaling would not.
    async fn is_protected_from_termination(&self, id: &InstanceId) -> Result<bool, Fault>;
    /// Fails if [`Api::terminate`] would be denied.
    async fn dry_run_terminate(&self, id: &InstanceId) -> Result<(), Fault>;
    /// Fails if [`Api::tag_detached`] would be denied.
    async fn dry_run_tag(&self, id: &InstanceId) -> Result<(), Fault>;
    /// Sets kOps' detach tag to the name of the instance's Auto Scaling group.
    async fn tag_detached(&self, id: &InstanceId, group: &str) -> Result<(), Fault>;
    /// Removes kOps' detach tag.
    async fn untag_detached(&self, id: &InstanceId) -> Result<(), Fault>;
    /// Takes an instance out of its Auto Scaling group, which launches another. One that is out is no error.
    async fn detach(&self, group: &str, id: &InstanceId) -> Result<(), Fault>;
    /// Terminates an instance through EC2. One that is gone is no error.
    async fn terminate(&self, id: &InstanceId) -> Result<(), Fault>;
    /// Terminates an instance through Auto Scaling. Fails with `NotFound` if no group has it.
    async fn terminate_in_group(&self, id: &InstanceId) -> Result<(), Fault>;
    /// What is registered with a load balancer.
    async fn targets(&self, balancer: &LoadBalancer) -> Result<Vec<Backend>, Fault>;
    /// Starts to take targets out of a load balancer.
    async fn deregister(&self, balancer: &LoadBalancer, targets: &[Backend]) -> Result<(), Fault>;
    /// Puts targets into a load balancer, each on its port.
    async fn register(&self, balancer: &LoadBalancer, targets: &[Backend]) -> Result<(), Fault>;
}

/// What AWS lists for a cluster. Auto Scaling and EC2 are separate services, so either may lag the other.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Listing {
    /// The Auto Scaling groups with the cluster's tag, except those that are being deleted.
    pub groups: Vec<ScalingGroup>,
    /// The cluster's instances, except those that have terminated.
    pub instances: Vec<Ec2Instance>,
    /// The Karpenter groups that launch from a template which kOps made.
    pub karpenter_templates: Vec<KarpenterTemplate>,
}

/// An Auto Scaling group.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct ScalingGroup {
    /// Its name in AWS.
    pub name: String,
    /// The instance group that its tags name.
    pub group: Option<GroupName>,
    /// The role that its tags name.
    pub role: Option<Role>,
    /// `MinSize`.
    pub min: usize,
    /// `MaxSize`.
    pub max: usize,
    /// Its desired capacity, in instances even where its sizes are in weighted units.
    pub desired: usize,
    /// What its next instance would be launched from, with version aliases resolved.
    pub launch: Option<Launch>,
    /// Its suspended processes, such as `Launch`.
    pub suspended: BTreeSet<String>,
    /// The load balancers that it registers its instances with.
    pub balancers: Vec<LoadBalancer>,
    /// Its instances, including those of its warm pool.
    pub members: Vec<Member>,
    /// The lifecycle hooks that run on termination. They are read only while one of them holds a member.
    pub termination_hooks: Vec<String>,
}

/// The launch template of a Karpenter group, and what the group's instances were launched from.
#[derive(Debug, Clone, PartialEq)]
pub struct KarpenterTemplate {
    /// The instance group.
    pub group: GroupName,
    /// The template's latest version.
    pub launch: Launch,
    /// The group's instances. They have no lifecycle state.
    pub members: Vec<Member>,
}

/// Auto Scaling's record of one instance.
#[derive(Debug, Clone, PartialEq)]
pub struct Member {
    /// The instance's id in EC2.
    pub id: InstanceId,
    /// The lifecycle state, such as `InService`, `Warmed:Stopped` or `Terminating:Wait`.
    pub lifecycle: String,
    /// What it was launched from. Absent once that has been deleted.
    pub launch: Option<Launch>,
    /// Whether it is protected from scale-in.
    pub protected: bool,
}

/// EC2's record of one instance.
#[derive(Debug, Clone, PartialEq)]
pub struct Ec2Instance {
    /// Such as `i-0a1b2c`.
    pub id: InstanceId,
    /// Its instance state.
    pub power: Power,
    /// When it was last started.
    pub launched: Timestamp,
    /// The instance group that its tags name.
    pub group: Option<GroupName>,
    /// The value of [`DETACHED_TAG`](super::DETACHED_TAG).
    pub detached_from: Option<String>,
    /// Whether its tags say that Karpenter launched it.
    pub karpenter: bool,
}

/// What an instance is launched from.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Launch {
    /// One version of a launch template.
    Template {
        /// Such as `lt-0a1b2c`.
        id: String,
        /// A number, or an alias that could not be resolved.
        version: String,
    },
    /// A launch configuration, by name.
    Configuration(String),
}

impl fmt::Display for Launch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Template { id, version } => write!(f, "{id}:{version}"),
            Self::Configuration(name) => f.write_str(name),
        }
    }
}

/// Something that an Auto Scaling group registers its instances with.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum LoadBalancer {
    /// A target group, by ARN.
    TargetGroup(String),
    /// A Classic Load Balancer, by name.
    Classic(String),
}
