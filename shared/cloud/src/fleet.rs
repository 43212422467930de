//! Reads a cluster's scaling groups and machines in a number of calls that does not grow with them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{MutexGuard, PoisonError},
};

use aws_sdk_autoscaling::types::{AutoScalingGroup, Filter, Instance, LaunchTemplateSpecification};
use futures::{StreamExt, TryStreamExt, stream, try_join};
use kops_model::{
    Fault, FaultKind,
    fleet::{Balancer, Fleet, Launch, Member, Pool},
};
use serde::Deserialize;

use crate::{
    Aws, Failure,
    aws::{CLUSTER_TAG, GROUP_TAG},
    ec2::Query,
    karpenter,
    machines::Unreadable,
    tagged::AT_ONCE,
    weights,
};

/// What one reading keeps for the next.
#[derive(Debug, Default)]
pub(crate) struct Memory {
    templates: Vec<Template>,
    karpenter_templates: karpenter::Templates,
    /// `None` for a group whose hooks could not be read.
    hooks: BTreeMap<String, Option<Vec<String>>>,
    warm_pools: BTreeMap<String, Vec<Member>>,
}

/// Whether a reading looks every launch template up, or trusts what the last one found.
#[derive(Clone, Copy)]
enum Lookup {
    Afresh,
    Reusing,
}

/// The groups for which a reading makes the calls that cost one or more for each group.
#[derive(Clone, Copy)]
enum Watched<'a> {
    All,
    Only(&'a BTreeSet<String>),
}

impl Watched<'_> {
    fn includes(self, pool: &str) -> bool {
        match self {
            Self::All => true,
            Self::Only(pools) => pools.contains(pool),
        }
    }
}

#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Template {
    pub(crate) launch_template_id: String,
    pub(crate) launch_template_name: String,
    default_version_number: u64,
    pub(crate) latest_version_number: u64,
}

/// The template called `key`: an id, or a name where Auto Scaling gave no id.
fn find<'a>(templates: &'a [Template], key: &str) -> Option<&'a Template> {
    templates
        .iter()
        .find(|template| template.launch_template_id == key || template.launch_template_name == key)
}

fn launch(configuration: Option<&str>, template: Option<&LaunchTemplateSpecification>) -> Option<Launch> {
    if let Some(name) = configuration.filter(|name| !name.is_empty()) {
        return Some(Launch::Configuration(name.to_owned()));
    }
    let template = template?;
    let id = template.launch_template_id().filter(|id| !id.is_empty()).or(template.launch_template_name())?;
    Some(Launch::Template { id: id.to_owned(), version: template.version().unwrap_or_default().to_owned() })
}

/// As in kOps, an alias for a member's version stays as it is. It does not say what the member was
/// launched from, so the member differs from its pool.
fn member(instance: &Instance) -> Option<Member> {
    Some(Member {
        id: instance.instance_id()?.into(),
        lifecycle: instance.lifecycle_state().map(|state| state.as_str().to_owned()).unwrap_or_default(),
        launch: launch(instance.launch_configuration_name(), instance.launch_template()),
        protected: instance.protected_from_scale_in().unwrap_or_default(),
    })
}

/// A group as it is listed, before the calls that complete it.
struct Draft {
    pool: Pool,
    has_warm_pool: bool,
    template_by_name: bool,
}

impl Draft {
    /// Nothing for a group that is being deleted or is not the cluster's, whatever the server's filter let by.
    fn new(group: &AutoScalingGroup, cluster: &str) -> Option<Self> {
        let tag = |key| group.tags().iter().find(|tag| tag.key() == Some(key)).and_then(|tag| tag.value());
        if tag(CLUSTER_TAG) != Some(cluster) || group.status().is_some_and(|status| !status.is_empty()) {
            return None;
        }
        let mixed = || group.mixed_instances_policy()?.launch_template()?.launch_template_specification();
        let template = group.launch_template().or_else(mixed);
        let size = |size: Option<i32>| usize::try_from(size.unwrap_or_default()).unwrap_or_default();
        let roles =
            group.tags().iter().filter_map(|tag| tag.key()?.strip_prefix("k8s.io/role/")?.parse().ok());
        let classic = group.load_balancer_names().iter().cloned().map(Balancer::Classic);
        let pool = Pool {
            name: group.auto_scaling_group_name()?.to_owned(),
            group: tag(GROUP_TAG).map(Into::into),
            role: roles.min(),
            min: size(group.min_size()),
            max: size(group.max_size()),
            target: weights::target(group),
            launch: launch(group.launch_configuration_name(), template),
            suspended: group.suspended_processes().iter().filter_map(|it| it.process_name.clone()).collect(),
            balancers: group
                .target_group_arns()
                .iter()
                .cloned()
                .map(Balancer::TargetGroup)
                .chain(classic)
                .collect(),
            members: group.instances().iter().filter_map(member).collect(),
            termination_hooks: Vec::new(),
        };
        let template_by_name = template.is_some_and(|it| it.launch_template_id().is_none_or(str::is_empty));
        Some(Self { pool, has_warm_pool: group.warm_pool_configuration().is_some(), template_by_name })
    }

