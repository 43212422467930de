//! The listing, the cloud's files and the specs, with no Kubernetes behind them.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, SystemTime},
};

use kops_lab::{
    Role,
    aws::{Activity, Aws, GroupSetup, Reachability, State, Tags, Volume},
};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::walk;
use crate::{
    access::account::{Account, CLUSTER, REGION, empty_aws},
    plugin::{Launch, column},
};

const MARKER: &str = "marker7f3a9c";

/// Two running workers in a target group and a classic balancer, a stopped one, and another cluster.
struct Cloud {
    account: Account,
    /// Stands in for a Kubernetes API that refuses everything.
    api: Aws,
    out: TempDir,
    running: Vec<String>,
    stopped: String,
}

impl Cloud {
    fn new() -> Self {
        let account = Account::new();
        let (running, stopped) = account.aws.with(|world| {
            let asg = format!("nodes.{CLUSTER}");
            let (running, stopped) = (world.members(&asg), world.add_warm(&asg));
            world.group(&asg).warm_size = 1;
            assert_eq!(world.instance(&stopped).state, State::Stopped);
            let tags = Tags::from([("KubernetesCluster".into(), CLUSTER.into())]);
            for key in [world.add_target_group("tcp", Duration::ZERO), world.add_classic("old")] {
                world.balancer(&key).tags = tags.clone();
            }
            world.add_api_balancer(CLUSTER, "api.elb.invalid");
            world
                .volumes
                .insert("vol-1".into(), Volume { asg: asg.clone(), attached_to: None, stuck: true, tags });
            let (error, at) = (Some("no capacity".into()), SystemTime::now());
            world.group(&asg).activities.push(Activity {
                id: "1".into(),
                description: "Launching".into(),
                error,
                at,
            });
            world.add_group(GroupSetup::new("other.test", "workers", Role::Node, 1));
            world.add_api_balancer("other.test", "other.elb.invalid");
            world.faults.page_size = Some(1);
            (running, stopped)
        });
        Self { account, api: empty_aws(), out: TempDir::new().unwrap(), running, stopped }
    }

    fn list(&self, args: &str) -> Command {
        let mut command = self.account.kubectl(&format!("kops-toolbox dump {args}"));
        command.env("AWS_REGION", REGION).current_dir(self.out.path());
        command
    }

    /// A dump that dials no node.
    fn save(&self, args: &str) -> Command {
        let config = json!({
            "apiVersion": "v1", "kind": "Config",
            "clusters": [{"name": "c", "cluster": {"server": self.api.url()}}],
            "users": [{"name": "u", "user": {}}],
            "contexts": [{"name": CLUSTER, "context": {"cluster": "c", "user": "u"}}],
        });
        self.account.write(".kube/config", &config.to_string());
        let mut command = self.list(&format!("--context {CLUSTER} --max-nodes 0 {args}"));
        command.arg("--ssh-config").arg(self.account.write("ssh", "Host *\n  ProxyCommand false\n"));
        command
    }

    fn read(&self, path: &str) -> Value {
        serde_yaml::from_slice(&fs::read(self.out.path().join("d").join(path)).unwrap()).unwrap()
    }

    /// The index's items about the cloud that have this status.
    fn items(&self, status: &str) -> Vec<String> {
        let index = self.read("index.json");
        let items = index["items"].as_array().unwrap().iter().filter(|item| item["status"] == status);
        items
            .map(|item| item["path"].as_str().unwrap().to_owned())
            .filter(|path| path.starts_with("cloud"))
            .collect()
    }

    fn deny(&self, action: &str) {
        self.account.aws.with(|world| world.faults.denied = [action.to_owned()].into());
    }
}

/// The mode and the text of everything below `root`.
fn tree(root: &Path) -> BTreeMap<PathBuf, (u32, String)> {
    let read = |path: PathBuf| {
        let text = if path.is_dir() { String::new() } else { fs::read_to_string(&path).unwrap() };
        let mode = path.metadata().unwrap().permissions().mode() & 0o777;
        (path.strip_prefix(root).unwrap().to_owned(), (mode, text))
    };
    walk(root).into_iter().map(read).collect()
}

