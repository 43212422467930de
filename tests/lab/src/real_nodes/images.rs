//! Container images, built from the disk's own programs. No machine can reach a registry.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use serde_json::{Value, json};
use tar::{Builder, EntryType, Header};

/// An image with BusyBox: a shell, `httpd`, `wget` and so on. Without a command it sleeps.
pub const APP_IMAGE: &str = "registry.test/busybox:1";

/// OCI archives on the disk.
pub(super) const FOR_ALL: &str = "/opt/images/all.tar";
pub(super) const FOR_CONTROL_PLANE: &str = "/opt/images/control-plane.tar";

/// The add-ons only sleep.
const SLEEPERS: [&str; 4] = [
    APP_IMAGE,
    "registry.test/coredns:1",
    "registry.test/coredns-autoscaler:1",
    "registry.test/ebs-csi-controller:1",
];

/// Writes the archives. The control plane's images have the names that the lab's etcd manifests use. The
/// etcd in them is real, and etcd-manager and kops-utils-cp are scripts.
pub(super) fn build(disk: &Path) -> Result<()> {
    let from_disk = |path: &str| fs::read(disk.join(path));
    let applets = Command::new(disk.join("usr/bin/busybox")).arg("--list").output()?.stdout;
    let links: Vec<_> = String::from_utf8(applets)?.lines().map(|name| format!("bin/{name}")).collect();
    let busybox = layer(&[("bin/busybox", &from_disk("usr/bin/busybox")?)], &links)?;
    let manager = layer(
        &[
            ("ko-app/etcd-manager", include_bytes!("etcd-manager.sh")),
            ("lib64/ld-linux-x86-64.so.2", &from_disk("usr/lib/x86_64-linux-gnu/ld-linux-x86-64.so.2")?),
            ("lib/x86_64-linux-gnu/libc.so.6", &from_disk("usr/lib/x86_64-linux-gnu/libc.so.6")?),
        ],
        &[],
    )?;
    let copier = layer(&[("ko-app/kops-utils-cp", include_bytes!("kops-utils-cp.sh"))], &[])?;
    // Nothing runs etcdctl, but the init containers copy it.
    let etcd = [("usr/local/bin/etcd", &from_disk("usr/bin/etcd")?[..]), ("usr/local/bin/etcdctl", b"")];
    let etcd = layer(&etcd, &[])?;

    fs::create_dir_all(disk.join("opt/images"))?;
    let mut all = Archive::default();
    SLEEPERS.iter().for_each(|name| all.add_image(name, &[&busybox]));
    all.write(&disk.join(&FOR_ALL[1..]))?;
    let mut control_plane = Archive::default();
    for (name, top) in [
        ("registry.k8s.io/etcd-manager/etcd-manager-slim:v3.0.20250917", &manager),
        ("registry.k8s.io/kops/kops-utils-cp:1.34.1", &copier),
        ("registry.k8s.io/etcd:v3.5.23", &etcd),
    ] {
        control_plane.add_image(name, &[&busybox, top]);
    }
    control_plane.write(&disk.join(&FOR_CONTROL_PLANE[1..]))
}

/// A tar file of executables, and of `links` to BusyBox.
fn layer(files: &[(&str, &[u8])], links: &[String]) -> Result<Vec<u8>> {
    let header = |kind, size: usize| {
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(0o755);
        header.set_size(size as u64);
        header.set_uid(0);
        header.set_gid(0);
        header
    };
    let mut tar = Builder::new(Vec::new());
    for (path, content) in files {
        tar.append_data(&mut header(EntryType::Regular, content.len()), path, *content)?;
    }
    for link in links.iter().filter(|link| *link != "bin/busybox") {
        tar.append_link(&mut header(EntryType::Symlink, 0), link, "busybox")?;
    }
    Ok(tar.into_inner()?)
}

/// An OCI image layout.
#[derive(Default)]
struct Archive {
    files: BTreeMap<String, Vec<u8>>,
    manifests: Vec<Value>,
}

impl Archive {
    fn add_image(&mut self, name: &str, layers: &[&[u8]]) {
        let layers: Vec<_> = layers.iter().map(|layer| self.add_blob("layer.v1.tar", layer)).collect();
        let sleep = "trap exit TERM; while true; do sleep 3600 & wait; done";
        let config = json!({
            "os": "linux", "architecture": "amd64",
            "config": {"Env": ["PATH=/bin"], "Cmd": ["/bin/sh", "-c", sleep]},
            "rootfs": {"type": "layers", "diff_ids": layers.iter().map(|it| &it["digest"]).collect::<Vec<_>>()},
        });
        let config = self.add_blob("config.v1+json", config.to_string().as_bytes());
        let kind = "application/vnd.oci.image.manifest.v1+json";
        let manifest = json!({"schemaVersion": 2, "mediaType": kind, "config": config, "layers": layers});
        let mut entry = self.add_blob("manifest.v1+json", manifest.to_string().as_bytes());
        entry["annotations"] = json!({"io.containerd.image.name": name});
        self.manifests.push(entry);
    }

    /// Returns the blob's descriptor.
    fn add_blob(&mut self, kind: &str, content: &[u8]) -> Value {
        let hash = ring::digest::digest(&ring::digest::SHA256, content);
        let hash: String = hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        self.files.insert(format!("blobs/sha256/{hash}"), content.into());
        let kind = format!("application/vnd.oci.image.{kind}");
        json!({"mediaType": kind, "digest": format!("sha256:{hash}"), "size": content.len()})
    }

    fn write(mut self, path: &Path) -> Result<()> {
        let index = json!({"schemaVersion": 2, "manifests": self.manifests});
        self.files.insert("index.json".into(), index.to_string().into());
        self.files.insert("oci-layout".into(), json!({"imageLayoutVersion": "1.0.0"}).to_string().into());
        let files: Vec<_> = self.files.iter().map(|(name, content)| (name.as_str(), &content[..])).collect();
        Ok(fs::write(path, layer(&files, &[])?)?)
    }
}
