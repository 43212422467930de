//! Kubernetes resources, pod logs and the summary, and that no secret gets into them.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use kops_lab::{ApiState, Lab, Object};
use kops_model::yaml;
use serde_json::{Value, json};

use super::{files_in, walk};
use crate::{
    labs::small_frozen_lab,
    plugin::{Ended, Launch, kubectl},
};

const MARK: &str = "zq7MarkerZq7Marker";
const ENCODED: &str = "enE3TWFya2VyWnE3TWFya2Vy";
/// The marker in base64, after no, one and two other bytes.
const FORMS: [&str; 4] = [MARK, ENCODED, "xN01hcmtlclpxN01hcmtl", "6cTdNYXJrZXJacTdNYXJr"];
const PODS: &str = "/api/v1/namespaces/shop/pods";
const NOTES: &str = "/apis/a.test/v1alpha1/namespaces/shop/notes";
/// More than one page.
const MAPS: usize = 510;

/// What a run left: the text of each file, by its path within the folder.
struct Saved {
    ended: Ended,
    files: BTreeMap<String, String>,
}

impl Saved {
    /// Dumps into a new folder. SSH can dial nothing.
    fn by(lab: &Lab, folder: &str, args: &str) -> Self {
        let (config, root) = (lab.no_ssh(), lab.home().join(folder));
        let (config, dir) = (config.display(), root.display());
        let line = format!(
            "kops-toolbox dump --k8s-resources --max-nodes 0 --ssh-config {config} --dir {dir} {args}"
        );
        let ended = kubectl(lab, &line).run().exits(0);
        let read = |path: PathBuf| {
            (path.strip_prefix(&root).unwrap().display().to_string(), fs::read_to_string(&path).unwrap())
        };
        Self { ended, files: private_files(&root).into_iter().map(read).collect() }
    }

    #[track_caller]
    fn file(&self, path: &str) -> &str {
        self.files.get(path).unwrap_or_else(|| panic!("no {path}; the gaps are {:?}", self.gaps()))
    }

    #[track_caller]
    fn items(&self, path: &str) -> Vec<Value> {
        let list: Value = yaml::parse(self.file(&format!("cluster-info/{path}")).as_bytes()).unwrap();
        list["items"].as_array().unwrap().clone()
    }

    /// The status and path of each entry under `cluster-info` that is not ok.
    fn gaps(&self) -> Vec<String> {
        let index: Value = serde_json::from_str(&self.files["index.json"]).unwrap();
        let gap = |item: &Value| {
            let path = item["path"].text().strip_prefix("cluster-info")?;
            (item["status"] != "ok").then(|| format!("{} {path}", item["status"].text()))
        };
        index["items"].each().filter_map(gap).collect()
    }

    fn assert_valid_and_clean(&self) {
        let streams = [("stdout", &self.ended.stdout), ("stderr", &self.ended.stderr)];
        for (path, text) in self.files.iter().map(|(path, text)| (path.as_str(), text)).chain(streams) {
            assert!(!FORMS.iter().any(|form| text.contains(form)), "the marker is in {path}:\n{text}");
            let list: Value = match path.strip_prefix("cluster-info/").and_then(|it| it.rsplit('.').next()) {
                Some("json") => serde_json::from_str(text).unwrap(),
                Some("yaml") => yaml::parse(text.as_bytes()).unwrap(),
                _ => continue,
            };
            assert!(list["kind"].text().ends_with("List") && list["items"].is_array(), "{path}");
            assert!(list["items"].each().all(|item| item["metadata"]["managedFields"].is_null()), "{path}");
        }
    }
}

/// Every file below `path`, all of which must be closed to others.
fn private_files(path: &Path) -> Vec<PathBuf> {
    for path in walk(path) {
        let mode = path.metadata().unwrap().permissions().mode() & 0o777;
        assert_eq!(mode, if path.is_dir() { 0o700 } else { 0o600 }, "{path:?}");
    }
    files_in(path)
}