    /// The template that must be looked up, if `known` does not settle this group's.
    fn unresolved(&self, known: &[Template]) -> Option<&str> {
        let Some(Launch::Template { id, version }) = &self.pool.launch else { return None };
        // A member from a version that we have not heard of shows that what we know is out of date.
        let is_current = |template: &Template| {
            !self.pool.members.iter().any(|member| {
                matches!(&member.launch, Some(Launch::Template { id, version })
                    if *id == template.launch_template_id
                        && version.parse().is_ok_and(|number: u64| number > template.latest_version_number))
            })
        };
        let needed = self.template_by_name || matches!(version.as_str(), "$Latest" | "$Default" | "");
        (needed && !find(known, id).is_some_and(is_current)).then_some(id)
    }
}

fn resolve(pool: &mut Pool, templates: &[Template]) {
    if let Some(Launch::Template { id, version }) = &mut pool.launch
        && let Some(template) = find(templates, id)
    {
        match version.as_str() {
            "$Latest" => *version = template.latest_version_number.to_string(),
            "$Default" | "" => *version = template.default_version_number.to_string(),
            _ => {}
        }
    }
    for launch in pool.members.iter_mut().map(|member| &mut member.launch).chain([&mut pool.launch]) {
        if let Some(Launch::Template { id, .. }) = launch
            && let Some(template) = find(templates, id)
        {
            id.clone_from(&template.launch_template_id);
        }
    }
}

impl Aws {
    /// Reads the cluster's scaling groups and machines.
    pub async fn fleet(&self) -> Result<Fleet, Fault> {
        self.read_fleet(Lookup::Afresh, Watched::All).await
    }

    /// Like [`Aws::fleet`], with the template versions that were last resolved. For polling.
    pub async fn fleet_reusing_templates(&self) -> Result<Fleet, Fault> {
        self.read_fleet(Lookup::Reusing, Watched::All).await
    }

    /// Like [`Aws::fleet_reusing_templates`], but reads warm pools and hooks only for the scaling groups
    /// named in `pools`. The other groups keep those of the last reading.
    pub async fn fleet_watching(&self, pools: &BTreeSet<String>) -> Result<Fleet, Fault> {
        self.read_fleet(Lookup::Reusing, Watched::Only(pools)).await
    }

    fn memory(&self) -> MutexGuard<'_, Memory> {
        self.0.memory.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn read_fleet(&self, lookup: Lookup, watched: Watched<'_>) -> Result<Fleet, Fault> {
        let (known, mut karpenter_templates) = match lookup {
            Lookup::Afresh => Default::default(),
            Lookup::Reusing => {
                let memory = self.memory();
                (memory.templates.clone(), memory.karpenter_templates.clone())
            }
        };
        let (mut pools, listing) = try_join!(self.pools(known, watched), self.machines())?;
        // Left out, one of ours would pass for terminated.
        if let Some(instance) = listing.unreadable.iter().find(|instance| self.is_ours(instance, &pools)) {
            let step = format!("list the instances of {} (ec2:DescribeInstances)", self.0.cluster);
            let cause = format!("the instance {:?} lacks its id, state or launch time", instance.id.as_str());
            return Err(Fault::new(FaultKind::Transient, step, cause));
        }
        pools.extend(self.karpenter_pools(listing.karpenter, &mut karpenter_templates).await?);
        self.memory().karpenter_templates = karpenter_templates;
        Ok(Fleet { pools, machines: listing.machines })
    }

    fn is_ours(&self, instance: &Unreadable, pools: &[Pool]) -> bool {
        match pools.iter().find(|pool| pool.members.iter().any(|member| member.id == instance.id)) {
            Some(pool) => self.0.owned.has_pool(&pool.name),
            None => instance.group.as_ref().is_some_and(|group| self.0.owned.has_group(group)),
        }
    }

