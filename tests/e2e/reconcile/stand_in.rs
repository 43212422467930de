//! A stand-in for kOps. It records its arguments, and changes the launch templates as `kops update cluster` does.
//!
//! Like the real one, it holds the workers at the version of the oldest control-plane Node.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
    thread::sleep,
    time::{Duration, Instant},
};

use kops_lab::{Lab, Object, Role};
use kops_model::version::Version;
use serde_json::{Value, json};

use crate::plugin::{Ended, Launch, Running, SHORT_DELAYS, kubectl};

/// The flags of `kops update cluster` that we may pass, each with the first kOps minor that has it.
const FLAGS: [(&str, u64); 8] = [
    ("--name", 0),
    ("--state", 0),
    ("--config", 0),
    ("--yes", 0),
    ("--create-kube-config", 0),
    ("--allow-kops-downgrade", 19),
    ("--prune", 29),
    ("--instance-group-roles", 31),
];

/// One run of `kops update cluster`.
#[derive(Debug)]
pub struct Call {
    /// Without the suffix.
    path: PathBuf,
    pub arguments: Vec<String>,
}

impl Call {
    pub fn has(&self, flag: &str) -> bool {
        self.arguments.iter().any(|argument| argument.split('=').next() == Some(flag))
    }

    /// `control-plane`, `all`, `prune` or `dry-run`.
    pub fn kind(&self) -> &'static str {
        match (self.has("--yes"), self.has("--instance-group-roles"), self.has("--prune")) {
            (false, _, _) => "dry-run",
            (true, true, _) => "control-plane",
            (true, false, true) => "prune",
            (true, false, false) => "all",
        }
    }

    /// Ends the run. With a status other than 0, `output` goes to stderr.
    pub fn end(&self, status: u8, output: &str) {
        fs::write(self.path.with_extension("output"), format!("{output}\n")).unwrap();
        fs::write(self.path.with_extension("answer"), status.to_string()).unwrap();
        fs::rename(self.path.with_extension("answer"), self.path.with_extension("status")).unwrap();
    }
}

pub struct StandIn<'a> {
    lab: &'a Lab,
    pub version: &'static str,
    folder: PathBuf,
    /// By group, the kOps and the Kubernetes of its launch template.
    templates: BTreeMap<String, (String, String)>,
    /// The arguments of each `kops update cluster` so far.
    pub arguments: Vec<String>,
    /// Their [kinds](Call::kind).
    pub kinds: Vec<&'static str>,
}

fn groups(lab: &Lab) -> Vec<(String, Role)> {
    lab.aws().with(|world| world.groups.values().map(|it| (it.instance_group.clone(), it.role)).collect())
}

pub fn set_kubernetes_in_spec(lab: &Lab, version: &str) {
    lab.store().edit("config", |config| config["spec"]["kubernetesVersion"] = json!(version));
}

/// The version of each Node that has this role label.
pub fn kubelets(lab: &Lab, role: &str) -> Vec<String> {
    let nodes = lab.list(&format!("/api/v1/nodes?labelSelector=node-role.kubernetes.io/{role}"));
    nodes.iter().map(|node| node["status"]["nodeInfo"]["kubeletVersion"].text()[1..].to_owned()).collect()
}

impl<'a> StandIn<'a> {
    /// Makes the lab a cluster that `last_kops` has set up with `kubernetes`, and installs kOps `version`.
    pub fn install(lab: &'a Lab, (last_kops, kubernetes): (&str, &str), version: &'static str) -> Self {
        let folder = lab.home().join("kops bin");
        fs::create_dir(&folder).unwrap();
        fs::write(folder.join("kops"), include_str!("kops.sh")).unwrap();
        fs::set_permissions(folder.join("kops"), fs::Permissions::from_mode(0o755)).unwrap();
        for node in lab.list("/api/v1/nodes") {
            let status = json!({"status": {"nodeInfo": {"kubeletVersion": format!("v{kubernetes}")}}});
            lab.patch(&format!("/api/v1/nodes/{}/status", node.name()), status);
        }
        for mut pod in lab.list("/api/v1/pods?labelSelector=k8s-app%3Dkube-apiserver") {
            pod["spec"]["containers"][0]["image"] =
                json!(format!("registry.k8s.io/kube-apiserver:v{kubernetes}"));
            let path = format!("/api/v1/namespaces/kube-system/pods/{}", pod.name());
            lab.patch(&path, json!({"spec": {"containers": pod["spec"]["containers"]}}));
        }
        set_kubernetes_in_spec(lab, kubernetes);
        let (templates, arguments, kinds) = Default::default();
        let mut kops = Self { lab, version, folder, templates, arguments, kinds };
        for (group, role) in groups(lab) {
            kops.set_template(&group, role, (last_kops.into(), kubernetes.into()));
        }
        kops.write_completed_spec(last_kops);
        kops
    }

