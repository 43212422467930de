//! What the plan foresees: budgets, data and pods that cannot move, room, and what changes.

use std::time::{Duration, Instant};

use kops_lab::{
    Budget, Lab, Object, Reply, Role, annotation,
    aws::{Target, TargetState, TemplateData},
};
use serde_json::{Value, json};

use super::support::*;
use crate::plugin::{Launch, column, kubectl, roll};

const HOSTNAME: &str = "kubernetes.io/hostname";

fn plan(lab: &Lab, args: &str) -> Value {
    kubectl(lab, &format!("kops-rolling-update -o json {args}")).run().exits(0).json()
}

fn table(lab: &Lab, args: &str) -> String {
    kubectl(lab, &format!("kops-rolling-update {args}")).run().exits(0).stdout
}

/// The warnings of one kind, each as `name: message`.
fn warnings(plan: &Value, kind: &str) -> Vec<String> {
    let of_kind = plan["warnings"].each().filter(|warning| warning["kind"] == kind);
    of_kind.map(|warning| format!("{}: {}", warning["name"].text(), warning["message"].text())).collect()
}

#[track_caller]
fn assert_warns(plan: &Value, kind: &str, texts: &[&str]) {
    let found = warnings(plan, kind);
    let is_right = matches!(&found[..], [only] if texts.iter().all(|text| only.contains(text)));
    assert!(is_right, "expected one {kind} with {texts:?} in {:#}", plan["warnings"]);
}

/// Starts the StatefulSet `name`, whose only pod has a volume that Nodes with this label can reach.
fn run_with_volume(lab: &Lab, name: &str, source: Value, (key, value): (&str, &str)) {
    let claim = json!({
        "accessModes": ["ReadWriteOnce"], "storageClassName": name, "resources": {"requests": {"storage": "1Gi"}},
    });
    let mut spec = source;
    let term = json!({"matchExpressions": [{"key": key, "operator": "In", "values": [value]}]});
    spec["nodeAffinity"] = json!({"required": {"nodeSelectorTerms": [term]}});
    spec["capacity"] = claim["resources"]["requests"].clone();
    (spec["accessModes"], spec["storageClassName"]) = (claim["accessModes"].clone(), json!(name));
    lab.post("/api/v1/persistentvolumes", json!({"metadata": {"name": name}, "spec": spec}));
    lab.apply(json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": name}, "spec": {
        "selector": {"matchLabels": {"app": name}},
        "template": {
            "metadata": {"labels": {"app": name}},
            "spec": {"containers": [{"name": name, "image": "registry.test/db:1"}]},
        },
        "volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": claim}],
    }}));
    lab.wait_until("its pod is ready", Lab::TIMEOUT, || lab.pods(name).iter().any(Object::is_ready));
}

