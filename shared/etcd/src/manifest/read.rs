//! Recognises a manifest's layout. Anything that kOps would not have written is refused, since a
//! rewrite would drop it.

use kops_model::yaml;
use serde_json::Value;

use super::{
    Binary, Layout, Manifest, Refusal,
    blocks::{self, ETCD_PATH, OPT},
    items, refuse, version_numbers,
};

impl Manifest {
    /// Reads a manifest. Fails if it is not etcd-manager's, or has a layout that we do not know.
    pub fn parse(text: &str) -> Result<Self, Refusal> {
        let documents = yaml::documents(text.as_bytes()).or_else(|error| refuse(error.to_string()))?;
        Self::from_documents(text, documents)
    }

    /// Like [`Self::parse`], for a caller that has already parsed `text` into `documents`.
    pub fn from_documents(text: &str, mut documents: Vec<Value>) -> Result<Self, Refusal> {
        documents.retain(|document| !document.is_null());
        let Ok([tree]) = <[Value; 1]>::try_from(documents) else {
            return refuse("it does not hold exactly one document");
        };
        let spec = &tree["spec"];
        let container = match items(&spec["containers"]) {
            [container] if tree["kind"] == "Pod" && container["name"] == "etcd-manager" => container,
            _ => return refuse("it is not a Pod whose one container is etcd-manager"),
        };
        let (volumes, mounts, inits) =
            (items(&spec["volumes"]), items(&container["volumeMounts"]), items(&spec["initContainers"]));
        let has_opt = check_opt(volumes, mounts)?;
        let mounted = from_volumes(volumes, mounts)?;
        let (layout, mut binaries) = if inits.is_empty() && !mounted.is_empty() {
            (Layout::ImageVolumes, mounted)
        } else if inits.is_empty() && !has_opt {
            (Layout::Bundled, Vec::new())
        } else if !inits.is_empty() && mounted.is_empty() && has_opt {
            (Layout::InitContainers, from_init_containers(inits)?)
        } else {
            return refuse("its init containers, image volumes and /opt make no layout that kOps writes");
        };
        binaries.sort_by_key(|binary| version_numbers(&binary.version));
        let mut paths: Vec<_> =
            binaries.iter().flat_map(|binary| binary.aliases.iter().chain([&binary.version])).collect();
        paths.sort();
        if let Some(pair) = paths.windows(2).find(|pair| pair[0] == pair[1]) {
            return refuse(format!("it provides etcd {} twice", pair[0]));
        }
        Ok(Self { text: text.to_owned(), layout, binaries, tree })
    }
}

/// Whether there is an `opt` volume. Fails if that volume or `/opt` is used in a way that kOps does not.
fn check_opt(volumes: &[Value], mounts: &[Value]) -> Result<bool, Refusal> {
    let opt_volumes: Vec<_> = volumes.iter().filter(|volume| volume["name"] == OPT).collect();
    let in_opt = |path: &str| path == "/opt" || (path.starts_with("/opt/") && !path.starts_with(ETCD_PATH));
    let opt_mounts: Vec<_> =
        mounts.iter().filter(|m| m["name"] == OPT || m["mountPath"].as_str().is_some_and(in_opt)).collect();
    match (&opt_volumes[..], &opt_mounts[..]) {
        ([], []) => Ok(false),
        ([volume], [mount]) if **volume == blocks::opt_volume() && **mount == blocks::opt_mount() => Ok(true),
        _ => refuse("it uses /opt or the volume opt in a way that kOps does not"),
    }
}

/// The etcd version in a path such as `/opt/etcd-v3.5.21`.
fn version_in(path: &str) -> Option<String> {
    let version = path.strip_prefix(ETCD_PATH)?;
    let plain = version.chars().all(|c| c.is_ascii_alphanumeric() || ".-".contains(c));
    (plain && version.starts_with(|c: char| c.is_ascii_digit())).then(|| version.to_owned())
}

fn from_volumes(volumes: &[Value], mounts: &[Value]) -> Result<Vec<Binary>, Refusal> {
    let mut binaries = Vec::new();
    for volume in volumes.iter().filter(|volume| volume.get("image").is_some()) {
        let name = volume["name"].as_str().unwrap_or_default();
        let unknown = || Refusal(format!("its image volume {name:?} is not one that kOps writes"));
        let version_of = |mount: &Value| {
            let has_only_name_and_path = mount.as_object()?.len() == 2;
            if has_only_name_and_path { version_in(mount["mountPath"].as_str()?) } else { None }
        };
        let own_mounts = mounts.iter().filter(|mount| mount["name"] == name);
        let mut aliases = own_mounts.map(version_of).collect::<Option<Vec<_>>>().ok_or_else(unknown)?;
        let at =
            aliases.iter().position(|version| blocks::volume_name(version) == name).ok_or_else(unknown)?;
        let image = volume["image"]["reference"].as_str().ok_or_else(unknown)?.to_owned();
        binaries.push(Binary { version: aliases.remove(at), image, aliases });
    }
    let under_opt = mounts
        .iter()
        .filter(|mount| mount["mountPath"].as_str().is_some_and(|path| path.starts_with(ETCD_PATH)));
    if under_opt.count() != binaries.iter().map(|binary| 1 + binary.aliases.len()).sum::<usize>() {
        return refuse("it mounts etcd binaries from something else than an image");
    }
    Ok(binaries)
}

/// Each init container must be exactly what kOps would write for its image and arguments.
fn from_init_containers(inits: &[Value]) -> Result<Vec<Binary>, Refusal> {
    let mut binaries: Vec<Binary> = Vec::new();
    for init in inits {
        let image = init["image"].as_str().unwrap_or_default();
        let args = || items(&init["args"]).iter().filter_map(Value::as_str);
        let mut targets: Vec<_> =
            args().filter_map(|arg| version_in(arg.strip_prefix("--target-dir=")?)).collect();
        let source = args().find_map(|arg| version_in(arg.strip_prefix("--src=")?.strip_suffix("/etcd")?));
        let linked = source.and_then(|source| binaries.iter_mut().find(|binary| binary.version == source));
        let expected = match linked {
            _ if targets.is_empty() => blocks::utils_container(image),
            Some(binary) if binary.aliases.is_empty() => {
                binary.aliases = targets;
                blocks::symlink_container(binary, image)
            }
            _ => {
                let binary =
                    Binary { version: targets.remove(0), image: image.to_owned(), aliases: Vec::new() };
                let expected = blocks::copy_container(&binary);
                binaries.push(binary);
                expected
            }
        };
        if *init != expected {
            return refuse(format!("its init container {} is not one that kOps writes", init["name"]));
        }
    }
    if binaries.is_empty() { refuse("its init containers copy no etcd") } else { Ok(binaries) }
}