#[test]
fn the_listing_is_the_same_in_yaml_and_json_and_asks_only_for_what_it_shows() {
    let cloud = Cloud::new();
    let listing = cloud.list("-o json --strict").run().exits(0).json();
    let yaml = cloud.list("").run().exits(0).prints("\nresources:\n").stdout;
    assert_eq!(serde_yaml::from_str::<Value>(&yaml).unwrap(), listing);

    let types = ["instance", "instance", "load-balancer", "load-balancer", "subnet", "target-group", "vpc"];
    assert_eq!(column(&listing["resources"], "type"), types);
    assert_eq!(column(&listing["instances"], "name"), cloud.running);
    let address = cloud.account.aws.with(|world| world.instance(&cloud.running[0]).private_ip);
    let first = json!({"name": cloud.running[0], "privateAddresses": [address], "roles": ["node"], "sshUser": "ubuntu"});
    assert_eq!(listing["instances"][0], first);
    assert_eq!(listing["resources"][0]["raw"]["State"], json!({"Code": 16, "Name": "running"}));
    assert_eq!(
        listing["loadBalancers"],
        json!([{"name": "api-shop-example-test", "dnsName": "api.elb.invalid"}])
    );
    for call in cloud.account.take_calls() {
        let unshown =
            ["Scaling", "Volumes", "Template", "Health"].iter().any(|word| call.action.contains(word));
        assert!(!unshown && !call.is_write(), "{call:?}");
    }
}

#[test]
fn a_folder_also_gets_what_kops_does_not_print() {
    let cloud = Cloud::new();
    let listing = cloud.save("--dir d -o json").run().exits(0).json();
    assert_eq!(cloud.items("failed"), [""; 0]);
    let file = |name: &str| cloud.read(&format!("cloud/{name}.json"));
    assert_eq!(file("listing"), listing);
    assert_eq!(column(&file("stopped-instances"), "InstanceId"), [&cloud.stopped]);
    assert_eq!(column(&file("volumes"), "VolumeId"), ["vol-1"]);
    assert_eq!(column(&file("launch-templates"), "LaunchTemplateName"), [format!("nodes.{CLUSTER}")]);
    assert_eq!(file("launch-template-versions")[0]["LaunchTemplateVersions"][0]["VersionNumber"], 1);
    assert_eq!(column(&file("autoscaling-groups")[0]["Instances"], "InstanceId"), cloud.running);
    assert_eq!(file("autoscaling-activities")[0]["Activities"][0]["StatusMessage"], "no capacity");
    assert_eq!(cloud.read("kops/instancegroups/nodes.yaml")["spec"]["role"], "Node");
}

#[test]
fn the_health_of_both_kinds_of_target_is_saved() {
    let cloud = Cloud::new();
    cloud.account.aws.with(|world| {
        let mut setup = GroupSetup::new(CLUSTER, "web", Role::Node, 1);
        (setup.target_groups, setup.classic) = world.balancers.keys().cloned().partition(|key| key != "old");
        world.add_group(setup);
    });
    cloud.save("--dir d").run().exits(0);
    let health = cloud.read("cloud/target-health.yaml");
    assert_eq!(health[0]["TargetHealthDescriptions"][0]["TargetHealth"]["State"], "healthy");
    assert_eq!(cloud.read("cloud/classic-target-health.yaml")[0]["InstanceStates"][0]["State"], "InService");
}

#[test]
fn a_denied_call_costs_one_entry_and_fails_only_a_strict_dump() {
    let cloud = Cloud::new();
    cloud.save("--dir d").run().exits(0);
    let whole = cloud.items("ok");
    for (action, name) in [("Vpcs", "vpcs"), ("RouteTables", "route-tables"), ("Images", "images")] {
        let (action, path) = (format!("ec2:Describe{action}"), format!("cloud/{name}.yaml"));
        cloud.deny(&action);
        cloud.save("--dir d").run().exits(0).prints(&cloud.running[0]);
        assert_eq!(cloud.items("failed"), [&*path]);
        assert_eq!(cloud.items("ok").len(), whole.len() - 1);
        cloud.list("").run().exits(0).says(&action).says("1 item(s) failed");
        cloud.list("--strict").run().exits(1).prints(&cloud.running[0]);
    }
    cloud.deny("autoscaling:DescribeAutoScalingGroups");
    cloud.save("--dir d").run().exits(0);
    assert_eq!(cloud.items("failed"), ["cloud/autoscaling-groups.yaml"]);
    assert_eq!(cloud.items("skipped"), ["cloud/autoscaling-activities.yaml"]);
}

#[test]
fn with_aws_down_nothing_is_printed_and_the_exit_is_2() {
    let cloud = Cloud::new();
    for (state, args) in [(Reachability::Refuse, ""), (Reachability::Hang, "--timeout 2s")] {
        cloud.account.aws.set_reachability(state);
        assert_eq!(cloud.list(args).run().exits(2).says("nothing could be collected").stdout, "");
    }
}