#[test]
fn data_and_pods_that_cannot_move_are_named() {
    let lab = Lab::builder().workers("nodes", 1).workers("other", 1).start();
    lab.outdate("nodes");
    let node = lab.instances("nodes").remove(0);
    run_with_volume(&lab, "db", json!({"local": {"path": "/mnt/db"}}), (HOSTNAME, &node));
    let disk = json!({"csi": {"driver": "disks.test", "volumeHandle": "1"}});
    run_with_volume(&lab, "queue", disk, ("topology.kubernetes.io/zone", "us-east-1a"));
    lab.patch(&node_path(&node), json!({"metadata": {"labels": {"disk": "ssd"}}}));
    lab.deploy_with("cache", 1, Budget::None, |pod| pod["spec"]["nodeSelector"] = json!({"disk": "ssd"}));
    lab.wait_for_deployment("cache");

    let previewed = kubectl(&lab, "kops-rolling-update -o json").run().exits(0);
    let (blocker, claim) = (only_blocker(&previewed), "PersistentVolumeClaim default/data-db-0");
    assert_eq!(json!([blocker["kind"], blocker["name"]]), json!(["local-volume", claim]));
    assert_warns(&previewed.json(), "pinned", &["Deployment default/cache", "disk=ssd"]);
    assert_eq!(warnings(&previewed.json(), "volume-zone"), [""; 0], "the replacement is in the same zone");
    let closing =
        "\nMust specify --yes to rolling-update.\nBut --yes will refuse, because of the blockers above.\n";
    assert!(table(&lab, "").ends_with(closing));
    roll(&lab, "").run().exits(1).says(claim).says(&node).says("Nothing was changed.");
    assert_nothing_changed(&lab);
    assert!(table(&lab, "--ignore-blocker local-volume").ends_with("--yes to rolling-update.\n"));
    assert_eq!(plan(&lab, "--force --ig other")["blockers"], json!([]));

    // The control plane is in the volume's zone too, but does not take the pod.
    lab.store().edit("instancegroup/nodes", |group| {
        group["spec"]["subnets"] = json!(["us-east-1b"]);
        group["spec"]["nodeLabels"] = json!({"disk": "ssd"});
    });
    let moved = plan(&lab, "");
    assert_warns(&moved, "volume-zone", &["default/data-queue-0", "zone=us-east-1a"]);
    assert_eq!(warnings(&moved, "pinned"), [""; 0]);

    let mut limited = kubectl(&lab, "kops-rolling-update -o json");
    limited.env("KUBECONFIG", kubeconfig_with_the_rights_of_kops(&lab));
    let limited = limited.run().exits(0).json();
    assert!(column(&limited["skipped"], "check").contains(&"persistent volumes"), "{limited}");

    // Neither a list that fails for a moment nor an abort gets past the blocker.
    let busy = |path: &str, _: &Value| {
        path.contains("persistentvolumes").then(|| Reply::Failure(503, "busy".into()))
    };
    lab.front().intercept(busy);
    roll(&lab, "").run().exits(1).says("blocked by local-volume persistent volumes");
    lab.front().intercept(|_, _| None);
    lab.aws().with(|world| world.detach(&node));
    lab.wait_until("an abort would drain it", Lab::TIMEOUT, || table(&lab, "abort").contains(claim));
    abort(&lab, "").run().exits(1).says("loses it with that node");
    assert_eq!(terminated(&lab), [""; 0]);
}

#[test]
fn a_budget_that_is_shut_now_and_a_lack_of_room_are_warnings() {
    let lab = Lab::builder().workers("nodes", 2).start();
    lab.outdate("nodes");
    let has_unready_pod = |app: &str| {
        let path = format!("/apis/policy/v1/namespaces/default/poddisruptionbudgets/{app}");
        lab.wait_until("the budget is shut", Lab::TIMEOUT, || {
            let status = &lab.get(&path)["status"];
            status["disruptionsAllowed"] == 0 && status["currentHealthy"] == 2
        });
    };

    // A Node has two cores. Only the init container and the sidecar together need more than one.
    lab.deploy_with("big", 3, Budget::MaxUnavailable(1), |pod| {
        let container =
            |name| json!({"name": name, "image": "a", "resources": {"requests": {"cpu": "600m"}}});
        pod["spec"]["initContainers"] = json!([container("sidecar"), container("init")]);
        pod["spec"]["initContainers"][0]["restartPolicy"] = json!("Always");
    });
    has_unready_pod("big");
    let is_unschedulable = |pod: &Value| pod["status"]["conditions"][0]["reason"] == "Unschedulable";
    lab.wait_until("a pod fits nowhere", Lab::TIMEOUT, || lab.pods("big").iter().any(is_unschedulable));
    let pending = lab.pods("big").into_iter().find(is_unschedulable).unwrap();
    let previewed = plan(&lab, "");
    assert_eq!(previewed["blockers"], json!([]));
    assert_warns(
        &previewed,
        "shut-budget",
        &["default/big:", pending.name(), "is Pending", "Insufficient cpu"],
    );
    assert_eq!(warnings(&previewed, "no-room"), [""; 0]);
    assert_warns(&plan(&lab, WITHOUT_SURGE), "no-room", &["nodes:", "pod default/big-", "too little cpu"]);
    lab.delete("/apis/policy/v1/namespaces/default/poddisruptionbudgets/big");

    lab.deploy("web", 3, Budget::MaxUnavailable(1));
    let pods = lab.pods("web");
    let path = |pod: &Value| format!("/api/v1/namespaces/default/pods/{}", pod.name());
    let annotate =
        |annotations| lab.patch(&path(&pods[0]), json!({"metadata": {"annotations": annotations}}));
    annotate(json!({annotation::UNREADY: "true"}));
    has_unready_pod("web");
    assert_warns(&plan(&lab, ""), "budget-wait", &["default/web:", pods[0].name()]);
    annotate(json!({annotation::WAITING: "CrashLoopBackOff"}));
    lab.wait_until("it crashes", Lab::TIMEOUT, || {
        lab.get(&path(&pods[0]))["status"].to_string().contains("Crash")
    });
    assert_warns(&plan(&lab, ""), "shut-budget", &["default/web:", pods[0].name(), "CrashLoopBackOff"]);
    let eviction =
        json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pods[1].name()}});
    assert_eq!(lab.request("POST", &format!("{}/eviction?dryRun=All", path(&pods[1])), eviction).0, 429);
}

