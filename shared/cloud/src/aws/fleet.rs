//! Reads a cluster's scaling groups and machines in a number of calls that does not grow with them.

use std::{
    collections::BTreeSet,
    sync::{MutexGuard, PoisonError},
};

use aws_sdk_autoscaling::types::{AutoScalingGroup, Filter, Instance, LaunchTemplateSpecification};
use futures::{StreamExt, TryStreamExt, stream, try_join};
use kops_model::{
    Fault, FaultKind,
    fleet::{Balancer, Fleet, Launch, Member, Pool},
};

use super::{
    Aws, CLUSTER_TAG, GROUP_TAG, MAX_CONCURRENT_CALLS,
    cache::{Cache, Hooks},
    client::{Failure, ec2::Query},
    machines::Unreadable,
    templates::{Template, find_template},
    weights,
};

/// Whether a read of the fleet looks every launch template up, or uses the cached ones.
#[derive(Clone, Copy)]
enum TemplateSource {
    Ec2,
    Cache,
}

/// The groups whose warm pool and hooks are read, at a call for each group. The others keep cached ones.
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

fn launch(configuration: Option<&str>, template: Option<&LaunchTemplateSpecification>) -> Option<Launch> {
    if let Some(name) = configuration.filter(|name| !name.is_empty()) {
        return Some(Launch::Configuration(name.to_owned()));
    }
    let template = template?;
    let id = template.launch_template_id().filter(|id| !id.is_empty()).or(template.launch_template_name())?;
    Some(Launch::Template { id: id.to_owned(), version: template.version().unwrap_or_default().to_owned() })
}

/// As in kOps, an alias such as `$Latest` is not resolved for a member. The alias does not say which
/// version the member was launched from, so the member counts as outdated.
fn member(instance: &Instance) -> Option<Member> {
    Some(Member {
        id: instance.instance_id()?.into(),
        lifecycle: instance.lifecycle_state().map(|state| state.as_str().to_owned()).unwrap_or_default(),
        launch: launch(instance.launch_configuration_name(), instance.launch_template()),
        protected: instance.protected_from_scale_in().unwrap_or_default(),
    })
}

/// A scaling group as it is listed, without its warm pool, hooks and template version.
struct ListedGroup {
    pool: Pool,
    has_warm_pool: bool,
    template_by_name: bool,
}

impl ListedGroup {
    /// `None` for a group that is being deleted, or lacks the cluster's tag although the server listed it.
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
            target: weights::desired_instances(group),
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

    /// This group's template, if it must be looked up because it is missing from `known` or outdated there.
    fn template_to_look_up(&self, known: &[Template]) -> Option<&str> {
        let Some(Launch::Template { id, version }) = &self.pool.launch else { return None };
        // A member with a later version than the latest that we know shows that the cache is outdated.
        let is_current = |template: &Template| {
            !self.pool.members.iter().any(|member| {
                matches!(&member.launch, Some(Launch::Template { id, version })
                    if *id == template.launch_template_id
                        && version.parse().is_ok_and(|number: u64| number > template.latest_version_number))
            })
        };
        let needed = self.template_by_name || matches!(version.as_str(), "$Latest" | "$Default" | "");
        (needed && !find_template(known, id).is_some_and(is_current)).then_some(id)
    }
}

fn resolve_templates(pool: &mut Pool, templates: &[Template]) {
    if let Some(Launch::Template { id, version }) = &mut pool.launch
        && let Some(template) = find_template(templates, id)
    {
        match version.as_str() {
            "$Latest" => *version = template.latest_version_number.to_string(),
            "$Default" | "" => *version = template.default_version_number.to_string(),
            _ => {}
        }
    }
    for launch in pool.members.iter_mut().map(|member| &mut member.launch).chain([&mut pool.launch]) {
        if let Some(Launch::Template { id, .. }) = launch
            && let Some(template) = find_template(templates, id)
        {
            id.clone_from(&template.launch_template_id);
        }
    }
}

impl Aws {
    /// Reads the cluster's scaling groups and machines.
    pub async fn fleet(&self) -> Result<Fleet, Fault> {
        self.read_fleet(TemplateSource::Ec2, Watched::All).await
    }

    /// Like [`Aws::fleet`], with the template versions that were last resolved. For polling.
    pub async fn fleet_reusing_templates(&self) -> Result<Fleet, Fault> {
        self.read_fleet(TemplateSource::Cache, Watched::All).await
    }

    /// Like [`Aws::fleet_reusing_templates`], but reads warm pools and hooks only for the scaling groups
    /// named in `pools`. The other groups keep those of the last reading.
    pub async fn fleet_watching(&self, pools: &BTreeSet<String>) -> Result<Fleet, Fault> {
        self.read_fleet(TemplateSource::Cache, Watched::Only(pools)).await
    }

    fn cache(&self) -> MutexGuard<'_, Cache> {
        self.0.cache.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn read_fleet(&self, source: TemplateSource, watched: Watched<'_>) -> Result<Fleet, Fault> {
        let (known, mut karpenter_templates) = match source {
            TemplateSource::Ec2 => Default::default(),
            TemplateSource::Cache => {
                let cache = self.cache();
                (cache.templates.clone(), cache.karpenter_templates.clone())
            }
        };
        let (mut pools, listing) = try_join!(self.pools(known, watched), self.machines())?;
        // An instance of ours that is left out of the fleet would be taken for terminated.
        if let Some(instance) = listing.unreadable.iter().find(|instance| self.is_ours(instance, &pools)) {
            let step = format!("list the instances of {} (ec2:DescribeInstances)", self.0.cluster);
            let cause = format!("the instance {:?} lacks its id, state or launch time", instance.id.as_str());
            return Err(Fault::new(FaultKind::Transient, step, cause));
        }
        pools.extend(self.karpenter_pools(listing.karpenter, &mut karpenter_templates).await?);
        self.cache().karpenter_templates = karpenter_templates;
        Ok(Fleet { pools, machines: listing.machines })
    }