    /// What `keep` makes of each scaling group that has the cluster's tag.
    pub(crate) async fn list_pools<T>(
        &self,
        keep: impl Fn(&AutoScalingGroup) -> Option<T>,
    ) -> Result<Vec<T>, Failure> {
        let (cluster, keep) = (&self.0.cluster, &keep);
        let filter = Filter::builder().name(format!("tag:{CLUSTER_TAG}")).values(cluster).build();
        let request = &self.0.scaling.describe_auto_scaling_groups().filters(filter).max_records(100);
        let page = |token| async move {
            let page = request.clone().set_next_token(token).send().await?;
            Ok::<_, Failure>((page.auto_scaling_groups().iter().filter_map(keep).collect(), page.next_token))
        };
        let step = format!("list the scaling groups of {cluster} (autoscaling:DescribeAutoScalingGroups)");
        self.0.session.read_pages(&step, page).await
    }

    async fn pools(&self, known: Vec<Template>, watched: Watched<'_>) -> Result<Vec<Pool>, Fault> {
        let drafts = self.list_pools(|group| Draft::new(group, &self.0.cluster)).await?;
        let (drafts, others): (Vec<_>, Vec<_>) =
            drafts.into_iter().partition(|draft| self.0.owned.has_pool(&draft.pool.name));
        let each = Vec::from_iter(drafts.iter().map(|draft| self.complete(draft, watched)));
        let completed = stream::iter(each).buffer_unordered(AT_ONCE).try_collect::<Vec<_>>();
        let (templates, mut pools) = try_join!(self.templates(&drafts, known), completed)?;
        pools.iter_mut().for_each(|pool| resolve(pool, &templates));
        // The others stay as they were listed, so that their members are not taken for detached ones of ours.
        pools.extend(others.into_iter().map(|draft| draft.pool));
        pools.sort_by(|a, b| a.name.cmp(&b.name));
        self.memory().templates = templates;
        Ok(pools)
    }

    async fn templates(&self, drafts: &[Draft], mut known: Vec<Template>) -> Result<Vec<Template>, Fault> {
        let purpose = format!("read the launch templates of {}", self.0.cluster);
        // EC2 takes ids or names in one call, not both.
        for (field, by_name) in [("LaunchTemplateId", false), ("LaunchTemplateName", true)] {
            let drafts = drafts.iter().filter(|draft| draft.template_by_name == by_name);
            let keys: BTreeSet<_> = drafts.filter_map(|draft| draft.unresolved(&known)).collect();
            for keys in Vec::from_iter(keys).chunks(200) {
                let query = Query::new("DescribeLaunchTemplates").list(field, keys);
                let found: Vec<Template> = self.0.ec2.list(&purpose, &query).await?;
                if let Some(key) = keys.iter().find(|key| find(&found, key).is_none()) {
                    let cause = format!("the launch template {key} does not exist");
                    return Err(Fault::new(FaultKind::NotFound, query.step(&purpose), cause));
                }
                known.retain(|old| find(&found, &old.launch_template_id).is_none());
                known.extend(found);
            }
        }
        Ok(known)
    }

    /// Adds the members of the warm pool, and the hooks if one holds a member.
    async fn complete(&self, draft: &Draft, watched: Watched<'_>) -> Result<Pool, Fault> {
        let mut pool = draft.pool.clone();
        if draft.has_warm_pool {
            let remembered = self.memory().warm_pools.get(&pool.name).cloned();
            let mut warm = match remembered {
                Some(warm) if !watched.includes(&pool.name) => warm,
                _ => self.warm_pool(&pool.name).await?,
            };
            warm.retain(|warm| pool.members.iter().all(|member| member.id != warm.id));
            self.memory().warm_pools.insert(pool.name.clone(), warm.clone());
            pool.members.extend(warm);
        }
        if pool.members.iter().any(|member| member.lifecycle == "Terminating:Wait") {
            pool.termination_hooks = self.termination_hooks(&pool.name, watched).await;
        }
        Ok(pool)
    }

    async fn warm_pool(&self, pool: &str) -> Result<Vec<Member>, Failure> {
        let request = &self.0.scaling.describe_warm_pool().auto_scaling_group_name(pool);
        let page = |token| async move {
            let page = request.clone().set_next_token(token).send().await?;
            Ok::<_, Failure>((page.instances().iter().filter_map(member).collect(), page.next_token))
        };
        let step = format!("list the warm pool of {pool} (autoscaling:DescribeWarmPool)");
        self.0.session.read_pages(&step, page).await
    }