#[test]
fn with_the_store_down_the_listing_still_comes() {
    let cloud = Cloud::new();
    cloud.deny("s3:*");
    let listing = cloud.list("-o json").run().exits(0).says("Warning: kops: ").json();
    assert_eq!(column(&listing["instances"], "name"), cloud.running);
}

#[test]
fn another_cloud_is_one_failure_that_names_it() {
    let cloud = Cloud::new();
    cloud.account.store_cluster("azure");
    cloud.list("").run().exits(2).says("it runs on azure");
    cloud.save("--dir d").run().exits(0);
    assert_eq!(cloud.items("failed"), ["cloud"]);
    assert_eq!(cloud.read("kops/cluster.yaml")["spec"]["cloudProvider"], "azure");
}

#[test]
fn a_bad_format_is_refused_before_any_call() {
    let cloud = Cloud::new();
    cloud.list("-o table").run().exits(2).says("yaml, json");
    assert!(cloud.account.take_calls().is_empty());
}

#[test]
fn secrets_reach_no_file_and_the_store_s_secret_folders_are_never_asked_for() {
    let cloud = Cloud::new();
    let account = &cloud.account;
    account.aws.with(|world| {
        world.instance(&cloud.running[0]).tags.insert("api-token".into(), MARKER.into());
        world
            .group(&format!("nodes.{CLUSTER}"))
            .tags
            .insert("db".into(), format!("postgres://app:{MARKER}@db"));
        world.templates.values_mut().for_each(|template| template.user_data = MARKER.into());
    });
    let spec = json!({
        "cloudProvider": "aws", "subnets": [{"name": "a", "zone": format!("{REGION}a")}],
        "nodeTerminationHandler": {"webhookURL": format!("https://chat.invalid/{MARKER}")},
    });
    let config = json!({"apiVersion": "kops.k8s.io/v1alpha2", "kind": "Cluster", "metadata": {"name": CLUSTER}, "spec": spec});
    account.store("config", &config.to_string());
    account.store("cluster-completed.spec", &config.to_string());
    account.store_group(
        "nodes",
        &format!("role: Node, additionalUserData: [{{name: a, content: echo {MARKER}}}]"),
    );
    let pod = json!({"kind": "Pod", "spec": {"containers": [{"env": [{"name": "S3_SECRET_ACCESS_KEY", "value": MARKER}]}]}});
    account.store("manifests/etcd/main.yaml", &pod.to_string());
    for path in
        ["pki/private/kubernetes-ca/keyset.yaml", "secrets/admin", "backups/etcd/main/1/etcd.backup.gz"]
    {
        account.store(path, MARKER);
    }

    let ended = cloud.save("--dir d").run().exits(0).prints("api-token");

    let files = tree(&cloud.out.path().join("d"));
    for file in ["cluster", "cluster-completed", "instancegroups/nodes", "manifests/etcd/main"] {
        assert!(files[Path::new(&format!("kops/{file}.yaml"))].1.contains("REDACTED"), "{file}");
    }
    for text in files.values().map(|file| &file.1).chain([&ended.stdout, &ended.stderr]) {
        // The second is the marker in base64, as EC2 gives user data.
        assert!(!text.contains(MARKER) && !text.contains("bWFya2VyN2YzYTlj"), "{text}");
    }
    for call in account.take_calls() {
        let names = |folder| call.params.values().any(|value| value.contains(folder));
        assert!(!["/pki", "/secrets", "/backups"].into_iter().any(names), "{call:?}");
    }
}

#[test]
fn an_archive_unpacks_to_the_same_private_files() {
    let cloud = Cloud::new();
    let unpack = |archive| {
        let into = TempDir::new().unwrap();
        let mut tar = Command::new("tar");
        tar.arg("-xzf").arg(cloud.out.path().join(archive)).current_dir(into.path());
        tar.run().exits(0);
        tree(&into.path().join(CLUSTER))
    };
    cloud.save("--archive alone.tar.gz").run().exits(0);
    assert_eq!(fs::read_dir(cloud.out.path()).unwrap().count(), 1);
    cloud.save("--dir d --archive both.tar.gz").run().exits(0);
    let files = tree(&cloud.out.path().join("d"));
    assert_eq!((files[Path::new("cloud")].0, files[Path::new("cloud/listing.yaml")].0), (0o700, 0o600));
    assert_eq!(unpack("both.tar.gz"), files);
    assert!(unpack("alone.tar.gz").keys().eq(files.keys()));
}