    /// `reconcile` with this kOps, [`SHORT_DELAYS`] and these further arguments.
    pub fn reconcile(&self, args: &str) -> Command {
        let args = format!("kops-rolling-update reconcile {} {args}", SHORT_DELAYS.join(" "));
        let mut command = kubectl(self.lab, &args);
        command.arg("--kops-binary").arg(self.folder.join("kops"));
        command
    }

    /// Runs `reconcile` to its end.
    pub fn run(&mut self, args: &str) -> Ended {
        let running = self.reconcile(args).start();
        self.finish(running)
    }

    /// Serves `running` until it ends.
    pub fn finish(&mut self, mut running: Running) -> Ended {
        while let Some(call) = self.next_call(&mut running, |_| false) {
            self.carry_out(&call);
        }
        running.wait()
    }

    /// Serves `running` up to the next call of this kind, which is left unanswered.
    #[track_caller]
    pub fn hold(&mut self, running: &mut Running, kind: &str) -> Call {
        loop {
            let call =
                self.next_call(running, |_| false).unwrap_or_else(|| panic!("{}", running.so_far("stderr")));
            if call.kind() == kind {
                return call;
            }
            self.carry_out(&call);
        }
    }

    /// Serves `running` until its stderr has `text`.
    #[track_caller]
    pub fn serve_until_it_says(&mut self, running: &mut Running, text: &str) {
        let has_said = |running: &Running| running.so_far("stderr").contains(text);
        while let Some(call) = self.next_call(running, has_said) {
            self.carry_out(&call);
        }
        assert!(has_said(running), "it ended without {text:?}:\n{}", running.so_far("stderr"));
    }

    /// The next `kops update cluster`. There is none once `running` has ended, or `is_enough`.
    fn next_call(&mut self, running: &mut Running, is_enough: impl Fn(&Running) -> bool) -> Option<Call> {
        let began = Instant::now();
        while !running.has_ended() && !is_enough(running) {
            assert!(began.elapsed() < Lab::TIMEOUT * 3, "no progress:\n{}", running.so_far("stderr"));
            match take_call(&self.folder) {
                Some(call) if call.arguments == ["version", "--short"] => call.end(0, self.version),
                Some(call) => {
                    self.arguments.push(call.arguments.join(" "));
                    self.kinds.push(call.kind());
                    return Some(call);
                }
                None => sleep(Duration::from_millis(20)),
            }
        }
        None
    }

    /// Does what kOps would do, and ends the call.
    pub fn carry_out(&mut self, call: &Call) {
        let minor = self.version.parse::<Version>().unwrap().minor();
        let known = FLAGS.iter().filter(|(flag, since)| *since <= minor && call.has(flag)).count();
        assert_eq!(
            (&call.arguments[..2], known),
            (&["update", "cluster"].map(String::from)[..], call.arguments.len() - 2)
        );

        let config: Value = serde_yaml::from_str(&self.lab.store().read("config").unwrap()).unwrap();
        let target = config["spec"]["kubernetesVersion"].text().to_owned();
        let held = kubelets(self.lab, "control-plane").into_iter().chain([target.clone()]);
        let held = held.min_by_key(|version| version.parse::<Version>().unwrap().numbers()).unwrap();
        let mut changes = String::new();
        for (group, role) in groups(self.lab) {
            let is_worker = role == Role::Node;
            let wanted =
                (self.version.to_owned(), if is_worker && minor >= 31 { &held } else { &target }.clone());
            if self.templates[&group] == wanted || is_worker && call.kind() == "control-plane" {
                continue;
            }
            changes += &format!("  LaunchTemplate/{}\n", self.lab.asg(&group));
            if call.has("--yes") {
                self.set_template(&group, role, wanted);
                self.lab.outdate(&group);
            }
        }
        if call.has("--yes") {
            self.write_completed_spec(self.version);
            call.end(0, "Cluster changes have been applied to the cloud.");
        } else if changes.is_empty() {
            call.end(0, "No changes need to be applied");
        } else {
            call.end(0, &format!("Will modify resources:\n{changes}\nMust specify --yes to apply changes"));
        }
    }

    fn set_template(&mut self, group: &str, role: Role, (kops, kubernetes): (String, String)) {
        let folder = if role == Role::Node { "node" } else { "control-plane" };
        let path = format!("igconfig/{folder}/{group}/nodeupconfig.yaml");
        self.lab.store().write(&path, &format!("KubernetesVersion: {kubernetes}\n"));
        self.lab.fleet().set_kubelet_of_new_nodes(group, &kubernetes);
        self.templates.insert(group.into(), (kops, kubernetes));
    }

    fn write_completed_spec(&self, kops: &str) {
        let store = self.lab.store();
        store.write("cluster-completed.spec", &store.read("config").unwrap());
        store.write("kops-version.txt", kops);
    }
}

fn take_call(folder: &Path) -> Option<Call> {
    let mut paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let path = paths.find(|path| path.extension().is_some_and(|end| end == "arguments"))?;
    let arguments = fs::read_to_string(&path).unwrap().lines().map(Into::into).collect();
    fs::remove_file(&path).unwrap();
    Some(Call { path: path.with_extension(""), arguments })
}
