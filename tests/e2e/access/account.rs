//! A simulated AWS account with a cluster and no Kubernetes, which starts at once.

use std::{env, fs, path::PathBuf, process::Command};

use kops_lab::{
    Role,
    aws::{Aws, Call, GroupSetup},
    tools,
};
use tempfile::TempDir;

use crate::plugin::folder;

pub const CLUSTER: &str = "shop.example.test";
pub const BUCKET: &str = "state";
pub const REGION: &str = "eu-west-1";
pub const KEY: &str = "AKIAACCOUNT";

/// An account with nothing in it.
pub fn empty_aws() -> Aws {
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(Aws::start(REGION)).unwrap()
}

pub struct Account {
    pub aws: Aws,
    home: TempDir,
}

impl Account {
    /// The cluster has one group, `nodes`, of two instances.
    pub fn new() -> Self {
        let account = Self { aws: empty_aws(), home: TempDir::new().unwrap() };
        account.store_cluster("aws");
        account.add_group("nodes", 2);
        account
    }

    /// Writes a file of the cluster's folder in the state store.
    pub fn store(&self, path: &str, text: &str) {
        self.aws.with(|world| world.put_object(BUCKET, &format!("{CLUSTER}/{path}"), text));
    }

    pub fn store_cluster(&self, cloud: &str) {
        let spec = format!("cloudProvider: {cloud}, subnets: [{{name: a, zone: {REGION}a}}]");
        for path in ["config", "cluster-completed.spec"] {
            self.store(path, &manifest("Cluster", CLUSTER, &spec));
        }
    }

    pub fn store_group(&self, name: &str, spec: &str) {
        self.store(&format!("instancegroup/{name}"), &manifest("InstanceGroup", name, spec));
    }

    /// Adds workers to the store and the cloud, and returns their Auto Scaling name.
    pub fn add_group(&self, name: &str, size: usize) -> String {
        self.store_group(name, "role: Node");
        self.aws.with(|world| world.add_group(GroupSetup::new(CLUSTER, name, Role::Node, size)))
    }

    /// Writes a file below the user's home.
    pub fn write(&self, path: &str, text: &str) -> PathBuf {
        let path = self.home.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, text).unwrap();
        path
    }

    /// The calls since this was last asked.
    pub fn take_calls(&self) -> Vec<Call> {
        self.aws.with(|world| std::mem::take(&mut world.calls))
    }

    /// `kubectl` with these arguments, and an environment that names the cluster, its store and a key.
    pub fn kubectl(&self, args: &str) -> Command {
        let mut command = Command::new(tools::kubernetes().unwrap().join("kubectl"));
        command.args(args.split_whitespace()).env_clear().env("HOME", self.home.path());
        command.env("PATH", env::join_paths([folder(), "/usr/bin".into(), "/bin".into()]).unwrap());
        command.envs([
            ("KOPS_CLUSTER_NAME", CLUSTER),
            ("KOPS_STATE_STORE", &format!("s3://{BUCKET}")),
            ("AWS_ENDPOINT_URL", &self.aws.url()),
            ("AWS_ACCESS_KEY_ID", KEY),
            ("AWS_SECRET_ACCESS_KEY", "dummy"),
            ("AWS_EC2_METADATA_DISABLED", "true"),
        ]);
        command
    }

    /// A roll's preview as JSON, from the store and the cloud alone.
    pub fn preview(&self, args: &str) -> Command {
        self.kubectl(&format!("kops-rolling-update --cloudonly -o json {args}"))
    }
}

fn manifest(kind: &str, name: &str, spec: &str) -> String {
    format!("apiVersion: kops.k8s.io/v1alpha2\nkind: {kind}\nmetadata:\n  name: {name}\nspec: {{{spec}}}\n")
}