#[test]
fn the_only_node_cannot_be_drained_past_the_budget_of_coredns() {
    let lab = Lab::builder().outdated().start();
    let previewed = plan(&lab, "");
    assert_warns(&previewed, "shut-budget", &["kube-system/coredns:", "no other node can take them"]);
    assert_eq!(warnings(&previewed, "no-room"), [""; 0]);
    roll(&lab, "--drain-timeout 2s").run().exits(1).says("budget kube-system/coredns");
}

#[test]
fn the_plan_says_what_differs_and_what_is_not_applied() {
    let lab = Lab::builder().workers("nodes", 2).start();
    assert_eq!(plan(&lab, "")["warnings"], json!([]));
    assert!(
        lab.front().requests().iter().all(|it| !it.path.contains("pods") && !it.path.contains("volumes"))
    );

    lab.store().edit("config", |cluster| {
        cluster["metadata"]["generation"] = json!(1);
        cluster["spec"]["kubelet"]["maxPods"] = json!(50);
    });
    let idle = table(&lab, "");
    assert!(idle.contains("its spec is not applied (kubelet.maxPods)"), "{idle}");
    assert!(idle.ends_with("\nNo rolling-update required.\n"), "{idle}");
    lab.store().write("cluster-completed.spec", &lab.store().read("config").unwrap());
    let applied = lab.store().read("instancegroup/nodes").unwrap();
    lab.store().edit("instancegroup/nodes", |group| {
        group["spec"]["image"] = json!("099720109477/ubuntu/next");
        group["spec"]["machineType"] = json!("m5.large");
        group["spec"]["maxSize"] = json!(5);
    });
    let edits = ["nodes:", "-> ubuntu/next", "machineType t3.medium -> m5.large", "maxSize 2 -> 5"];
    assert_warns(&plan(&lab, ""), "not-applied", &edits);
    assert_warns(&plan(&lab, "--cloudonly"), "not-applied", &edits);
    lab.store().write("instancegroup/nodes", &applied);

    let asg = lab.asg("nodes");
    let first = lab.aws().with(|world| world.template_data(&asg, 1));
    let reasons_after = |edit: &dyn Fn(&mut TemplateData)| {
        lab.aws().with(|world| world.outdate_with(&asg, edit));
        let previewed = plan(&lab, "--ig nodes");
        assert!(!previewed.to_string().contains("hunter2"));
        previewed["groups"][0]["instances"][0]["reasons"].clone()
    };
    let image = format!("image {} -> ami-b", first.image);
    let reasons = reasons_after(&|data| data.image = "ami-b".into());
    assert_eq!(reasons, json!(["launch template version 1, now 2", image]));
    let reasons = reasons_after(&|data| *data = first.clone());
    assert_eq!(
        reasons,
        json!(["launch template version 1, now 3", "nothing differs between the two versions"])
    );
    let reasons = reasons_after(&|data| {
        data.disk_size = 200;
        data.user_data = Some("PASSWORD=hunter2\nNodeupConfigHash: two=".into());
    });
    let differences = ["disk /dev/sda1 128 -> 200 GiB", "node configuration changed", "user data changed"];
    assert_eq!(reasons.as_array().unwrap()[1..], differences);

    lab.aws().with(|world| world.faults.denied.insert("ec2:DescribeLaunchTemplateVersions".into()));
    let denied = plan(&lab, "--ig nodes");
    assert_eq!(denied["groups"][0]["instances"][0]["reasons"], json!(["launch template version 1, now 4"]));
    assert_eq!(column(&denied["skipped"], "check"), ["launch templates"]);
}

