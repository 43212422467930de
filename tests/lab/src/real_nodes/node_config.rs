//! The files that set a machine up as a node, which kOps' nodeup would write.

use std::collections::BTreeMap;
use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::HEALTH_PORT;
use super::disk::{CNI_PLUGINS, CONTAINERD_1, CONTAINERD_2};
use super::images::{self, APP_IMAGE};
use crate::objects::role_label;
use crate::pki::Authority;
use crate::{Machine, Object, Role, Store, kubeconfig, tools};

const POD_NETWORK: &str = "100.96.0.0/16";

/// By path below the machine's root.
type Files = BTreeMap<String, String>;

/// What all machines of a lab are set up from.
pub(crate) struct NodeConfig {
    ca: Arc<Authority>,
    api: SocketAddr,
    store: Store,
    node_grace: Duration,
    keys: PathBuf,
}

impl NodeConfig {
    pub fn new(
        ca: Arc<Authority>,
        api: SocketAddr,
        store: Store,
        node_grace: Duration,
        dir: &Path,
    ) -> Result<Self> {
        let keys = dir.join("ssh");
        fs::create_dir(&keys)?;
        for key in ["host", "user"] {
            let mut keygen = Command::new("ssh-keygen");
            keygen.args(["-q", "-t", "ed25519", "-N", "", "-f"]).arg(keys.join(key));
            tools::run(keygen)?;
        }
        Ok(Self { ca, api, store, node_grace, keys })
    }

    pub(super) fn ssh_key(&self) -> PathBuf {
        self.keys.join("user")
    }

    /// A control-plane machine takes its containerd, its kubelet's gates and its etcd manifests from the store.
    pub(super) fn files(&self, machine: &Machine) -> Result<Files> {
        let stored = match machine.role {
            Role::ControlPlane => self.store.document(&Store::node_config_path(&machine.group))?,
            _ => Value::Null,
        };
        let mut files = self.system_files(machine)?;
        files.extend(self.kubelet_files(machine, &stored)?);
        let is_containerd_1 = stored["containerdConfig"]["version"].text().starts_with("1.");
        files.extend(containerd_files(machine)?);

        let mut flags = format!(
            "--config=/var/lib/kubelet/kubelet.conf --kubeconfig=/etc/lab/kubelet.kubeconfig \
             --cloud-provider=external --node-ip={}",
            machine.address
        );
        let mut archives = images::FOR_ALL.to_owned();
        if machine.role != Role::Node {
            flags += &format!(" --register-with-taints={}=:NoSchedule", role_label(machine.role));
        }
        if machine.role == Role::ControlPlane {
            archives += &format!(" {}", images::FOR_CONTROL_PLANE);
            files.extend(self.control_plane_manifests(machine)?);
        }
        let containerd = if is_containerd_1 { CONTAINERD_1 } else { CONTAINERD_2 };
        let settings = format!("CONTAINERD={containerd}\nIMAGES='{archives}'\nKUBELET_FLAGS='{flags}'\n");
        files.insert("etc/lab/settings".into(), settings);
        Ok(files)
    }

    fn system_files(&self, machine: &Machine) -> Result<Files> {
        let version = self.store.aws.with(|world| world.instances[&machine.id].template_version);
        let accounts = "root:*:0:0::/root:/bin/sh\nsshd:*:100:100::/run/sshd:/bin/false\nubuntu:*:1000:1000::/:/bin/sh\n";
        let permit =
            ["auth", "account", "session"].map(|it| format!("{it} required pam_permit.so\n")).concat();
        let sshd = "HostKey /etc/ssh/host_key\nAuthorizedKeysFile /etc/ssh/authorized_keys\nStrictModes no\n";
        Ok(files([
            ("usr/sbin/lab-init", include_str!("init.sh").into()),
            ("etc/lab/template-version", version.to_string()),
            ("etc/machine-id", format!("{:032x}\n", fastrand::u128(..))),
            ("etc/hosts", format!("127.0.0.1 localhost\n{} {}\n", machine.address, machine.id)),
            ("etc/resolv.conf", String::new()),
            ("etc/passwd", accounts.into()),
            ("etc/group", "root:*:0:\nsshd:*:100:\nubuntu:*:1000:\n".into()),
            (
                "etc/sudoers",
                "ubuntu ALL=(ALL) NOPASSWD: ALL\nDefaults secure_path=/usr/sbin:/usr/bin\n".into(),
            ),
            ("etc/pam.d/sudo", permit.clone()),
            ("etc/pam.d/other", permit),
            ("etc/ssh/sshd_config", sshd.into()),
            ("etc/ssh/host_key", fs::read_to_string(self.keys.join("host"))?),
            ("etc/ssh/authorized_keys", fs::read_to_string(self.keys.join("user.pub"))?),
            // The kernel's log and its auditing are the host's.
            ("etc/systemd/journald.conf", "[Journal]\nReadKMsg=no\nAudit=\nSystemMaxUse=32M\n".into()),
            ("tmp/.keep", String::new()),
        ]))
    }

