//! Checksums and krew manifests, for whichever archives of this version are in the folder.

use std::{collections::BTreeMap, fs, path::Path};

use anyhow::{Result, ensure};
use ring::digest::{SHA256, digest};
use serde_json::json;

use crate::{Plugin, VERSION};

fn sha256_hex(bytes: &[u8]) -> String {
    digest(&SHA256, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

pub(crate) fn write(plugins: &[Plugin], out: &Path, url: &str) -> Result<()> {
    let mut sums = BTreeMap::new();
    for entry in fs::read_dir(out)? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        if name.ends_with(".tar.gz") && name.contains(&format!("_v{VERSION}_")) {
            let sum = sha256_hex(&fs::read(out.join(&name))?);
            sums.insert(name, sum);
        }
    }
    fs::write(
        out.join("SHA256SUMS"),
        sums.iter().map(|(name, sum)| format!("{sum}  {name}\n")).collect::<String>(),
    )?;
    for plugin in plugins {
        let (name, about) = (plugin.name(), plugin.0.get_about().map(ToString::to_string));
        let platform = |(file, sum): (&String, &String)| {
            let (os, arch) = file
                .strip_prefix(&format!("{name}_v{VERSION}_"))?
                .strip_suffix(".tar.gz")?
                .split_once('_')?;
            let selector = json!({"matchLabels": {"os": os, "arch": arch}});
            Some(
                json!({"selector": selector, "uri": format!("{url}/{file}"), "sha256": sum, "bin": format!("bin/{}", plugin.binary())}),
            )
        };
        let platforms: Vec<_> = sums.iter().filter_map(platform).collect();
        ensure!(!platforms.is_empty(), "{} has no archive of {name} v{VERSION}", out.display());
        let manifest = json!({
            "apiVersion": "krew.googlecontainertools.github.com/v1alpha2",
            "kind": "Plugin",
            "metadata": {"name": name},
            "spec": {
                "version": format!("v{VERSION}"),
                "shortDescription": about,
                "caveats": format!("For tab completion, run: kubectl {name} completion install"),
                "platforms": platforms,
            },
        });
        fs::write(out.join(format!("{name}.yaml")), kops_model::yaml::to_string(&manifest)?)?;
    }
    Ok(())
}
