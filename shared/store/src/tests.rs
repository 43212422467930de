//! The store's rules, on local folders.

use base64::{Engine, prelude::BASE64_STANDARD};
use kops_cloud::Sessions;
use kops_model::{FaultKind, spec::Cluster};
use tempfile::TempDir;

use crate::Store;

const CONFIG: &str =
    "apiVersion: kops.k8s.io/v1alpha2\nkind: Cluster\nspec:\n  etcdClusters:\n  - name: main\n";
const GROUP: &str = "apiVersion: kops.k8s.io/v1alpha2\nkind: InstanceGroup\nspec:\n  role: Node\n";
const KEYSET: &str = "c/pki/private/kubernetes-ca/keyset.yaml";

fn store(files: &[(&str, &str)]) -> (TempDir, Store) {
    let root = TempDir::new().unwrap();
    for (path, text) in files {
        let path = root.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    let url = format!("file://{}/", root.path().display());
    (root, Store::new(&url, &Sessions::default()).unwrap())
}

fn cluster() -> Cluster {
    Cluster::parse(CONFIG.as_bytes(), "c").unwrap()
}

fn pem(label: &str) -> String {
    format!("-----BEGIN {label}-----\n")
}

/// A keyset with these ids, of which those after a `!` are distrusted.
fn keyset(primary: &str, ids: &[&str]) -> String {
    let item = |marked: &&str| {
        let id = marked.trim_start_matches('!');
        let [public, private] =
            ["CERT", "KEY"].map(|kind| BASE64_STANDARD.encode(pem(&format!("{kind} {id}"))));
        let distrust = if id == *marked { "null" } else { "2026-01-01T00:00:00Z" };
        format!(
            "  - {{id: '{id}', publicMaterial: {public}, privateMaterial: {private}, distrustTimestamp: {distrust}}}\n"
        )
    };
    format!(
        "kind: Keyset\nspec:\n  primaryId: '{primary}'\n  keys:\n{}",
        ids.iter().map(item).collect::<String>()
    )
}

#[tokio::test]
async fn groups_are_the_direct_children_sorted_and_labelled() {
    let files = [
        ("c/config", CONFIG),
        ("c/instancegroup/b", GROUP),
        ("c/instancegroup/a", GROUP),
        ("c/instancegroup/x/y", "?"),
    ];
    let (_root, store) = store(&files);
    let groups = store.specs("c").await.unwrap().groups;
    assert_eq!(groups.iter().map(|group| group.name.as_str()).collect::<Vec<_>>(), ["a", "b"]);
    assert_eq!(groups[0].labels["kops.k8s.io/cluster"], "c");
}

#[tokio::test]
async fn a_broken_file_is_named_with_its_line() {
    let (_root, store) =
        store(&[("c/config", CONFIG), ("c/instancegroup/a", &format!("{GROUP}  minSize: few\n"))]);
    let text = store.specs("c").await.unwrap_err().to_string();
    assert!(
        text.contains(&format!("{}/c/instancegroup/a", store.url())) && text.contains("line 5"),
        "{text}"
    );
}

#[tokio::test]
async fn an_unknown_cluster_gets_a_suggestion_from_folders_with_a_config() {
    let (_root, store) = store(&[("prod.example/config", CONFIG), ("prod.exampl/other", ""), ("file", "")]);
    assert_eq!(store.clusters().await.unwrap(), ["prod.example"]);
    let fault = store.specs("prod.exampel").await.unwrap_err();
    let cause = format!(
        r#"Cluster.kops.k8s.io "prod.exampel" not found in {}; did you mean "prod.example"?"#,
        store.url()
    );
    assert_eq!((fault.kind, fault.cause), (FaultKind::NotFound, cause));
}

#[tokio::test]
async fn a_cluster_needs_groups_and_a_name_that_stays_in_the_store() {
    let (_root, store) = store(&[("c/config", CONFIG)]);
    assert!(store.specs("c").await.unwrap_err().cause.starts_with("no InstanceGroup objects found"));
    for name in ["", "..", "c/", "../c"] {
        assert_eq!(store.specs(name).await.unwrap_err().kind, FaultKind::Rejected, "{name}");
    }
}

#[test]
fn an_unsupported_store_is_refused_with_what_still_works() {
    let sessions = Sessions::default();
    let text = Store::new("azureblob://bucket", &sessions).unwrap_err().to_string();
    assert!(text.contains("azureblob://bucket") && text.contains("not supported"), "{text}");
    assert_eq!(Store::new("s3:///prefix", &sessions).unwrap_err().cause, "it names no bucket");
}

#[tokio::test]
async fn the_primary_key_is_the_named_one_or_else_the_largest_that_is_trusted() {
    let large = "1".repeat(45);
    let ids = ["9", &large, &format!("!{large}0"), "name"];
    for (primary, expected) in [("9", "9"), ("", &large), (&format!("{large}0"), &large)] {
        let (_root, store) = store(&[(KEYSET, &keyset(primary, &ids))]);
        let ca = store.ca(&cluster()).await.unwrap();
        assert_eq!(ca.key_pem, pem(&format!("KEY {expected}")));
        assert_eq!(ca.certificate_pem, pem(&format!("CERT {expected}")));
        assert_eq!(ca.trusted_pem, ["9", &large, "name"].map(|id| pem(&format!("CERT {id}"))).concat());
        assert!(!format!("{ca:?}").contains("KEY"));
    }
}

#[tokio::test]
async fn the_ca_is_sought_in_the_key_store_then_under_the_config_base() {
    let (one, two) = (keyset("", &["1"]), keyset("", &["2"]));
    let (_other, other) =
        store(&[("base/pki/private/ca/keyset.yaml", &one), ("keys/private/ca/keyset.yaml", &two)]);
    let ((_root, store), mut cluster) = (store(&[]), cluster());
    assert_eq!(store.ca(&cluster).await.unwrap_err().kind, FaultKind::NotFound);
    cluster.spec.config_base = Some(other.url_of("base"));
    assert_eq!(store.ca(&cluster).await.unwrap().key_pem, pem("KEY 1"));
    cluster.spec.key_store = Some(other.url_of("keys"));
    assert_eq!(store.ca(&cluster).await.unwrap().key_pem, pem("KEY 2"));
}

#[tokio::test]
async fn a_broken_keyset_is_not_quoted() {
    let (_root, store) = store(&[(KEYSET, "spec:\n  keys: [SECRET]\n")]);
    let text = store.ca(&cluster()).await.unwrap_err().to_string();
    assert!(text.contains("line 2") && !text.contains("SECRET"), "{text}");
}

#[tokio::test]
async fn etcd_is_changing_until_a_complete_backup_shows_the_wanted_version() {
    let (old, new) = (r#"{"etcdVersion": "3.5.1"}"#, r#"{"etcdVersion":"3.6.0"}"#);
    let wanted = ("c/backups/etcd/main/control/etcd-cluster-spec", new);
    let before = ("c/backups/etcd/main/2026-01-01T00:00:00Z-000009/_etcd_backup.meta", old);
    let large_enough = "data".repeat(100);
    let snapshot = ("c/backups/etcd/main/2026-01-01T00:00:00Z-000009/etcd.backup.gz", &*large_enough);
    let partial = ("c/backups/etcd/main/2026-01-02T00:00:00Z-000001/etcd.backup.gz", &*large_enough);
    let after = ("c/backups/etcd/main/2026-01-02T00:00:00Z-000001/_etcd_backup.meta", new);
    for (files, changing) in [
        (&[wanted][..], false),
        (&[before, snapshot], false),
        (&[wanted, before, snapshot, partial], true),
        (&[wanted, before, snapshot, after], true),
        (&[wanted, before, snapshot, partial, after], false),
    ] {
        let (_root, store) = store(files);
        let backups = store.etcd(&cluster()).await.unwrap().backups;
        assert_eq!(backups["main"].version_is_changing(), changing, "{files:?}");
    }
}

#[tokio::test]
async fn a_swap_replaces_only_what_it_expects_and_may_be_repeated() {
    let (_root, store) = store(&[("c/file", "old")]);
    let (url, absent) = (store.url_of("c/file"), store.url_of("c/absent"));
    for _ in 0..2 {
        store.swap(&url, b"old", b"new").await.unwrap();
    }
    for url in [&url, &absent] {
        assert_eq!(store.swap(url, b"old", b"newer").await.unwrap_err().kind, FaultKind::Conflict);
    }
    assert_eq!(store.read("c/file").await.unwrap().unwrap(), b"new");
    assert_eq!(store.list("c").await.unwrap(), ["file"]);
}

#[cfg(unix)]
#[tokio::test]
async fn a_written_file_has_the_mode_of_its_model_and_needs_one() {
    use std::{fs, os::unix::fs::PermissionsExt};

    let (root, store) = store(&[("model", "old")]);
    fs::set_permissions(root.path().join("model"), fs::Permissions::from_mode(0o640)).unwrap();
    let model = store.url_of("model");
    store.swap(&model, b"old", b"new").await.unwrap();
    store.write_like(&store.url_of("new/folder/copy"), &model, b"copy").await.unwrap();
    for (path, text) in [("model", "new"), ("new/folder/copy", "copy")] {
        let path = root.path().join(path);
        assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o640);
        assert_eq!(fs::read_to_string(path).unwrap(), text);
    }
    assert!(store.write_like(&store.url_of("orphan"), &store.url_of("absent"), b"").await.is_err());
    assert_eq!(store.list("").await.unwrap(), ["model", "new/"]);
}

#[tokio::test]
async fn protection_is_not_copied_from_another_kind_of_store() {
    let (root, store) = store(&[("model", "old")]);
    // As a local path, this key would name a file that exists.
    let model = format!("s3://bucket/{}", root.path().join("model").display());
    let fault = store.write_like(&store.url_of("copy"), &model, b"copy").await.unwrap_err();
    assert!(fault.cause.contains("another store"), "{fault}");
}

#[tokio::test]
async fn a_command_is_a_queued_restore_unless_it_plainly_is_none() {
    let path = "c/backups/etcd/main/control/2026-01-02T00:00:00Z-000000/_command.json";
    for (text, backup) in [
        (
            r#"{"timestamp": "1", "restoreBackup": {"clusterSpec": {"memberCount": 3}, "backup": "b"}}"#,
            Some("b"),
        ),
        (r#"{"timestamp": 1, "restore_backup": {"backup": "b"}}"#, Some("b")),
        (r#"{"timestamp": "1"}"#, None),
        (r#"{"restoreBackup": {"back"#, Some("(unknown")),
        (r#"{"newCommand": {}}"#, Some("(unknown")),
        ("", Some("(unknown")),
    ] {
        let (_root, store) = store(&[(path, text), ("c/backups/etcd/main/control/other/note", "")]);
        let found = store.queued_restores(&cluster()).await.unwrap();
        let found: Vec<_> =
            found.iter().map(|it| (&*it.etcd, it.backup.split(':').next().unwrap(), &it.url)).collect();
        let url = store.url_of(path);
        assert_eq!(found, Vec::from_iter(backup.map(|backup| ("main", backup, &url))), "{text}");
    }
}

#[tokio::test]
async fn stray_files_among_the_groups_are_passed_over_and_a_damaged_group_is_not() {
    let named = format!("{GROUP}metadata:\n  name: a\n");
    let mut files = vec![
        ("c/config", CONFIG),
        ("c/instancegroup/a", &named),
        ("c/instancegroup/a-before-upgrade", &named),
        ("c/instancegroup/.DS_Store", "\0"),
        ("c/instancegroup/README.md", "# Groups"),
    ];
    let (_root, tidy) = store(&files);
    assert_eq!(tidy.specs("c").await.unwrap().groups.len(), 1);
    files.push(("c/instancegroup/a-large", ""));
    let (_root, damaged) = store(&files);
    assert!(damaged.specs("c").await.unwrap_err().step.ends_with("instancegroup/a-large"));
}

/// A store whose cluster has an etcd member in the group `a`, and whose file at `path` is nested too deep.
fn store_with_deep_yaml(path: &str) -> (TempDir, Store, Cluster) {
    let (root, store) = store(&[(path, &"[".repeat(60_000))]);
    let config = format!("{CONFIG}    etcdMembers: [{{name: a, instanceGroup: a}}]\n");
    (root, store, Cluster::parse(config.as_bytes(), "c").unwrap())
}

#[tokio::test]
async fn a_keyset_past_a_yaml_limit_is_refused() {
    let (_root, store, cluster) = store_with_deep_yaml(KEYSET);
    assert!(store.ca(&cluster).await.is_err_and(|fault| fault.cause.contains("limit of 64")));
}

#[tokio::test]
async fn a_node_configuration_past_a_yaml_limit_is_refused() {
    let (_root, store, cluster) = store_with_deep_yaml("c/igconfig/control-plane/a/nodeupconfig.yaml");
    assert!(store.etcd(&cluster).await.is_err_and(|fault| fault.cause.contains("limit of 64")));
}

#[tokio::test]
async fn an_etcd_manifest_past_a_yaml_limit_is_refused() {
    let (_root, store, cluster) = store_with_deep_yaml("c/manifests/etcd/main-a.yaml");
    let stored = store.etcd(&cluster).await.unwrap();
    let refusal = stored.groups[0].manifests[0].parsed.as_ref().unwrap_err();
    assert!(refusal.to_string().contains("limit of 64"), "{refusal}");
}

#[tokio::test]
async fn a_tab_in_a_stored_spec_is_named() {
    let (_root, store) = store(&[("c/config", "spec:\n\ta: b\n")]);
    let cause = store.specs("c").await.unwrap_err().cause;
    assert!(cause.contains("line 2 is indented with a tab"), "{cause}");
}