    fn kubelet_files(&self, machine: &Machine, stored: &Value) -> Result<Files> {
        let login = |user: &str, group: &str| -> Result<String> {
            let user = kubeconfig::certificate_user(&self.ca.client(user, group)?);
            kubeconfig::text("lab", &format!("https://{}", self.api), &self.ca, user)
        };
        let gates = stored["KubeletConfig"]["featureGates"].as_object().into_iter().flatten();
        let gates: BTreeMap<_, _> = gates.map(|(name, value)| (name, value == "true")).collect();
        // Nothing here lowers an OOM score or raises a limit, since a container may not.
        let kubelet = json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
            "staticPodPath": "/etc/kubernetes/manifests", "featureGates": gates,
            "authentication": {"x509": {"clientCAFile": "/etc/lab/ca.crt"}},
            "nodeLeaseDurationSeconds": self.node_grace.as_secs(),
            "cgroupDriver": "cgroupfs", "protectKernelDefaults": true, "failSwapOn": false,
            "oomScoreAdj": 0, "maxOpenFiles": 20_000, "makeIPTablesUtilChains": false,
        });
        let proxy = json!({
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration",
            "clientConnection": {"kubeconfig": "/etc/lab/kube-proxy.kubeconfig"},
            "mode": "nftables", "clusterCIDR": POD_NETWORK, "oomScoreAdj": 0,
            "conntrack": {"maxPerCore": 0, "tcpEstablishedTimeout": "0s", "tcpCloseWaitTimeout": "0s"},
        });
        Ok(files([
            ("etc/lab/ca.crt", self.ca.pem()),
            ("etc/lab/kubelet.kubeconfig", login(&format!("system:node:{}", machine.id), "system:nodes")?),
            ("etc/lab/kube-proxy.kubeconfig", login("system:kube-proxy", "lab")?),
            ("etc/lab/kube-proxy.json", proxy.to_string()),
            ("etc/kubernetes/manifests/.keep", String::new()),
            ("var/lib/kubelet/kubelet.conf", serde_yaml::to_string(&kubelet)?),
        ]))
    }

    /// The lab's API server and controllers run outside the machines, so their pods only stand in. As with
    /// kOps, the API server's pod has a port that says whether the node's own etcd answers.
    fn control_plane_manifests(&self, machine: &Machine) -> Result<Files> {
        let mut manifests = Files::new();
        for etcd in ["main", "events"] {
            let path = Store::manifest_path(etcd, &machine.group);
            let text = self.store.read(&path).with_context(|| format!("the store has no {path}"))?;
            manifests.insert(format!("etc/kubernetes/manifests/etcd-{etcd}.yaml"), text);
        }
        for app in ["kube-apiserver", "kube-controller-manager", "kube-scheduler"] {
            let mut container = json!({"name": app, "image": APP_IMAGE});
            if app == "kube-apiserver" {
                let (port, answer) = (HEALTH_PORT.to_string(), include_str!("sidecar.sh"));
                container["command"] = json!(["nc", "-ll", "-p", port, "-e", "sh", "-c", answer]);
                container["readinessProbe"] = json!({
                    "httpGet": {"host": "127.0.0.1", "port": HEALTH_PORT, "path": "/healthz"},
                    "periodSeconds": 1, "timeoutSeconds": 15,
                });
            }
            let pod = json!({
                "apiVersion": "v1", "kind": "Pod",
                "metadata": {"name": app, "namespace": "kube-system", "labels": {"k8s-app": app}},
                "spec": {"hostNetwork": true, "priorityClassName": "system-cluster-critical", "containers": [container]},
            });
            manifests.insert(format!("etc/kubernetes/manifests/{app}.json"), pod.to_string());
        }
        Ok(manifests)
    }
}

fn containerd_files(machine: &Machine) -> Result<Files> {
    // containerd 2 converts this format by itself.
    let config = format!(
        "version = 2\n\
         disabled_plugins = ['io.containerd.internal.v1.opt', 'io.containerd.nri.v1.nri']\n\
         [plugins.'io.containerd.grpc.v1.cri']\n\
         sandbox_image = '{APP_IMAGE}'\n\
         restrict_oom_score_adj = true\n\
         disable_apparmor = true\n\
         [plugins.'io.containerd.grpc.v1.cri'.cni]\n\
         bin_dir = '{CNI_PLUGINS}'\n"
    );
    let addresses =
        json!({"type": "host-local", "subnet": pod_range(machine)?, "routes": [{"dst": "0.0.0.0/0"}]});
    let network =
        json!({"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": addresses}]});
    Ok(files([("etc/containerd/config.toml", config), ("etc/cni/net.d/pods.conflist", network.to_string())]))
}

fn files<const N: usize>(files: [(&str, String); N]) -> Files {
    files.into_iter().map(|(path, content)| (path.to_owned(), content)).collect()
}

/// The last byte of a machine's address, which no other machine of a lab this small has.
pub(super) fn host_number(machine: &Machine) -> Result<u8> {
    Ok(machine.address.parse::<Ipv4Addr>()?.octets()[3])
}

pub(super) fn pod_range(machine: &Machine) -> Result<String> {
    Ok(format!("100.96.{}.0/24", host_number(machine)?))
}

/// Makes a pod run the node's own kube-proxy, with its log where kOps has it.
pub(crate) fn run_real_kube_proxy(pod: &mut Value) {
    let command = "exec chroot /node env PATH=/usr/sbin /opt/kubernetes/kube-proxy \
                   --config=/etc/lab/kube-proxy.json >>/node/var/log/kube-proxy.log 2>&1";
    pod["hostNetwork"] = json!(true);
    pod["volumes"] = json!([{"name": "node", "hostPath": {"path": "/"}}]);
    pod["containers"] = json!([{
        "name": "kube-proxy", "image": APP_IMAGE, "command": ["sh", "-c", command],
        "securityContext": {"capabilities": {"add": ["NET_ADMIN"]}},
        "volumeMounts": [{"name": "node", "mountPath": "/node"}],
    }]);
}
