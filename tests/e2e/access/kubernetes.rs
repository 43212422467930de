//! Whose credentials reach the Kubernetes API.

use std::{collections::BTreeSet, fs, path::PathBuf, process::Command};

use kops_lab::{ApiState, Lab, Reply, aws::Reachability};
use serde_json::{Value, json};

use super::{Environment, account::empty_aws};
use crate::{
    labs::small_frozen_lab,
    plugin::{Ended, Launch, kubectl},
};

const MINTED: &str = "minted in memory from the state store's CA";

/// A copy of the lab's kubeconfig, changed by `edit`.
pub fn kubeconfig(lab: &Lab, edit: impl FnOnce(&mut Value)) -> PathBuf {
    let mut config = serde_yaml::from_slice(&fs::read(lab.kubeconfig()).unwrap()).unwrap();
    edit(&mut config);
    let path = lab.home().join("edited");
    fs::write(&path, config.to_string()).unwrap();
    path
}

fn validate(lab: &Lab, args: &str) -> Command {
    kubectl(lab, &format!("kops-validate {args}"))
}

/// Asserts that the command passes as `user` alone, and that it mentions a minted certificate only if it used one.
#[track_caller]
fn assert_passes_as(lab: &Lab, user: &str, command: Command) -> Ended {
    let before = lab.front().requests().len();
    let run = command.run().exits(0);
    let answered = lab.front().requests().into_iter().skip(before).filter(|it| it.status == 200);
    assert_eq!(Vec::from_iter(answered.map(|it| it.user).collect::<BTreeSet<_>>()), [user]);
    assert_eq!(run.stderr.contains(MINTED), user == "kubecfg", "{}", run.stderr);
    run
}

#[test]
fn a_context_with_another_name_is_used() {
    let lab = &small_frozen_lab();
    let prod = kubeconfig(lab, |config| {
        config["contexts"][0]["name"] = json!("prod");
        config["current-context"] = json!("prod");
    });
    assert_passes_as(lab, Lab::ADMIN, validate(lab, "").with("KUBECONFIG", &prod));
    assert_passes_as(
        lab,
        Lab::ADMIN,
        validate(lab, "").with("KUBECONFIG", &prod).without("KOPS_CLUSTER_NAME"),
    );
    assert_passes_as(lab, Lab::ADMIN, kubectl(lab, "kops-rolling-update").with("KUBECONFIG", &prod));

    let unrelated = kubeconfig(lab, |config| {
        config["clusters"][0]["name"] = json!("prod");
        config["contexts"][0] = json!({"name": "prod", "context": {"cluster": "prod", "user": Lab::CLUSTER}});
        config["current-context"] = json!("prod");
    });
    assert_passes_as(lab, Lab::ADMIN, validate(lab, "--context prod").with("KUBECONFIG", &unrelated));
    let by_flag = validate(lab, &format!("--kubeconfig {}", unrelated.display()));
    assert_passes_as(lab, Lab::ADMIN, by_flag.without("KUBECONFIG"));
    assert_passes_as(lab, "kubecfg", validate(lab, "").with("KUBECONFIG", &unrelated));
    validate(lab, "--context absent").run().exits(2).says(r#"the kubeconfig has no context "absent""#);
}

#[test]
fn without_a_context_a_certificate_is_minted() {
    let lab = &small_frozen_lab();
    assert_passes_as(lab, "kubecfg", validate(lab, "").without("KUBECONFIG"))
        .says("kubectl has no context for it");
    assert_passes_as(lab, "kubecfg", kubectl(lab, "kops-rolling-update").without("KUBECONFIG"));
    assert_passes_as(lab, "kubecfg", validate(lab, "--admin")).says("--admin asks for it");
    assert_passes_as(lab, "kubecfg", validate(lab, &format!("--admin=1h {}", Lab::CLUSTER)));
    assert_passes_as(lab, Lab::ADMIN, validate(lab, "--use-kubeconfig"));
    validate(lab, "--use-kubeconfig").without("KUBECONFIG").run().exits(2).says("drop --use-kubeconfig");
    assert!(!lab.home().join(".kube").exists(), "a minted key stays in memory");
}

#[test]
fn a_stale_context_falls_through_to_minting_unless_it_was_asked_for() {
    let lab = &small_frozen_lab();
    let dead = empty_aws();
    dead.set_reachability(Reachability::Refuse);
    for (pointer, value, cause) in [
        ("/clusters/0/cluster/server", json!(dead.url().replace("http:", "https:")), "refused"),
        ("/users/0/user", json!({"token": "revoked"}), "HTTP 401"),
    ] {
        let stale = kubeconfig(lab, |config| *config.pointer_mut(pointer).unwrap() = value);
        let command = |args: &str| validate(lab, args).with("KUBECONFIG", &stale);
        assert_passes_as(lab, "kubecfg", command(""))
            .says("context lab.example.test does not work")
            .says(cause);
        for args in ["--use-kubeconfig", "--context lab.example.test"] {
            let run = command(args).run().exits(2).says(cause);
            assert!(!run.stderr.contains(MINTED), "{}", run.stderr);
        }
    }
}

#[test]
fn a_context_without_credentials_is_stale_though_anonymous_auth_is_on() {
    let lab = &small_frozen_lab();
    lab.front().allow_anonymous(true);
    // `kops export kubeconfig` without `--admin` writes no user.
    let exported = kubeconfig(lab, |config| config["users"] = json!([]));
    assert_passes_as(lab, "kubecfg", validate(lab, "").with("KUBECONFIG", &exported))
        .says("system:anonymous");
    assert_passes_as(lab, "kubecfg", kubectl(lab, "kops-rolling-update").with("KUBECONFIG", &exported));
    validate(lab, "--use-kubeconfig").with("KUBECONFIG", &exported).run().exits(2).says("HTTP 403");
}

#[test]
fn a_failed_first_request_neither_mints_nor_stops() {
    let lab = &small_frozen_lab();
    for code in [403, 503] {
        lab.front().intercept(move |path, _| (path == "/api").then(|| Reply::Failure(code, "no".into())));
        assert_passes_as(lab, Lab::ADMIN, validate(lab, ""));
    }
}

#[test]
fn a_denied_request_never_leads_to_a_minted_certificate() {
    let lab = &small_frozen_lab();
    let powerless = lab.service_account_kubeconfig("default", "powerless");
    let before = lab.front().requests().len();
    for plugin in ["kops-validate", "kops-rolling-update --yes"] {
        let run = kubectl(lab, plugin).with("KUBECONFIG", &powerless).run().exits(2).says("is forbidden");
        assert!(!run.stderr.contains("--cloudonly"), "{}", run.stderr);
    }
    assert!(lab.front().requests()[before..].iter().all(|request| request.user.ends_with(":powerless")));
}

#[test]
fn a_busy_server_does_not_make_a_context_stale() {
    let lab = &small_frozen_lab();
    lab.front().set_api(ApiState::ServerErrors);
    let run = validate(lab, "").run().exits(2).says("HTTP 50");
    assert!(!run.stderr.contains(MINTED), "{}", run.stderr);
}
