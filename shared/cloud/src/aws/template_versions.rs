//! The contents of launch template versions, and the names of their images.

use std::collections::BTreeMap;

use futures::future::BoxFuture;
use kops_model::{Fault, FaultKind};
use kops_provider::aws::TemplateVersion;

use super::{
    Aws, Clients,
    client::{ec2::Query, element::Element},
    user_data,
};

/// The fields by which the members of a template's lists are told apart.
const MEMBER_NAMES: [&str; 4] = ["deviceName", "deviceIndex", "resourceType", "key"];

impl Aws {
    /// The names of those of these images that still exist, by id. An upgrade rule for AWS asks this.
    // Inlined into another crate, this would have that crate compile the clients again.
    #[inline(never)]
    pub fn image_names<'a>(
        &'a self,
        ids: &'a [&str],
    ) -> BoxFuture<'a, Result<BTreeMap<String, String>, Fault>> {
        Box::pin(self.0.image_names(ids))
    }
}

impl Clients {
    /// These versions of the launch template `id`.
    pub(crate) async fn read_template_versions(
        &self,
        id: &str,
        versions: &[&str],
    ) -> Result<Vec<TemplateVersion>, Fault> {
        let query = Query::new("DescribeLaunchTemplateVersions")
            .with("LaunchTemplateId", id)
            .list("LaunchTemplateVersion", versions);
        let purpose = format!("read the launch template {id}");
        let items = self.read_items(&purpose, &query, "launchTemplateVersionSet").await?;
        Ok(items.iter().filter_map(read_version).collect())
    }

    pub(crate) async fn image_names(&self, ids: &[&str]) -> Result<BTreeMap<String, String>, Fault> {
        // Asking by id would fail the whole call for one image that is gone.
        let query = Query::new("DescribeImages").with("IncludeDeprecated", "true").filter("image-id", ids);
        let images = self.read_items("read the names of the images", &query, "imagesSet").await?;
        let name =
            |image: &Element| Some((image.text("imageId")?.to_owned(), image.text("name")?.to_owned()));
        Ok(images.iter().filter_map(name).collect())
    }

    async fn read_items(&self, purpose: &str, query: &Query, list: &str) -> Result<Vec<Element>, Fault> {
        let answer: Element = self.ec2.read_optional(purpose, query).await?;
        let missing =
            || Fault::new(FaultKind::Transient, query.step(purpose), format!("the answer has no {list}"));
        answer.into_items(list).ok_or_else(missing)
    }
}

fn read_version(version: &Element) -> Option<TemplateVersion> {
    let (data, mut settings) = (version.at("launchTemplateData")?, BTreeMap::new());
    for (name, field) in data.children().filter(|(name, _)| *name != "userData") {
        flatten(name, field, &mut settings);
    }
    let user_data = user_data::expand(data.text("userData").unwrap_or_default());
    Some(TemplateVersion::new(version.text("versionNumber")?.to_owned(), settings, user_data))
}

/// Adds each value below `element` under its path. kOps writes its lists in a random order, so a member's
/// place in its list is no part of a path.
fn flatten(path: &str, element: &Element, settings: &mut BTreeMap<String, String>) {
    if element.children().next().is_none() {
        // Members without a name, such as security groups, share one path.
        let known = settings.remove(path);
        let mut values: Vec<_> =
            known.iter().flat_map(|it| it.split('\n')).chain([element.own_text()]).collect();
        values.sort_unstable();
        settings.insert(path.to_owned(), values.join("\n"));
    }
    for (name, child) in element.children() {
        let member = MEMBER_NAMES.iter().filter(|_| name == "item").find_map(|field| child.text(field));
        flatten(&format!("{path}/{}", member.unwrap_or(name)), child, settings);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn version(tags: [&str; 2], groups: [&str; 2]) -> TemplateVersion {
        let tags =
            tags.map(|tag| format!("<item><key>{}</key><value>{}</value></item>", &tag[..1], &tag[1..]));
        let groups = groups.map(|id| format!("<groupId>{id}</groupId>"));
        let xml = format!(
            "<item><versionNumber>1</versionNumber><launchTemplateData><tagSpecificationSet><item>\
             <resourceType>instance</resourceType><tagSet>{}</tagSet></item></tagSpecificationSet>\
             <networkInterfaceSet><item><deviceIndex>0</deviceIndex><groupSet>{}</groupSet></item>\
             </networkInterfaceSet></launchTemplateData></item>",
            tags.concat(),
            groups.concat()
        );
        read_version(&quick_xml::de::from_str(&xml).unwrap()).unwrap()
    }

    #[test]
    fn the_order_of_a_list_is_no_difference() {
        let usual = version(["a1", "b2"], ["sg-1", "sg-2"]);
        assert_eq!(usual, version(["b2", "a1"], ["sg-2", "sg-1"]));
        assert_ne!(usual, version(["a2", "b1"], ["sg-1", "sg-2"]));
        assert_ne!(usual, version(["a1", "b2"], ["sg-3", "sg-2"]));
    }
}
