//! One version of a launch template, and how it differs from another or from a group's spec.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use kops_model::spec::{GroupDetails, GroupSpec};

const IMAGE: &str = "imageId";
const TYPE: &str = "instanceType";
const DISKS: &str = "blockDeviceMappingSet/";
/// kOps tags each instance with the labels and taints of its Node, below this path.
const NODE_TAGS: &str = "tagSpecificationSet/instance/tagSet/k8s.io/cluster-autoscaler/node-template/";

/// The lines of kOps' user data that stand for something with a name of its own, by how they begin.
const SCRIPT_LINES: [(&str, &str); 2] =
    [("NodeupConfigHash:", "node configuration"), ("NODEUP_", "kOps' installer (nodeup)")];

/// One version of a launch template.
#[derive(Clone, Default, PartialEq)]
pub struct TemplateVersion {
    pub(super) number: String,
    settings: BTreeMap<String, String>,
    user_data: String,
}

/// User data can hold secrets, so it is left out.
impl fmt::Debug for TemplateVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "version {} {:?}", self.number, self.settings)
    }
}

impl TemplateVersion {
    /// `settings` has the fields of `launchTemplateData` but the user data, by path. A member of a list goes
    /// by its name: `blockDeviceMappingSet//dev/sda1/ebs/volumeSize`. `user_data` is text.
    pub fn new(number: String, settings: BTreeMap<String, String>, user_data: String) -> Self {
        Self { number, settings, user_data }
    }

    fn get(&self, path: &str) -> Option<&str> {
        self.settings.get(path).map(String::as_str)
    }

    /// What `new` has instead. Values are given only for the image, the type and the disks.
    pub(super) fn differences_to(&self, new: &Self) -> Vec<String> {
        let change = |path: &str| {
            format!("{} -> {}", self.get(path).unwrap_or("none"), new.get(path).unwrap_or("none"))
        };
        let mut found = Vec::new();
        for (name, path) in [("image", IMAGE), ("type", TYPE)] {
            if self.get(path) != new.get(path) {
                found.push(format!("{name} {}", change(path)));
            } else if new.get(path).is_some_and(|value| value.starts_with("resolve:")) {
                found.push(format!("{name} is looked up at each launch, and may differ"));
            }
        }
        let mut changed = BTreeSet::new();
        let paths: BTreeSet<_> =
            self.settings.keys().chain(new.settings.keys()).map(String::as_str).collect();
        for path in paths.into_iter().filter(|path| self.get(path) != new.get(path)) {
            match path.strip_prefix(DISKS).and_then(|disk| disk.split_once("/ebs/")) {
                Some((disk, "volumeSize")) => found.push(format!("disk {disk} {} GiB", change(path))),
                Some((disk, "volumeType")) => found.push(format!("disk {disk} {}", change(path))),
                _ if matches!(path, IMAGE | TYPE) => {}
                _ => _ = changed.insert(name_of_setting(path)),
            }
        }
        let parts = SCRIPT_LINES.iter().map(|(_, name)| *name).chain(["user data"]);
        let in_script = parts.filter(|part| !self.lines_about(part).eq(new.lines_about(part)));
        found.extend(in_script.chain(changed).map(|name| format!("{name} changed")));
        found
    }

    fn lines_about<'a>(&'a self, part: &'a str) -> impl Iterator<Item = &'a str> {
        self.user_data.lines().filter(move |line| {
            let known = SCRIPT_LINES.iter().find(|(start, _)| line.starts_with(start));
            known.map_or("user data", |(_, name)| name) == part
        })
    }

    /// The id of its image, if only that image's name can tell whether it is the one in `spec`.
    pub(super) fn image_to_look_up(&self, spec: &GroupSpec) -> Option<&str> {
        image_name(spec.image.as_deref()?).and(self.get(IMAGE)).filter(|id| id.starts_with("ami-"))
    }

    /// What `spec` asks for and this version does not have. A field that cannot be compared is left out.
    pub(super) fn differences_to_spec(
        &self,
        spec: &GroupSpec,
        details: &GroupDetails,
        image_names: &BTreeMap<String, String>,
    ) -> Vec<String> {
        let mut found = Vec::new();
        let mut compare = |field: &str, actual: Option<&str>, wanted: Option<&str>| {
            if let (Some(actual), Some(wanted)) = (actual, wanted)
                && actual != wanted
                && !wanted.is_empty()
            {
                found.push(format!("{field} {actual} -> {wanted}"));
            }
        };
        let (image, wanted_image) = (self.get(IMAGE), spec.image.as_deref());
        compare("image", image, wanted_image.filter(|id| id.starts_with("ami-")));
        let name = image.and_then(|id| image_names.get(id));
        compare("image", name.map(String::as_str), wanted_image.and_then(image_name));
        if !details.has_mixed_types {
            let first_type = spec.machine_type.as_deref().and_then(|types| types.split(',').next());
            compare("machineType", self.get(TYPE), first_type);
        }

        // Only the image says which disk is the root, so any disk of the right size will do.
        let disks = self.settings.iter().filter(|(path, _)| path.ends_with("/ebs/volumeSize"));
        let sizes: Vec<_> = disks.map(|(_, size)| size).collect();
        if let Some(size) = details.root_volume_size.map(|size| size.to_string())
            && !sizes.is_empty()
            && !sizes.contains(&&size)
        {
            found.push(format!("rootVolumeSize {size}"));
        }
        // A template that kOps has tagged has at least the label of the group's role.
        if self.settings.keys().any(|path| path.starts_with(NODE_TAGS)) {
            let tag = |kind: &str, key: &str| self.get(&format!("{NODE_TAGS}{kind}/{key}/value"));
            // kOps sets the values of its own labels, whatever the spec says.
            let labels = details.node_labels.iter().filter(|(key, _)| !key.starts_with("kops.k8s.io/"));
            for (key, _) in labels.filter(|(key, value)| tag("label", key) != Some(value)) {
                found.push(format!("node label {key}"));
            }
            // Older releases of kOps tag only the taints that have a value.
            let taints = details.taints.iter().filter_map(|taint| taint.split_once('='));
            for (key, _) in taints.filter(|(key, rest)| rest.contains(':') && tag("taint", key).is_none()) {
                found.push(format!("taint {key}"));
            }
        }
        found
    }
}

