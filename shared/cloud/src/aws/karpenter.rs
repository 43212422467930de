//! Finds what the instances of Karpenter groups were launched from, and what they should be.
//!
//! Up to 1.33 kOps makes a launch template for each such group, and an instance needs an update unless it
//! has the latest version. From 1.34 Karpenter makes its own templates and replaces drifted nodes itself.

use kops_model::{Fault, GroupName};
use kops_provider::aws::{KarpenterTemplate, Launch, Member};

use super::{
    Clients, GROUP_TAG, cache::TemplatesByGroup, instance_list::KarpenterInstance, templates::Template,
};

/// Whether `instance` shows that what is `known` of its group's template is missing or out of date.
fn needs_lookup(instance: &KarpenterInstance, known: &TemplatesByGroup) -> bool {
    let Some(template) = known.get(&instance.group) else { return true };
    template.as_ref().is_some_and(|template| instance.version > Some(template.latest_version_number))
}

fn with_members(
    group: &GroupName,
    template: &Template,
    instances: &[KarpenterInstance],
) -> KarpenterTemplate {
    let launch =
        |id: &String, version: u64| Launch::Template { id: id.clone(), version: version.to_string() };
    let members = instances.iter().filter(|instance| instance.group == *group).map(|instance| {
        let id = instance.template_id.as_ref().unwrap_or(&template.launch_template_id);
        let launch = instance.version.map(|version| launch(id, version));
        Member { id: instance.id.clone(), lifecycle: String::new(), launch, protected: false }
    });
    let wanted = launch(&template.launch_template_id, template.latest_version_number);
    KarpenterTemplate { group: group.clone(), launch: wanted, members: members.collect() }
}

impl Clients {
    /// The template of each Karpenter group that has instances and a template from kOps. Updates `known`.
    pub(super) async fn karpenter_templates(
        &self,
        mut instances: Vec<KarpenterInstance>,
        known: &mut TemplatesByGroup,
    ) -> Result<Vec<KarpenterTemplate>, Fault> {
        instances.retain(|instance| self.own_groups.has_group(&instance.group));
        if instances.iter().any(|instance| needs_lookup(instance, known)) {
            *known = instances.iter().map(|instance| (instance.group.clone(), None)).collect();
            let groups: Vec<_> = known.keys().map(GroupName::as_str).collect();
            let query =
                self.cluster_query("DescribeLaunchTemplates").filter(&format!("tag:{GROUP_TAG}"), &groups);
            let purpose = format!("read the launch templates of the Karpenter groups of {}", self.cluster);
            let found: Vec<Template> = self.ec2.list(&purpose, &query).await?;
            for (group, template) in known.iter_mut() {
                // Karpenter's own templates have the same tags, so the name decides.
                let name = format!("{group}.{}", self.cluster);
                *template = found.iter().find(|it| it.launch_template_name == name).cloned();
            }
        }
        let templates = known
            .iter()
            .filter_map(|(group, template)| Some(with_members(group, template.as_ref()?, &instances)));
        Ok(templates.collect())
    }
}
