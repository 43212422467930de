//! Launch templates, as EC2 lists them.

use serde::Deserialize;

#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Template {
    pub(super) launch_template_id: String,
    pub(super) launch_template_name: String,
    pub(super) default_version_number: u64,
    pub(super) latest_version_number: u64,
}

/// The template called `key`: an id, or a name where Auto Scaling gave no id.
pub(super) fn find_template<'a>(templates: &'a [Template], key: &str) -> Option<&'a Template> {
    templates
        .iter()
        .find(|template| template.launch_template_id == key || template.launch_template_name == key)
}
