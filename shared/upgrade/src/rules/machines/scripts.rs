//! Searches the scripts that run on the machines: hooks and additional user data.
//!
//! A script may hold credentials, so a hit never shows its text.

use std::iter::once;

use base64::{Engine, engine::general_purpose::STANDARD};

use crate::{
    context::Upgrade,
    field::Field,
    hit::{Hit, hits},
};

/// An operating system package that kOps stops installing.
pub(super) struct Package {
    pub(super) name: &'static str,
    /// Another word by which a script shows that it uses the package, such as one of its commands.
    pub(super) alias: Option<&'static str>,
}

impl Package {
    pub(super) const fn named(name: &'static str) -> Self {
        Self { name, alias: None }
    }
}

/// The scripts of the cluster and of every group.
pub(super) fn all<'a>(upgrade: &Upgrade<'a>) -> Vec<Field<'a>> {
    once(upgrade.cluster().key("spec")).chain(upgrade.group_specs()).flat_map(|spec| in_spec(&spec)).collect()
}

/// Hits on the scripts and file assets that have a line for which `matches` is true.
pub(super) fn with_line(upgrade: &Upgrade, matches: fn(&str) -> bool) -> Vec<Hit> {
    let assets = upgrade.in_cluster_and_groups("fileAssets");
    let items = all(upgrade).into_iter().chain(assets.iter().flat_map(Field::items));
    hits(items.filter(|item| lines(item).iter().any(|line| matches(line))).map(|item| item.hit_redacted()))
}

/// Hits on the scripts that run on one of these groups, and use one of `packages` that nothing installs.
pub(super) fn using_packages(upgrade: &Upgrade, group_specs: &[Field], packages: &[Package]) -> Vec<Hit> {
    let mut found = Vec::new();
    for group in group_specs {
        let listed = [upgrade.spec("packages").strings(), group.key("packages").strings()].concat();
        for script in in_spec(&upgrade.cluster().key("spec")).iter().chain(&in_spec(group)) {
            let missing = missing_packages(script, packages, &listed);
            if !missing.is_empty() {
                found.push(Hit::new(&script.name, format!("uses {}", missing.join(", "))));
            }
        }
    }
    found
}

/// Those of `packages` that `script` uses on the host, unless it installs them or the specs have `listed` them.
fn missing_packages(script: &Field, packages: &[Package], listed: &[&str]) -> Vec<&'static str> {
    let lines = lines(script);
    let mentions = |word: &str| lines.iter().any(|line| has_word(line, word));
    // A hook in a container uses the tools of its own image, unless it enters the host.
    if script.key("execContainer").is_set() && !mentions("chroot") && !mentions("nsenter") {
        return Vec::new();
    }
    let is_installed = |package: &str| {
        listed.iter().any(|name| name.contains(package))
            || lines.iter().any(|line| has_word(line, "install") && line.contains(package))
    };
    let used =
        packages.iter().filter(|package| mentions(package.name) || package.alias.is_some_and(mentions));
    used.map(|package| package.name).filter(|name| !is_installed(name)).collect()
}

/// The enabled hooks and the user data of the Cluster's `spec`, or of a group's.
fn in_spec<'a>(spec: &Field<'a>) -> Vec<Field<'a>> {
    let scripts = ["hooks", "additionalUserData"].into_iter().flat_map(|list| spec.key(list).items());
    scripts.filter(|script| !script.key("disabled").is_true()).collect()
}

/// The lines of every string in a script or file asset, without comment lines. Base64 content is decoded.
fn lines(item: &Field) -> Vec<String> {
    let mut text = item.strings().join("\n");
    if item.key("isBase64").is_true()
        && let Ok(content) = STANDARD.decode(item.key("content").text().trim())
    {
        text.push('\n');
        text += &String::from_utf8_lossy(&content);
    }
    text.lines().filter(|line| !line.trim_start().starts_with('#')).map(str::to_owned).collect()
}

fn has_word(line: &str, word: &str) -> bool {
    line.split(|c: char| !c.is_alphanumeric() && !"-_".contains(c)).any(|other| other == word)
}
