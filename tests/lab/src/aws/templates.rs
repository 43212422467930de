//! What each version of a launch template launches.

use super::World;
use super::world::INSTANCE_TYPE;

/// The name of every image, which is the one in the lab's specs.
pub(crate) const IMAGE_NAME: &str = "ubuntu/images/hvm-ssd-gp3/ubuntu-noble-24.04-amd64-server-20251001";
/// The number in the id of the image that the first version of a template has.
const FIRST_IMAGE: u64 = 0xc1f2_e3d4_a5b6_9788;

/// The contents of one version of a launch template.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TemplateData {
    /// By default each version has an image of its own.
    pub image: String,
    /// The instance type.
    pub instance_type: String,
    /// The size of the root volume, in GiB.
    pub disk_size: u32,
    /// If set, it takes the place of [`Template::user_data`](super::Template::user_data).
    pub user_data: Option<String>,
}

impl World {
    /// What a version of the template with this name has.
    pub fn template_data(&self, name: &str, version: u32) -> TemplateData {
        self.template_data.get(&(name.into(), version)).cloned().unwrap_or_else(|| TemplateData {
            image: format!("ami-{:017x}", FIRST_IMAGE + u64::from(version) - 1),
            instance_type: INSTANCE_TYPE.into(),
            disk_size: 128,
            user_data: None,
        })
    }

    /// As [`World::outdate`], but the new version is the last one with the changes that `edit` makes.
    pub fn outdate_with(&mut self, asg: &str, edit: impl FnOnce(&mut TemplateData)) {
        self.outdate(asg);
        let latest = self.templates[asg].latest;
        let mut data = self.template_data(asg, latest - 1);
        edit(&mut data);
        self.template_data.insert((asg.into(), latest), data);
    }
}