fn create(lab: &Lab, version: &str, kind: &str, name: &str, mut object: Value) {
    (object["apiVersion"], object["kind"]) = (json!(version), json!(kind));
    object["metadata"]["name"] = json!(name);
    object["metadata"]["namespace"] = json!("shop");
    lab.apply(object);
}

fn define(lab: &Lab, kind: &str, version: &str) {
    let plural = format!("{}s", kind.to_lowercase());
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let spec = json!({
        "group": "a.test", "scope": "Namespaced", "names": {"plural": plural, "kind": kind},
        "versions": [{"name": version, "served": true, "storage": true, "schema": schema}],
    });
    let definition = json!({"metadata": {"name": format!("{plural}.a.test")}, "spec": spec});
    lab.post("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition);
    let served = || lab.find(&format!("/apis/a.test/{version}/{plural}")).is_some();
    lab.wait_until("the resource is served", Lab::TIMEOUT, served);
}

fn plant_objects(lab: &Lab) {
    lab.post("/api/v1/namespaces", json!({"metadata": {"name": "shop"}}));
    create(lab, "v1", "ServiceAccount", "default", json!({}));
    let applied = json!({"kind": "Secret", "stringData": {"config": MARK}}).to_string();
    let annotations = json!({"kubectl.kubernetes.io/last-applied-configuration": applied, "copy": ENCODED});
    create(
        lab,
        "v1",
        "Secret",
        "db",
        json!({"metadata": {"annotations": annotations}, "data": {"config": ENCODED}}),
    );
    let settings = json!({"app.ini": format!("[db]\npassword = {MARK}\n"), "userData": MARK});
    for n in 0..MAPS {
        create(lab, "v1", "ConfigMap", &format!("map-{n}"), json!({"data": settings}));
    }
    let container = json!({
        "name": "main", "image": "registry.test/web:1", "args": ["--password", MARK, format!("--token={MARK}")],
        "env": [{"name": "WEBHOOK_URL", "value": MARK}, {"name": "AWS_SECRET_ACCESS_KEY", "value": MARK}],
    });
    let other = |name| json!({"name": name, "image": "registry.test/web:1"});
    let spec = json!({
        "nodeName": lab.instances("nodes")[0], "initContainers": [other("init")],
        "containers": [container, other("big"), other("late"), other("gone")],
    });
    create(lab, "v1", "Pod", "web", json!({"spec": spec}));
    let statuses = json!([
        {"name": "main", "restartCount": 4, "state": {"running": {}}},
        {"name": "late", "state": {"waiting": {"reason": "ContainerCreating"}}},
    ]);
    lab.patch(&format!("{PODS}/web/status"), json!({"status": {"containerStatuses": statuses}}));
    let about = json!({"kind": "Pod", "namespace": "shop", "name": "web"});
    let message = format!("login with password={MARK} failed");
    let event = json!({"type": "Warning", "reason": "BackOff", "message": message, "involvedObject": about});
    create(lab, "v1", "Event", "web.1", event);

    // The group prefers v1, which has no notes.
    define(lab, "Note", "v1alpha1");
    define(lab, "Memo", "v1");
    let spec = json!({"template": {"containers": [container]}, "apiKey": MARK});
    lab.post(
        NOTES,
        json!({"apiVersion": "a.test/v1alpha1", "kind": "Note", "metadata": {"name": "a"}, "spec": spec}),
    );
}

fn kubelet(path: &str) -> (u16, String) {
    let edge = |edge| format!("-----{edge} PRIVATE {}-----", "KEY");
    let secrets = format!(
        "{}\n{MARK}\n{}\nAuthorization: Bearer {MARK}\nhttps://hooks.slack.com/services/{MARK}\n\
         aws_secret_access_key={MARK}\nemployee-{MARK}\n",
        edge("BEGIN"),
        edge("END")
    );
    match path.split(['=', '&']).nth(1).unwrap() {
        "gone" => (400, "container is terminated".into()),
        // Longer than a read buffer, so that some secret straddles two.
        "big" => (200, secrets.repeat(2000)),
        _ => (200, format!("{path}\n{secrets}")),
    }
}

/// The kubeconfig of someone who may read everything but Secrets.
fn reader(lab: &Lab) -> PathBuf {
    let names = |list: &Value| -> Vec<_> {
        list.each().map(|it| it["name"].clone()).filter(|it| it != "secrets").collect()
    };
    let rules = json!([
        {"apiGroups": [""], "resources": names(&lab.get("/api/v1")["resources"]), "verbs": ["get", "list"]},
        {"apiGroups": names(&lab.get("/apis")["groups"]), "resources": ["*"], "verbs": ["list"]},
    ]);
    let (rbac, metadata) = ("/apis/rbac.authorization.k8s.io/v1", json!({"name": "reader"}));
    lab.post(&format!("{rbac}/clusterroles"), json!({"metadata": metadata, "rules": rules}));
    let binding = json!({
        "metadata": metadata, "roleRef": {"kind": "ClusterRole", "name": "reader"},
        "subjects": [{"kind": "ServiceAccount", "name": "reader", "namespace": "shop"}],
    });
    lab.post(&format!("{rbac}/clusterrolebindings"), binding);
    lab.service_account_kubeconfig("shop", "reader")
}

fn lab_with_secrets() -> Lab {
    let lab = Lab::builder().workers("nodes", 1).frozen(2).start();
    lab.front().play_kubelets(kubelet);
    plant_objects(&lab);
    lab
}

#[test]
fn a_dump_that_runs_out_of_time_says_so_in_its_summary() {
    let lab = small_frozen_lab();
    lab.front().set_api(ApiState::Hang);
    let cut = Saved::by(&lab, "cut", "--timeout 5s");
    assert_eq!(cut.gaps(), ["failed "]);
    assert!(cut.file("summary.md").contains("The dump ended early, since --timeout 5s ran out"));
}

#[test]
fn everything_is_saved_and_redacted() {
    let lab = &lab_with_secrets();
    let saved = Saved::by(lab, "whole", r"--since 1h --redact employee-\w+");
    saved.assert_valid_and_clean();
    assert_eq!(saved.gaps(), ["skipped /shop/web/gone.log"]);
    let secret = &saved.items("shop/secrets.yaml")[0];
    assert_eq!((secret.name(), &secret["data"]), ("db", &json!({"config": "REDACTED"})));
    assert_eq!(
        saved.items("shop/configmaps.yaml").iter().filter(|it| it.name().starts_with("map-")).count(),
        MAPS
    );
    assert_eq!(saved.items("shop/a.test.notes.yaml")[0]["kind"], "Note");
    assert_eq!(saved.items("nodes.yaml").len(), 2);
    assert!(saved.items("shop/apps.deployments.yaml").is_empty());
    assert!(
        !saved.files.keys().any(|path| path.contains("podtemplates") || path.contains("componentstatuses"))
    );

    let logs: Vec<_> =
        saved.files.keys().filter_map(|path| path.strip_prefix("cluster-info/shop/web/")).collect();
    assert_eq!(logs, ["big.log", "init.log", "main.log", "main.previous.log"]);
    assert!(
        saved.file("cluster-info/shop/web/main.previous.log").contains("previous=true&sinceSeconds=3600\n")
    );
    assert_eq!(saved.file("cluster-info/shop/web/big.log").lines().count(), 14_000);
    let summary = saved.file("summary.md");
    for part in [
        "## Findings\n\n- ",
        "1 x node: kubelet",
        "## Restarting pods\n\n- shop/web: main restarted 4 time(s)",
        "Pod web (BackOff): login with password=REDACTED failed",
        "## What is missing",
    ] {
        assert!(summary.contains(part), "no {part:?} in:\n{summary}");
    }
}

#[test]
fn each_failure_costs_its_own_entry() {
    let lab = &lab_with_secrets();
    let (reader, whole) = (reader(lab), Saved::by(lab, "whole", ""));
    let spec = json!({
        "group": "broken.test", "version": "v1", "service": {"namespace": "shop", "name": "absent"},
        "insecureSkipTLSVerify": true, "groupPriorityMinimum": 100, "versionPriority": 100,
    });
    lab.post(
        "/apis/apiregistration.k8s.io/v1/apiservices",
        json!({"metadata": {"name": "v1.broken.test"}, "spec": spec}),
    );
    let is_broken = || lab.request("GET", "/apis/broken.test/v1", Value::Null).0 == 503;
    lab.wait_until("the API is broken", Lab::TIMEOUT, is_broken);
    let is_dead = |path: &str| path.contains("/kube-system/pods/");
    lab.front()
        .play_kubelets(move |path| if is_dead(path) { (500, "i/o timeout".into()) } else { kubelet(path) });
    let asked = lab.front().requests().len();

    let args =
        format!(r"-o json --max-file-size 4Ki --redact employee-\w+ --kubeconfig {}", reader.display());
    let saved = Saved::by(lab, "partial", &args);
    saved.assert_valid_and_clean();
    let (dead, gaps): (Vec<_>, Vec<_>) =
        saved.gaps().into_iter().partition(|gap| gap.contains("/kube-system/"));
    assert_eq!(
        gaps,
        [
            "failed /broken.test_api",
            "failed /secrets.json",
            "truncated /shop/web/big.log",
            "skipped /shop/web/gone.log"
        ]
    );
    let lists =
        whole.files.keys().filter_map(|path| path.strip_prefix("cluster-info/")?.strip_suffix(".yaml"));
    for list in lists.filter(|list| !list.ends_with("/secrets")) {
        saved.file(&format!("cluster-info/{list}.json"));
    }
    // The control plane's kubelet is given up after two logs. The worker has one log that fails.
    let mut tried: Vec<_> =
        lab.front().requests().drain(asked..).filter(|it| it.status == 500).map(|it| it.path).collect();
    tried.sort();
    tried.dedup();
    assert!(tried.len() == 3 && dead.len() > 3, "{tried:?} {dead:?}");
}

#[test]
fn helm_values_lose_their_credentials_and_the_clusters_text_stays_text() {
    let lab = small_frozen_lab();
    let kept = ["external-secrets:v0.9.13", "http://auth:8080", "anonymous token: unexpected status"];
    let data = json!({
        "values.yaml": format!("secrets:\n  stripe: {MARK}\nrepo: https://{MARK}@git.example/r.git\ndb_password_prod: {MARK}\n"),
        "nginx.conf": format!("proxy_set_header X-Api-Key {MARK};"),
        "init.sql": format!("CREATE USER a WITH PASSWORD '{MARK}';"),
        "notes": kept.join("\n"),
    });
    lab.apply(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "app"}, "data": data}));
    let event = json!({
        "metadata": {"name": "pull"}, "type": "Warning", "reason": "Failed",
        "involvedObject": {"kind": "Pod", "namespace": "default", "name": "a"},
        "message": format!("<img src=x> {} _db_password={MARK}", kept[2]),
    });
    lab.post("/api/v1/namespaces/default/events", event);

    let saved = Saved::by(&lab, "dump", "");

    saved.assert_valid_and_clean();
    assert_eq!(saved.items("default/configmaps.yaml")[0]["data"]["notes"], kept.join("\n"));
    let (summary, node) = (saved.file("summary.md"), &lab.instances("control-plane-us-east-1a")[0]);
    assert!(summary.starts_with("# lab.example.test\n\n## Findings\n"), "{summary}");
    assert!(summary.contains("&lt;img src=x> anonymous token: unexpected status"), "{summary}");
    assert!(summary.contains(&format!("- `{node}/`: control-plane, {node}\n")), "{summary}");
}
