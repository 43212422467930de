//! Reads a cluster's scaling groups and instances in a number of calls that does not grow with them.

use std::{
    collections::BTreeSet,
    sync::{MutexGuard, PoisonError},
};

use aws_sdk_autoscaling::types::{AutoScalingGroup, Filter, Instance, LaunchTemplateSpecification};
use futures::{StreamExt, TryStreamExt, stream, try_join};
use kops_model::{Fault, FaultKind, GroupName};
use kops_provider::aws::{Launch, Listing, LoadBalancer, Member, ScalingGroup};

use super::{
    CLUSTER_TAG, Clients, GROUP_TAG, MAX_CONCURRENT_CALLS,
    cache::{Cache, Hooks},
    client::{Failure, ec2::Query},
    instance_list::{InstanceList, Unreadable},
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
    fn includes(self, name: &str) -> bool {
        match self {
            Self::All => true,
            Self::Only(names) => names.contains(name),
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
    scaling: ScalingGroup,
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
        let classic = group.load_balancer_names().iter().cloned().map(LoadBalancer::Classic);
        let scaling = ScalingGroup {
            name: group.auto_scaling_group_name()?.to_owned(),
            group: tag(GROUP_TAG).map(Into::into),
            role: roles.min(),
            min: size(group.min_size()),
            max: size(group.max_size()),
            desired: weights::desired_instances(group),
            launch: launch(group.launch_configuration_name(), template),
            suspended: group.suspended_processes().iter().filter_map(|it| it.process_name.clone()).collect(),
            balancers: group
                .target_group_arns()
                .iter()
                .cloned()
                .map(LoadBalancer::TargetGroup)
                .chain(classic)
                .collect(),
            members: group.instances().iter().filter_map(member).collect(),
            termination_hooks: Vec::new(),
        };
        let template_by_name = template.is_some_and(|it| it.launch_template_id().is_none_or(str::is_empty));
        Some(Self { scaling, has_warm_pool: group.warm_pool_configuration().is_some(), template_by_name })
    }

    /// This group's template, if it must be looked up because it is missing from `known` or outdated there.
    fn template_to_look_up(&self, known: &[Template]) -> Option<&str> {
        let Some(Launch::Template { id, version }) = &self.scaling.launch else { return None };
        // A member with a later version than the latest that we know shows that the cache is outdated.
        let is_current = |template: &Template| {
            !self.scaling.members.iter().any(|member| {
                matches!(&member.launch, Some(Launch::Template { id, version })
                    if *id == template.launch_template_id
                        && version.parse().is_ok_and(|number: u64| number > template.latest_version_number))
            })
        };
        let needed = self.template_by_name || matches!(version.as_str(), "$Latest" | "$Default" | "");
        (needed && !find_template(known, id).is_some_and(is_current)).then_some(id)
    }
}

fn resolve_templates(scaling: &mut ScalingGroup, templates: &[Template]) {
    if let Some(Launch::Template { id, version }) = &mut scaling.launch
        && let Some(template) = find_template(templates, id)
    {
        match version.as_str() {
            "$Latest" => *version = template.latest_version_number.to_string(),
            "$Default" | "" => *version = template.default_version_number.to_string(),
            _ => {}
        }
    }
    for launch in scaling.members.iter_mut().map(|member| &mut member.launch).chain([&mut scaling.launch]) {
        if let Some(Launch::Template { id, .. }) = launch
            && let Some(template) = find_template(templates, id)
        {
            id.clone_from(&template.launch_template_id);
        }
    }
}

impl Clients {
    /// Reads the cluster's scaling groups and instances.
    pub(crate) async fn list(&self) -> Result<Listing, Fault> {
        self.read_listing(TemplateSource::Ec2, Watched::All, self.list_instances()).await
    }

    /// Like [`Self::list`], with the template versions that were last resolved. If `watched` is given, warm
    /// pools and hooks are read only for the scaling groups with those names.
    pub(crate) async fn list_again(&self, watched: Option<&BTreeSet<String>>) -> Result<Listing, Fault> {
        self.read_listing(
            TemplateSource::Cache,
            watched.map_or(Watched::All, Watched::Only),
            self.list_instances(),
        )
        .await
    }

    /// Like [`Self::list_again`]. EC2, whose answer is by far the largest, is asked only for the `awaited` groups.
    pub(crate) async fn list_awaited(
        &self,
        watched: &BTreeSet<String>,
        awaited: &BTreeSet<GroupName>,
    ) -> Result<Listing, Fault> {
        let Some(last) = self.cache().instances.clone() else { return self.list_again(Some(watched)).await };
        self.read_listing(
            TemplateSource::Cache,
            Watched::Only(watched),
            self.list_instances_of(awaited, last),
        )
        .await
    }

    fn cache(&self) -> MutexGuard<'_, Cache> {
        self.cache.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn read_listing(
        &self,
        source: TemplateSource,
        watched: Watched<'_>,
        instances: impl Future<Output = Result<InstanceList, Fault>>,
    ) -> Result<Listing, Fault> {
        let (known, mut known_by_group) = match source {
            TemplateSource::Ec2 => Default::default(),
            TemplateSource::Cache => {
                let cache = self.cache();
                (cache.templates.clone(), cache.karpenter_templates.clone())
            }
        };
        let (groups, list) = try_join!(self.read_scaling_groups(known, watched), instances)?;
        // An instance of ours that is left out of the fleet would be taken for terminated.
        if let Some(instance) = list.unreadable.iter().find(|instance| self.is_ours(instance, &groups)) {
            let step = format!("list the instances of {} (ec2:DescribeInstances)", self.cluster);
            let cause = format!("the instance {:?} lacks its id, state or launch time", instance.id.as_str());
            return Err(Fault::new(FaultKind::Transient, step, cause));
        }
        self.cache().instances = Some(list.clone());
        let karpenter_templates = self.karpenter_templates(list.karpenter, &mut known_by_group).await?;
        self.cache().karpenter_templates = known_by_group;
        Ok(Listing { groups, instances: list.instances, karpenter_templates })
    }

    fn is_ours(&self, instance: &Unreadable, groups: &[ScalingGroup]) -> bool {
        match groups.iter().find(|scaling| scaling.members.iter().any(|member| member.id == instance.id)) {
            Some(scaling) => self.own_groups.has_scaling_group(&scaling.name),
            None => instance.group.as_ref().is_some_and(|group| self.own_groups.has_group(group)),
        }
    }

    /// What `keep` makes of each scaling group that has the cluster's tag.
    pub(super) async fn list_scaling_groups<T>(
        &self,
        keep: impl Fn(&AutoScalingGroup) -> Option<T>,
    ) -> Result<Vec<T>, Failure> {
        let (cluster, keep) = (&self.cluster, &keep);
        let filter = Filter::builder().name(format!("tag:{CLUSTER_TAG}")).values(cluster).build();
        let request = &self.scaling.describe_auto_scaling_groups().filters(filter).max_records(100);
        let page = |token| async move {
            let page = request.clone().set_next_token(token).send().await?;
            Ok::<_, Failure>((page.auto_scaling_groups().iter().filter_map(keep).collect(), page.next_token))
        };
        let step = format!("list the scaling groups of {cluster} (autoscaling:DescribeAutoScalingGroups)");
        self.session.read_pages(&step, page).await
    }

    async fn read_scaling_groups(
        &self,
        known: Vec<Template>,
        watched: Watched<'_>,
    ) -> Result<Vec<ScalingGroup>, Fault> {
        let groups = self.list_scaling_groups(|group| ListedGroup::new(group, &self.cluster)).await?;
        let (groups, others): (Vec<_>, Vec<_>) =
            groups.into_iter().partition(|listed| self.own_groups.has_scaling_group(&listed.scaling.name));
        let each = Vec::from_iter(groups.iter().map(|listed| self.add_warm_pool_and_hooks(listed, watched)));
        let completed = stream::iter(each).buffer_unordered(MAX_CONCURRENT_CALLS).try_collect::<Vec<_>>();
        let (templates, mut scaling_groups) = try_join!(self.templates(&groups, known), completed)?;
        scaling_groups.iter_mut().for_each(|scaling| resolve_templates(scaling, &templates));
        // The others stay as they were listed, so that their members are not taken for detached ones of ours.
        scaling_groups.extend(others.into_iter().map(|listed| listed.scaling));
        scaling_groups.sort_by(|a, b| a.name.cmp(&b.name));
        self.cache().templates = templates;
        Ok(scaling_groups)
    }

    async fn templates(
        &self,
        groups: &[ListedGroup],
        mut known: Vec<Template>,
    ) -> Result<Vec<Template>, Fault> {
        let purpose = format!("read the launch templates of {}", self.cluster);
        // EC2 takes ids or names in one call, not both.
        for (field, by_name) in [("LaunchTemplateId", false), ("LaunchTemplateName", true)] {
            let groups = groups.iter().filter(|listed| listed.template_by_name == by_name);
            let keys: BTreeSet<_> = groups.filter_map(|listed| listed.template_to_look_up(&known)).collect();
            for keys in Vec::from_iter(keys).chunks(200) {
                let query = Query::new("DescribeLaunchTemplates").list(field, keys);
                let found: Vec<Template> = self.ec2.list(&purpose, &query).await?;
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
    ) -> Result<ScalingGroup, Fault> {
        let mut scaling = listed.scaling.clone();
        if listed.has_warm_pool {
            let cached = self.cache().warm_pools.get(&scaling.name).cloned();
            let mut warm = match cached {
                Some(warm) if !watched.includes(&scaling.name) => warm,
                _ => self.warm_pool(&scaling.name).await?,
            };
            warm.retain(|warm| scaling.members.iter().all(|member| member.id != warm.id));
            self.cache().warm_pools.insert(scaling.name.clone(), warm.clone());
            scaling.members.extend(warm);
        }
        if scaling.members.iter().any(|member| member.lifecycle == "Terminating:Wait") {
            scaling.termination_hooks = self.termination_hooks(&scaling.name, watched).await;
        }
        Ok(scaling)
    }

    async fn warm_pool(&self, name: &str) -> Result<Vec<Member>, Failure> {
        let request = &self.scaling.describe_warm_pool().auto_scaling_group_name(name);
        let page = |token| async move {
            let page = request.clone().set_next_token(token).send().await?;
            Ok::<_, Failure>((page.instances().iter().filter_map(member).collect(), page.next_token))
        };
        let step = format!("list the warm pool of {name} (autoscaling:DescribeWarmPool)");
        self.session.read_pages(&step, page).await
    }

    /// The names only explain a wait, so a failure to read them is no failure to read the fleet.
    async fn termination_hooks(&self, name: &str, watched: Watched<'_>) -> Vec<String> {
        match self.cache().hooks.get(name) {
            Some(Hooks::Known(names)) => return names.clone(),
            Some(Hooks::Unreadable) if !watched.includes(name) => return Vec::new(),
            _ => {}
        }
        let request = self.scaling.describe_lifecycle_hooks().auto_scaling_group_name(name);
        let step = format!("list the hooks of {name} (autoscaling:DescribeLifecycleHooks)");
        let hooks = match self.session.read_optional(&step, || request.clone().send()).await {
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
        self.cache().hooks.insert(name.to_owned(), hooks.clone());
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

    fn resolved(group: AutoScalingGroupBuilder) -> ScalingGroup {
        let mut scaling = ListedGroup::new(&group.build(), "c").unwrap().scaling;
        resolve_templates(&mut scaling, &known());
        scaling
    }

    #[test]
    fn groups_of_other_clusters_and_those_being_deleted_are_left_out() {
        assert_eq!(resolved(group()).role, Some(kops_model::Role::ControlPlane));
        assert!(ListedGroup::new(&group().build(), "other").is_none());
        assert!(ListedGroup::new(&group().status("Delete in progress").build(), "c").is_none());
    }

    #[test]
    fn a_group_s_launch_is_resolved_to_an_id_and_a_number() {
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
        let scaling = resolved(group().launch_template(version("$Latest")).instances(instance));
        assert_ne!(scaling.members[0].launch, scaling.launch);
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