/// The name in a spec's `<owner>/<name>` or `<name>`. An id, a parameter and a pattern have none.
fn image_name(image: &str) -> Option<&str> {
    let is_name = !image.starts_with("ami-") && !image.starts_with("ssm:") && !image.contains(['*', '?']);
    is_name.then(|| image.split_once('/').map_or(image, |(_, name)| name))
}

fn name_of_setting(path: &str) -> &str {
    match path.split('/').next().unwrap_or(path) {
        "blockDeviceMappingSet" => "disk settings",
        "iamInstanceProfile" => "instance profile",
        "instanceMarketOptions" => "spot settings",
        "keyName" => "SSH key",
        "metadataOptions" => "metadata settings",
        "networkInterfaceSet" => "network settings",
        "tagSpecificationSet" => "tags",
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use kops_model::{Role, spec::InstanceGroup};

    use super::*;

    const SIZE: &str = "blockDeviceMappingSet//dev/sda1/ebs/volumeSize";
    const SCRIPT: &str = "NODEUP_URL_AMD64=https://a\nexport PASSWORD=hunter2\nNodeupConfigHash: one=\n";

    fn version(changes: &[(&str, &str)], user_data: &str) -> TemplateVersion {
        let usual = [(IMAGE, "ami-a"), (TYPE, "t3.medium"), (SIZE, "64"), ("keyName", "a")];
        let settings = usual.iter().chain(changes).map(|(path, value)| (path.to_string(), value.to_string()));
        TemplateVersion::new("1".into(), settings.collect(), user_data.into())
    }

    #[test]
    fn each_difference_is_named_and_user_data_is_not_shown() {
        let to = |changes: &[(&str, &str)], script: &str| {
            version(&[], SCRIPT).differences_to(&version(changes, script)).join("; ")
        };
        assert_eq!(to(&[], SCRIPT), "");
        assert_eq!(
            to(&[(IMAGE, "ami-b"), (TYPE, "m5.large"), (SIZE, "128")], SCRIPT),
            "image ami-a -> ami-b; type t3.medium -> m5.large; disk /dev/sda1 64 -> 128 GiB"
        );
        assert_eq!(to(&[("keyName", "b"), ("newThing/a", "1")], SCRIPT), "SSH key changed; newThing changed");
        assert_eq!(to(&[], &SCRIPT.replace("one=", "two=")), "node configuration changed");
        assert_eq!(to(&[], &SCRIPT.replace("//a", "//b")), "kOps' installer (nodeup) changed");
        assert_eq!(to(&[], &SCRIPT.replace("hunter2", "hunter3")), "user data changed");
        assert!(!format!("{:?}", version(&[], SCRIPT)).contains("hunter2"));
    }

    #[test]
    fn an_image_that_is_looked_up_at_launch_is_not_called_the_same() {
        let version = version(&[(IMAGE, "resolve:ssm:/image")], "");
        assert_eq!(version.differences_to(&version), ["image is looked up at each launch, and may differ"]);
    }

    fn unapplied(edit: impl FnOnce(&mut GroupSpec, &mut GroupDetails)) -> String {
        let (mut spec, mut details) =
            (InstanceGroup::named("g".into(), Role::Node).spec, GroupDetails::default());
        edit(&mut spec, &mut details);
        let tags = ["label/team", "taint/gpu"].map(|tag| format!("{NODE_TAGS}{tag}/value"));
        let version = version(&[(&tags[0], "a"), (&tags[1], "1:NoSchedule")], "");
        version.differences_to_spec(&spec, &details, &[("ami-a".into(), "os/2024".into())].into()).join("; ")
    }

    #[test]
    fn an_image_is_compared_in_the_form_that_the_spec_has() {
        let with = |image: &str| unapplied(|spec, _| spec.image = Some(image.into()));
        for same_or_unknown in ["ami-a", "123/os/2024", "123/os/*", "ssm:/os/latest", ""] {
            assert_eq!(with(same_or_unknown), "");
        }
        assert_eq!(with("ami-b"), "image ami-a -> ami-b");
        assert_eq!(with("123/os/2025"), "image os/2024 -> os/2025");
    }

    #[test]
    fn type_disk_labels_and_taints_are_compared_with_the_spec() {
        let with = |types: &str, size, team: &str, taint: &str| {
            unapplied(|spec, details| {
                spec.machine_type = Some(types.into());
                details.root_volume_size = Some(size);
                details.node_labels.insert("team".into(), team.into());
                details.taints = vec![taint.into(), "plain:NoSchedule".into()];
            })
        };
        assert_eq!(with("t3.medium,t3.large", 64, "a", "gpu=1:NoSchedule"), "");
        assert_eq!(
            with("m5.large", 128, "b", "db=1:NoSchedule"),
            "machineType t3.medium -> m5.large; rootVolumeSize 128; node label team; taint db"
        );
        let mixed = unapplied(|spec, details| {
            (spec.machine_type, details.has_mixed_types) = (Some("m5.large".into()), true);
        });
        assert_eq!(mixed, "");
    }
}
