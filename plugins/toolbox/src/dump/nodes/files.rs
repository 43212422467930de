//! Which of a node's files are wanted, and kOps' names for them.

use std::collections::BTreeSet;

use crate::bundle::Name;

/// Wanted from `/var/log`, with `.log` and any suffix of rotation.
const LOGS: &str = "kops-controller kube-apiserver kube-scheduler rescheduler kube-controller-manager etcd \
    etcd-events etcd-cilium etcd-leases glbc cluster-autoscaler kube-addon-manager fluentd kube-proxy \
    node-problem-detector cloud-init-output startupscript kern docker aws-routed-eni/ipamd aws-routed-eni/plugin";
/// Pods whose logs are read from the node's disk, which needs no working API.
const PODS: [&str; 3] = ["external-dns", "dns-controller", "kops-channels"];
/// Extracts of the journal have these names already.
const EXTRACTS: [&str; 3] = ["kern.log", "docker.log", "node-problem-detector.log"];

pub(super) const PACKED: &str = "it is compressed, and so cannot be redacted";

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
pub(super) fn is_packed(start: &[u8]) -> bool {
    let marks: [&[u8]; 6] =
        [b"\x1f\x8b", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"BZh", b"\x04\x22\x4d\x18", b"PK\x03\x04"];
    marks.iter().any(|mark| start.starts_with(mark))
}

/// Gives out places in one node's folder, each only once.
pub(super) struct Places<'a> {
    folder: &'a Name,
    taken: BTreeSet<Name>,
}

impl<'a> Places<'a> {
    pub(super) fn new(folder: &'a Name) -> Self {
        Self { folder, taken: BTreeSet::new() }
    }

    /// The place for a path on the node, or for the plain name of a command's output.
    pub(super) fn of(&mut self, source: &str) -> Name {
        let path = match source {
            "/etc/hosts" => "etchosts".into(),
            "/proc/modules" => "modules".into(),
            "/var/lib/kubelet/kubelet.conf" => "kubelet.conf".into(),
            _ if source.starts_with("/etc/containerd/") => source.replacen("/etc/", "", 1),
            _ => source.strip_prefix("/var/log/").map_or_else(|| source.replace('/', "_"), log_name),
        };
        let place = |path: &str| path.split('/').fold(self.folder.clone(), |name, part| name.join(part));
        let (mut name, mut copy) = (place(&path), 1);
        while !self.taken.insert(name.clone()) {
            copy += 1;
            name = place(&format!("{path}_{copy}"));
        }
        name
    }
}

fn log_name(path: &str) -> String {
    match PODS.iter().find(|pod| path.starts_with(&format!("pods/kube-system_{pod}-"))) {
        Some(pod) => format!("{pod}.log"),
        None if EXTRACTS.contains(&path) => format!("var_log_{path}"),
        None => path.replace('/', "_"),
    }
}
