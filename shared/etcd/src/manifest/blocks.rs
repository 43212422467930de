//! The volumes, mounts and init containers that kOps writes into a manifest.

use serde_json::{Value, json};

use super::Binary;

/// The name of the volume that init containers copy into.
pub(super) const OPT: &str = "opt";
/// What the folder of an etcd version's binaries starts with. The version follows.
pub(super) const ETCD_PATH: &str = "/opt/etcd-v";

pub(super) fn volume_name(version: &str) -> String {
    format!("etcd-v{}", version.replace('.', "-"))
}

pub(super) fn opt_volume() -> Value {
    json!({"name": OPT, "emptyDir": {}})
}

pub(super) fn opt_mount() -> Value {
    json!({"name": OPT, "mountPath": "/opt"})
}

fn init_container(name: &str, image: &str, command: &str, args: Vec<String>) -> Value {
    json!({"name": name, "image": image, "command": [command], "args": args, "resources": {}, "volumeMounts": [opt_mount()]})
}

/// Copies the `kops-utils-cp` program into `/opt`, where the other init containers run it.
pub(super) fn utils_container(utils: &str) -> Value {
    let args = vec!["--target-dir=/opt/kops-utils/".into(), "--src=/ko-app/kops-utils-cp".into()];
    init_container("kops-utils-cp", utils, "/ko-app/kops-utils-cp", args)
}

fn copying_container(name: &str, binary: &Binary, image: &str, mut args: Vec<String>, source: &str) -> Value {
    args.extend(["etcd", "etcdctl"].map(|program| format!("--src={source}/{program}")));
    init_container(
        &format!("{name}-{}", binary.version.replace('.', "-")),
        image,
        "/opt/kops-utils/kops-utils-cp",
        args,
    )
}

fn target_flag(version: &String) -> String {
    format!("--target-dir={ETCD_PATH}{version}")
}

/// Copies one image's etcd binaries into `/opt`.
pub(super) fn copy_container(binary: &Binary) -> Value {
    copying_container(
        "init-etcd",
        binary,
        &binary.image,
        vec![target_flag(&binary.version)],
        "/usr/local/bin",
    )
}

/// Links the path of each alias to the copied binaries.
pub(super) fn symlink_container(binary: &Binary, utils: &str) -> Value {
    let args = ["--symlink".to_owned()].into_iter().chain(binary.aliases.iter().map(target_flag)).collect();
    copying_container("init-etcd-symlinks", binary, utils, args, &format!("{ETCD_PATH}{}", binary.version))
}