    fn is_ours(&self, instance: &Unreadable, pools: &[Pool]) -> bool {
        match pools.iter().find(|pool| pool.members.iter().any(|member| member.id == instance.id)) {
            Some(pool) => self.0.own_groups.has_pool(&pool.name),
            None => instance.group.as_ref().is_some_and(|group| self.0.own_groups.has_group(group)),
        }
    }

    /// What `keep` makes of each scaling group that has the cluster's tag.
    pub(super) async fn list_scaling_groups<T>(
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
        let groups = self.list_scaling_groups(|group| ListedGroup::new(group, &self.0.cluster)).await?;
        let (groups, others): (Vec<_>, Vec<_>) =
            groups.into_iter().partition(|listed| self.0.own_groups.has_pool(&listed.pool.name));
        let each = Vec::from_iter(groups.iter().map(|listed| self.add_warm_pool_and_hooks(listed, watched)));
        let completed = stream::iter(each).buffer_unordered(MAX_CONCURRENT_CALLS).try_collect::<Vec<_>>();
        let (templates, mut pools) = try_join!(self.templates(&groups, known), completed)?;
        pools.iter_mut().for_each(|pool| resolve_templates(pool, &templates));
        // The others stay as they were listed, so that their members are not taken for detached ones of ours.
        pools.extend(others.into_iter().map(|listed| listed.pool));
        pools.sort_by(|a, b| a.name.cmp(&b.name));
        self.cache().templates = templates;
        Ok(pools)
    }

    async fn templates(
        &self,
        groups: &[ListedGroup],
        mut known: Vec<Template>,
    ) -> Result<Vec<Template>, Fault> {
        let purpose = format!("read the launch templates of {}", self.0.cluster);
        // EC2 takes ids or names in one call, not both.
        for (field, by_name) in [("LaunchTemplateId", false), ("LaunchTemplateName", true)] {
            let groups = groups.iter().filter(|listed| listed.template_by_name == by_name);
            let keys: BTreeSet<_> = groups.filter_map(|listed| listed.template_to_look_up(&known)).collect();
            for keys in Vec::from_iter(keys).chunks(200) {
                let query = Query::new("DescribeLaunchTemplates").list(field, keys);
                let found: Vec<Template> = self.0.ec2.list(&purpose, &query).await?;
                if let Some(key) = keys.iter().find(|key| find_template(&found, key).is_none()) {
                    let cause = format!("the launch template {key} does not exist");
                    return Err(Fault::new(FaultKind::NotFound, query.step(&purpose), cause));
                }
                known.retain(|old| find_template(&found, &old.launch_template_id).is_none());
                known.extend(found);
            }
        }
        Ok(known)
    }

    /// The hooks are read only while one of them holds a member.
    async fn add_warm_pool_and_hooks(
        &self,
        listed: &ListedGroup,
        watched: Watched<'_>,
    ) -> Result<Pool, Fault> {
        let mut pool = listed.pool.clone();
        if listed.has_warm_pool {
            let cached = self.cache().warm_pools.get(&pool.name).cloned();
            let mut warm = match cached {
                Some(warm) if !watched.includes(&pool.name) => warm,
                _ => self.warm_pool(&pool.name).await?,
            };
            warm.retain(|warm| pool.members.iter().all(|member| member.id != warm.id));
            self.cache().warm_pools.insert(pool.name.clone(), warm.clone());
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
        match self.cache().hooks.get(pool) {
            Some(Hooks::Known(names)) => return names.clone(),
            Some(Hooks::Unreadable) if !watched.includes(pool) => return Vec::new(),
            _ => {}
        }
        let request = self.0.scaling.describe_lifecycle_hooks().auto_scaling_group_name(pool);
        let step = format!("list the hooks of {pool} (autoscaling:DescribeLifecycleHooks)");
        let hooks = match self.0.session.read_optional(&step, || request.clone().send()).await {
            Ok(answer) => {
                let hooks = answer.lifecycle_hooks().iter();
                let on_termination = hooks.filter(|hook| {
                    hook.lifecycle_transition() == Some("autoscaling:EC2_INSTANCE_TERMINATING")
                });
                Hooks::Known(on_termination.filter_map(|hook| hook.lifecycle_hook_name.clone()).collect())
            }
            Err(failure) if failure.kind == FaultKind::Denied => Hooks::Known(Vec::new()),
            Err(_) => Hooks::Unreadable,
        };
        self.cache().hooks.insert(pool.to_owned(), hooks.clone());
        match hooks {
            Hooks::Known(names) => names,
            Hooks::Unreadable => Vec::new(),
        }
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
        let mut pool = ListedGroup::new(&group.build(), "c").unwrap().pool;
        resolve_templates(&mut pool, &known());
        pool
    }

    #[test]
    fn groups_of_other_clusters_and_those_being_deleted_are_left_out() {
        assert_eq!(resolved(group()).role, Some(kops_model::Role::ControlPlane));
        assert!(ListedGroup::new(&group().build(), "other").is_none());
        assert!(ListedGroup::new(&group().status("Delete in progress").build(), "c").is_none());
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
            ListedGroup::new(&group, "c").unwrap().template_to_look_up(known).is_some()
        };
        assert!(asks("$Latest", "5", &[]) && asks("$Latest", "6", &known()));
        assert!(!asks("3", "3", &[]) && !asks("$Latest", "5", &known()));
    }
}