    /// The names only explain a wait, so a failure to read them is no failure to read the fleet.
    async fn termination_hooks(&self, pool: &str, watched: Watched<'_>) -> Vec<String> {
        match self.memory().hooks.get(pool) {
            Some(Some(names)) => return names.clone(),
            Some(None) if !watched.includes(pool) => return Vec::new(),
            _ => {}
        }
        let request = self.0.scaling.describe_lifecycle_hooks().auto_scaling_group_name(pool);
        let step = format!("list the hooks of {pool} (autoscaling:DescribeLifecycleHooks)");
        let names = match self.0.session.read_optional(&step, || request.clone().send()).await {
            Ok(answer) => {
                let hooks = answer.lifecycle_hooks().iter();
                let on_termination = hooks.filter(|hook| {
                    hook.lifecycle_transition() == Some("autoscaling:EC2_INSTANCE_TERMINATING")
                });
                Some(on_termination.filter_map(|hook| hook.lifecycle_hook_name.clone()).collect())
            }
            Err(failure) if failure.kind == FaultKind::Denied => Some(Vec::new()),
            Err(_) => None,
        };
        self.memory().hooks.insert(pool.to_owned(), names.clone());
        names.unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use aws_sdk_autoscaling::types::{
        LaunchTemplate, MixedInstancesPolicy, TagDescription, builders::AutoScalingGroupBuilder,
    };

    use super::*;

    fn group() -> AutoScalingGroupBuilder {
        let tag = |key: &str, value: &str| TagDescription::builder().key(key).value(value).build();
        let group = AutoScalingGroup::builder().auto_scaling_group_name("a.c");
        group.tags(tag(CLUSTER_TAG, "c")).tags(tag("k8s.io/role/master", "1"))
    }

    fn version(version: &str) -> LaunchTemplateSpecification {
        LaunchTemplateSpecification::builder().launch_template_id("lt-1").version(version).build()
    }

    fn known() -> [Template; 1] {
        let (launch_template_id, launch_template_name) = ("lt-1".into(), "name".into());
        [Template {
            launch_template_id,
            launch_template_name,
            default_version_number: 2,
            latest_version_number: 5,
        }]
    }

    fn resolved(group: AutoScalingGroupBuilder) -> Pool {
        let mut pool = Draft::new(&group.build(), "c").unwrap().pool;
        resolve(&mut pool, &known());
        pool
    }

    #[test]
    fn groups_of_other_clusters_and_those_being_deleted_are_left_out() {
        assert_eq!(resolved(group()).role, Some(kops_model::Role::ControlPlane));
        assert!(Draft::new(&group().build(), "other").is_none());
        assert!(Draft::new(&group().status("Delete in progress").build(), "c").is_none());
    }

    #[test]
    fn a_pool_s_launch_is_resolved_to_an_id_and_a_number() {
        let by_name = LaunchTemplateSpecification::builder().launch_template_name("name").build();
        let mixed = LaunchTemplate::builder().launch_template_specification(version("$Latest")).build();
        for (group, expected) in [
            (group().launch_template(version("$Default")), "lt-1:2"),
            (group().launch_template(version("3")), "lt-1:3"),
            (group().launch_template(by_name), "lt-1:2"),
            (
                group()
                    .mixed_instances_policy(MixedInstancesPolicy::builder().launch_template(mixed).build()),
                "lt-1:5",
            ),
            (group().launch_configuration_name("old").launch_template(version("3")), "old"),
        ] {
            assert_eq!(resolved(group).launch.unwrap().to_string(), expected);
        }
    }

    #[test]
    fn a_member_s_alias_is_not_resolved() {
        let instance = Instance::builder().instance_id("i-1").launch_template(version("$Latest")).build();
        let pool = resolved(group().launch_template(version("$Latest")).instances(instance));
        assert_ne!(pool.members[0].launch, pool.launch);
    }

    #[test]
    fn a_template_is_looked_up_only_for_an_alias_that_is_unknown_or_outdated() {
        let asks = |own: &str, member: &str, known: &[Template]| {
            let instance = Instance::builder().instance_id("i-1").launch_template(version(member)).build();
            let group = group().launch_template(version(own)).instances(instance).build();
            Draft::new(&group, "c").unwrap().unresolved(known).is_some()
        };
        assert!(asks("$Latest", "5", &[]) && asks("$Latest", "6", &known()));
        assert!(!asks("3", "3", &[]) && !asks("$Latest", "5", &known()));
    }
}
