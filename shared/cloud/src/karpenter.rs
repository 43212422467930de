//! Finds what the instances of Karpenter groups were launched from, and what they should be.
//!
//! Up to 1.33 kOps makes a launch template for each such group, and an instance needs an update unless it
//! has the latest version. From 1.34 Karpenter makes its own templates and replaces drifted nodes itself.

use std::collections::BTreeMap;

use kops_model::{
    Fault, GroupName, InstanceId,
    fleet::{Launch, Member, Pool},
};

use crate::{Aws, aws::GROUP_TAG, fleet::Template};

/// An instance that Karpenter launched, and the template that its tags name.
#[derive(Debug)]
pub(crate) struct Launched {
    pub(crate) id: InstanceId,
    pub(crate) group: GroupName,
    pub(crate) template_id: Option<String>,
    pub(crate) version: Option<u64>,
}

/// Each group's launch template, or `None` if kOps has made it none.
pub(crate) type Templates = BTreeMap<GroupName, Option<Template>>;

/// Whether `instance` shows that what is `known` of its group's template is missing or out of date.
fn needs_lookup(instance: &Launched, known: &Templates) -> bool {
    match known.get(&instance.group) {
        None => true,
        Some(None) => false,
        Some(Some(template)) => instance.version > Some(template.latest_version_number),
    }
}

fn pool(group: &GroupName, template: &Template, instances: &[Launched]) -> Pool {
    let launch =
        |id: &String, version: u64| Launch::Template { id: id.clone(), version: version.to_string() };
    let members = instances.iter().filter(|instance| instance.group == *group).map(|instance| {
        let id = instance.template_id.as_ref().unwrap_or(&template.launch_template_id);
        let launch = instance.version.map(|version| launch(id, version));
        Member { id: instance.id.clone(), lifecycle: String::new(), launch, protected: false }
    });
    let wanted = launch(&template.launch_template_id, template.latest_version_number);
    Pool::of_karpenter(group.clone(), wanted, members.collect())
}

impl Aws {
    /// A pool for each Karpenter group that has instances and a template from kOps. Updates `known`.
    pub(crate) async fn karpenter_pools(
        &self,
        mut instances: Vec<Launched>,
        known: &mut Templates,
    ) -> Result<Vec<Pool>, Fault> {
        instances.retain(|instance| self.0.owned.has_group(&instance.group));
        if instances.iter().any(|instance| needs_lookup(instance, known)) {
            *known = instances.iter().map(|instance| (instance.group.clone(), None)).collect();
            let groups: Vec<_> = known.keys().map(GroupName::as_str).collect();
            let query =
                self.in_cluster("DescribeLaunchTemplates").filter(&format!("tag:{GROUP_TAG}"), &groups);
            let purpose = format!("read the launch templates of the Karpenter groups of {}", self.0.cluster);
            let found: Vec<Template> = self.0.ec2.list(&purpose, &query).await?;
            for (group, template) in known.iter_mut() {
                // Karpenter's own templates have the same tags, so the name decides.
                let name = format!("{group}.{}", self.0.cluster);
                *template = found.iter().find(|it| it.launch_template_name == name).cloned();
            }
        }
        let pools =
            known.iter().filter_map(|(group, template)| Some(pool(group, template.as_ref()?, &instances)));
        Ok(pools.collect())
    }
}
