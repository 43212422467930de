//! Rewrites a manifest from init containers to image volumes, or back. The result is what kOps would write.

use serde_json::{Value, json};

use super::{
    Binary, Layout, Manifest, Refusal,
    blocks::{
        ETCD_PATH, OPT, copy_container, opt_mount, opt_volume, symlink_container, utils_container,
        volume_name,
    },
    refuse,
    splice::Editor,
    version_numbers,
};

const MOUNTS: &[&str] = &["spec", "containers", "0", "volumeMounts"];
const VOLUMES: &[&str] = &["spec", "volumes"];
const BUNDLED: &str =
    "its etcd binaries are in etcd-manager's own image, as up to kOps 1.26; upgrade with kOps first";

impl Manifest {
    /// The manifest's text, rewritten to use image volumes. Every line outside the changed blocks stays as it is.
    /// Fails for an etcd-manager that would not find its binaries there.
    pub fn to_image_volumes(&self) -> Result<String, Refusal> {
        if self.layout == Layout::Bundled {
            return refuse(BUNDLED);
        }
        if let Some(why) = self.why_manager_too_old() {
            return refuse(why);
        }
        let (mut volumes, mut mounts) = (Vec::new(), Vec::new());
        let mut editor = Editor::new(&self.text, &self.tree);
        if self.layout == Layout::InitContainers {
            for Binary { version, image, aliases } in &self.binaries {
                let name = volume_name(version);
                volumes
                    .push(json!({"name": name, "image": {"pullPolicy": "IfNotPresent", "reference": image}}));
                let mount = |version: &String| {
                    (
                        version_numbers(version),
                        json!({"name": name, "mountPath": format!("{ETCD_PATH}{version}")}),
                    )
                };
                mounts.extend(aliases.iter().chain([version]).map(mount));
            }
            mounts.sort_by(|a, b| a.0.cmp(&b.0));
            editor.remove_key(&["spec", "initContainers"])?;
        }
        let mounts = mounts.into_iter().map(|(_, mount)| mount).collect();
        editor.replace_items(VOLUMES, |volume| volume["name"] == OPT, volumes)?;
        editor.replace_items(MOUNTS, |mount| mount["name"] == OPT, mounts)?;
        editor.finish()
    }

    /// The manifest's text, rewritten to use init containers. `utils` is their kops-utils-cp image.
    pub fn to_init_containers(&self, utils: &str) -> Result<String, Refusal> {
        match self.layout {
            Layout::Bundled => return refuse(BUNDLED),
            Layout::InitContainers => return Ok(self.text.clone()),
            Layout::ImageVolumes => {}
        }
        let mut binaries = self.binaries.clone();
        binaries.iter_mut().for_each(|binary| binary.aliases.sort());
        let links = binaries
            .iter()
            .filter(|binary| !binary.aliases.is_empty())
            .map(|binary| symlink_container(binary, utils));
        let inits =
            [utils_container(utils)].into_iter().chain(binaries.iter().map(copy_container)).chain(links);
        let holds_binaries = |item: &Value| {
            item["name"] == OPT || binaries.iter().any(|binary| item["name"] == volume_name(&binary.version))
        };
        let mut editor = Editor::new(&self.text, &self.tree);
        editor.replace_items(VOLUMES, holds_binaries, vec![opt_volume()])?;
        editor.replace_items(MOUNTS, holds_binaries, vec![opt_mount()])?;
        editor.insert_list(VOLUMES, "initContainers", inits.collect())?;
        editor.finish()
    }
}
