//! What the client makes of a real API server's answers to an eviction.

use std::path::PathBuf;

use kops_kube::{Client, Kubeconfig, Overrides};
use kops_lab::{Budget, Lab, Object, Reply};
use kops_model::{
    Fault, FaultKind,
    pod::{Eviction, Pod},
};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

const ADMISSION: &str = "admissionregistration.k8s.io/v1";

/// Someone who evicts one pod of the Deployment `web`.
struct Evictor {
    runtime: Runtime,
    client: Client,
    pod: Pod,
}

impl Evictor {
    fn new(kubeconfig: PathBuf, pod: Option<Pod>) -> Self {
        let runtime = Runtime::new().unwrap();
        let flags = Overrides { kubeconfig: Some(kubeconfig), ..Overrides::default() };
        let config = Kubeconfig::load(&flags).unwrap();
        let client = runtime.block_on(Client::from_kubeconfig(&config, None, &flags)).unwrap();
        let pod = pod.unwrap_or_else(|| {
            let pods = runtime.block_on(client.all_pods()).unwrap();
            Pod::clone(pods.iter().find(|pod| pod.name.starts_with("web-")).unwrap())
        });
        Self { runtime, client, pod }
    }

    fn would_evict(&self) -> Result<Eviction, Fault> {
        self.runtime.block_on(self.client.would_evict(&self.pod))
    }

    fn evict(&self) -> Result<Eviction, Fault> {
        self.runtime.block_on(self.client.evict(&self.pod))
    }

    /// Admission takes a moment to learn of a rule, so dry runs go first.
    #[track_caller]
    fn is_refused(&self, lab: &Lab, words: &str) {
        let says =
            |answer: &Result<_, _>| matches!(answer, Ok(Eviction::Refused(why)) if why.contains(words));
        lab.wait_until(&format!("a dry run is refused with: {words}"), Lab::PATIENCE, || {
            says(&self.would_evict())
        });
        let answer = self.evict();
        assert!(says(&answer), "{answer:?}");
    }
}

#[test]
fn only_a_missing_right_and_two_budgets_refuse_for_good() {
    let lab = Lab::builder().workers("nodes", 1).start();
    lab.deploy("web", 2, Budget::MaxUnavailable(1));
    let admin = Evictor::new(lab.kubeconfig(), None);
    for claim in [
        a_dry_run_deletes_nothing_and_spends_no_budget,
        a_webhook_refuses_for_now_with_any_status,
        a_policy_refuses_for_now_with_any_reason,
        a_missing_right_and_two_budgets_are_faults,
    ] {
        claim(&lab, &admin);
        lab.wait_until("a dry run passes", Lab::PATIENCE, || admin.would_evict() == Ok(Eviction::Accepted));
    }
    assert_eq!(admin.evict(), Ok(Eviction::Accepted));
    lab.wait_until("the pod is gone", Lab::PATIENCE, || admin.would_evict() == Ok(Eviction::Gone));
}

fn a_dry_run_deletes_nothing_and_spends_no_budget(lab: &Lab, admin: &Evictor) {
    let budget = || lab.get("/apis/policy/v1/namespaces/default/poddisruptionbudgets/web");
    lab.wait_until("the budget allows one", Lab::PATIENCE, || budget()["status"]["disruptionsAllowed"] == 1);
    let before = (lab.pods("web"), budget());
    for _ in 0..3 {
        assert_eq!(admin.would_evict(), Ok(Eviction::Accepted));
    }
    assert_eq!((lab.pods("web"), budget()), before);
    assert!(lab.front().writes().is_empty());
}

fn evictions() -> Value {
    json!([{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods/eviction"]}])
}

/// The front plays the webhook, since the API server can trust its certificate.
fn a_webhook_refuses_for_now_with_any_status(lab: &Lab, admin: &Evictor) {
    let client =
        json!({"url": format!("{}/webhook", lab.front().url()), "caBundle": lab.front().ca_bundle()});
    lab.apply(json!({
        "apiVersion": ADMISSION, "kind": "ValidatingWebhookConfiguration", "metadata": {"name": "db"},
        "webhooks": [{
            "name": "db.example.test", "clientConfig": client, "rules": evictions(),
            "sideEffects": "None", "admissionReviewVersions": ["v1"],
        }],
    }));
    for code in [400, 403, 404, 409, 422, 429, 500] {
        lab.front().intercept(move |path, review| {
            let status = json!({"code": code, "message": format!("failover {code}")});
            let response = json!({"uid": review["request"]["uid"], "allowed": false, "status": status});
            let review =
                json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response});
            path.starts_with("/webhook").then_some(Reply::Json(review))
        });
        admin.is_refused(lab, &format!("denied the request: failover {code}"));
    }
    lab.front().intercept(|path, _| path.starts_with("/webhook").then(|| Reply::Failure(503, "down".into())));
    admin.is_refused(lab, "failed calling webhook");
    lab.delete(&format!("/apis/{ADMISSION}/validatingwebhookconfigurations/db"));
}

fn a_policy_refuses_for_now_with_any_reason(lab: &Lab, admin: &Evictor) {
    lab.apply(json!({
        "apiVersion": ADMISSION, "kind": "ValidatingAdmissionPolicyBinding", "metadata": {"name": "freeze"},
        "spec": {"policyName": "freeze", "validationActions": ["Deny"]},
    }));
    for reason in ["Invalid", "Forbidden"] {
        let validation =
            json!({"expression": "false", "reason": reason, "message": format!("frozen {reason}")});
        lab.apply(json!({
            "apiVersion": ADMISSION, "kind": "ValidatingAdmissionPolicy", "metadata": {"name": "freeze"},
            "spec": {"matchConstraints": {"resourceRules": evictions()}, "validations": [validation]},
        }));
        admin.is_refused(lab, &format!("frozen {reason}"));
    }
    lab.delete(&format!("/apis/{ADMISSION}/validatingadmissionpolicybindings/freeze"));
}

fn a_missing_right_and_two_budgets_are_faults(lab: &Lab, admin: &Evictor) {
    let powerless =
        Evictor::new(lab.service_account_kubeconfig("default", "powerless"), Some(admin.pod.clone()));
    assert_eq!(powerless.evict().unwrap_err().kind, FaultKind::Denied);

    let second = lab.apply(json!({
        "apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "all"},
        "spec": {"selector": {}, "maxUnavailable": 1},
    }));
    assert_eq!(admin.evict().unwrap_err().kind, FaultKind::Rejected);
    lab.delete(&format!("/apis/policy/v1/namespaces/default/poddisruptionbudgets/{}", second.name()));
}
