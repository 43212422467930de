//! Which of a node's files are wanted, and kOps' names for them.

use std::collections::BTreeSet;

use crate::bundle::BundlePath;

/// The logs to save from `/var/log`. Each name is followed by `.log`, and by a suffix if it was rotated.
const LOGS: &str = "kops-controller kube-apiserver kube-scheduler rescheduler kube-controller-manager etcd \
    etcd-events etcd-cilium etcd-leases glbc cluster-autoscaler kube-addon-manager fluentd kube-proxy \
    node-problem-detector cloud-init-output startupscript kern docker aws-routed-eni/ipamd aws-routed-eni/plugin";
/// Pods whose logs are read from the node's disk, which needs no working API.
const PODS: [&str; 3] = ["external-dns", "dns-controller", "kops-channels"];
/// The files that are read from the journal have these names, so a log of the same name gets a prefix.
const JOURNAL_FILES: [&str; 3] = ["kern.log", "docker.log", "node-problem-detector.log"];

pub(super) const COMPRESSED: &str = "it is compressed, and so cannot be redacted";

/// Patterns for `find`, below `/var/log`.
pub(super) fn log_patterns() -> String {
    let logs = LOGS.split(' ').map(|log| format!("{log}.log*"));
    logs.chain(PODS.map(|pod| format!("pods/kube-system_{pod}-*.log"))).collect::<Vec<_>>().join(" ")
}

/// Whether a path below `/var/log` is wanted.
pub(super) fn is_log(path: &str) -> bool {
    LOGS.split(' ').any(|log| path.strip_prefix(log).is_some_and(|rest| rest.starts_with(".log")))
}

/// Whether a path below `/var/log` is a folder, with its closing slash, that has wanted logs.
pub(super) fn is_log_folder(path: &str) -> bool {
    path.ends_with('/') && LOGS.split(' ').any(|log| log.starts_with(path))
}

/// Whether a file starts as those of gzip, xz, zstd, bzip2, lz4 or zip do.
pub(super) fn is_compressed(start: &[u8]) -> bool {
    let marks: [&[u8]; 6] =
        [b"\x1f\x8b", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"BZh", b"\x04\x22\x4d\x18", b"PK\x03\x04"];
    marks.iter().any(|mark| start.starts_with(mark))
}

/// Chooses the paths in one node's folder, and never the same one twice.
pub(super) struct NodePaths<'a> {
    folder: &'a BundlePath,
    taken: BTreeSet<BundlePath>,
}

impl<'a> NodePaths<'a> {
    pub(super) fn new(folder: &'a BundlePath) -> Self {
        Self { folder, taken: BTreeSet::new() }
    }

    /// The path in the bundle for a path on the node, or for the plain name of a command's output.
    pub(super) fn allocate(&mut self, source: &str) -> BundlePath {
        let path = match source {
            "/etc/hosts" => "etchosts".into(),
            "/proc/modules" => "modules".into(),
            "/var/lib/kubelet/kubelet.conf" => "kubelet.conf".into(),
            _ if source.starts_with("/etc/containerd/") => source.replacen("/etc/", "", 1),
            _ => source.strip_prefix("/var/log/").map_or_else(|| source.replace('/', "_"), log_name),
        };
        let in_folder = |path: &str| path.split('/').fold(self.folder.clone(), |name, part| name.join(part));
        let (mut name, mut copy) = (in_folder(&path), 1);
        while !self.taken.insert(name.clone()) {
            copy += 1;
            name = in_folder(&format!("{path}_{copy}"));
        }
        name
    }
}

fn log_name(path: &str) -> String {
    match PODS.iter().find(|pod| path.starts_with(&format!("pods/kube-system_{pod}-"))) {
        Some(pod) => format!("{pod}.log"),
        None if JOURNAL_FILES.contains(&path) => format!("var_log_{path}"),
        None => path.replace('/', "_"),
    }
}