#[test]
fn a_small_cluster_with_api_servers_has_an_outage_and_one_line_for_its_add_ons() {
    let lab = Lab::builder().group("api", Role::ApiServer, 2).workers("nodes", 2).start();
    let asg = lab.asg(CONTROL_PLANE[0]);
    // With `dns: none`, nodes reach kops-controller through a target group that has only the control plane.
    lab.aws().with(|world| {
        let arn = world.add_target_group("kops-controller", Duration::from_millis(100));
        let healthy = Target { state: TargetState::Healthy, since: Instant::now() };
        world.balancer(&arn).targets = world.members(&asg).into_iter().map(|id| (id, healthy)).collect();
        world.group(&asg).target_groups.push(arn);
    });
    for app in ["dns-controller", "mine"] {
        lab.deploy_with(app, 1, Budget::None, |pod| {
            pod["spec"]["volumes"] = json!([{"name": "tmp", "emptyDir": {}}]);
            if app != "mine" {
                pod["metadata"]["labels"]["kops.k8s.io/managed-by"] = json!("kops");
            }
        });
        lab.wait_for_deployment(app);
    }

    let previewed = plan(&lab, "--force");
    assert_eq!(previewed["blockers"], json!([]));
    assert_warns(&previewed, "api-outage", &[CONTROL_PLANE[0], "the only etcd member"]);
    assert_eq!(
        [warnings(&previewed, "single-replica").len(), warnings(&previewed, "empty-dir").len()],
        [4, 2]
    );
    let shown = table(&lab, "--force");
    let rows =
        shown.lines().skip_while(|line| *line != "WARNINGS").skip(2).take_while(|line| !line.is_empty());
    let kinds = rows.filter_map(|row| row.split_whitespace().next());
    let kinds: Vec<_> = kinds.filter(|kind| *kind != "stale-backup").collect();
    assert_eq!(kinds, ["add-ons", "api-outage", "empty-dir", "single-replica"], "{shown}");

    let old = lab.instances(CONTROL_PLANE[0]);
    roll(&lab, &format!("--instance {}", old[0])).run().exits(0);
    assert_replaced(&lab, &CONTROL_PLANE[..1], &old);
}

#[test]
fn a_plan_with_many_boots_in_a_row_names_the_faster_way_and_its_cost() {
    let lab = &Lab::builder().workers("nodes", 12).workers("few", 1).outdated().frozen(1).start();
    let preview = |args: &str| kubectl(lab, &format!("kops-rolling-update {args}")).run().exits(0);
    let run = preview("").says("waits for 13 boots").says("waits for 3,").says("up to 12 extra instances");
    assert!(!run.stdout.contains("Tip"));
    for args in ["--ig few", "--max-surge 100%", "-o json"] {
        assert_eq!(preview(args).stderr, "");
    }
}

/// The preview reads protobuf, and a run reads JSON.
#[test]
fn the_preview_and_a_run_find_the_same() {
    let lab = &Lab::builder().workers("nodes", 2).outdated().start();
    lab.deploy("held", 1, Budget::MaxUnavailable(0));
    let node = &lab.instances("nodes")[0];
    lab.deploy_with("odd", 1, Budget::None, |pod| {
        pod["metadata"]["annotations"] = json!({"karpenter.sh/do-not-disrupt": "true"});
        pod["spec"]["volumes"] = json!([{"name": "scratch", "emptyDir": {}}]);
        let by_name = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
        pod["spec"]["affinity"] =
            json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [by_name]}}});
    });
    lab.wait_for_deployment("odd");
    let lists = |text: &str| lab.front().requests().iter().filter(|it| it.path.starts_with(text)).count();
    let preview = plan(lab, "");
    assert_eq!((lists("/api/v1/pods?resourceVersion=0"), lists("/api/v1/pods?limit")), (1, 0));
    let run = kubectl(lab, "kops-rolling-update --yes -o json").run().exits(1).events().remove(0);
    assert_eq!(lists("/api/v1/pods?resourceVersion=0"), 1);
    assert_eq!((&preview["warnings"], &preview["blockers"]), (&run["warnings"], &run["blockers"]));
    assert!(
        preview["warnings"].each().filter(|it| it["name"] == "Deployment default/odd").count() >= 4,
        "{preview}"
    );
}
