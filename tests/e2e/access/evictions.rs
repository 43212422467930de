//! What the client makes of a real API server's answers to an eviction.

use std::path::PathBuf;

use kops_kube::{Client, Kubeconfig, Overrides};
use kops_lab::{Budget, Lab, Reply};
use kops_model::{
    Fault, FaultKind,
    pod::{Eviction, Pod},
};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

const ADMISSION: &str = "admissionregistration.k8s.io/v1";

/// A client that evicts one pod of the Deployment `web`.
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

    #[track_caller]
    fn wait_until_allowed(&self, lab: &Lab) {
        lab.wait_until("a dry run passes", Lab::TIMEOUT, || self.would_evict() == Ok(Eviction::Accepted));
    }

    /// Admission takes a moment to apply a new rule, so this waits for a refused dry run before it evicts.
    #[track_caller]
    fn assert_refused(&self, lab: &Lab, message: &str) {
        let says =
            |answer: &Result<_, _>| matches!(answer, Ok(Eviction::Refused(why)) if why.contains(message));
        lab.wait_until(&format!("a dry run is refused with: {message}"), Lab::TIMEOUT, || {
            says(&self.would_evict())
        });
        let answer = self.evict();
        assert!(says(&answer), "{answer:?}");
    }
}

/// A lab with two pods of `web`, of which the budget can spare one, and an administrator who evicts it.
fn lab_and_admin() -> (Lab, Evictor) {
    let lab = Lab::builder().workers("nodes", 1).start();
    lab.deploy("web", 2, Budget::MaxUnavailable(1));
    let admin = Evictor::new(lab.kubeconfig(), None);
    admin.wait_until_allowed(&lab);
    (lab, admin)
}

#[test]
fn an_eviction_removes_the_pod_only_if_it_is_no_dry_run() {
    let (lab, admin) = &lab_and_admin();
    let budget = || lab.get("/apis/policy/v1/namespaces/default/poddisruptionbudgets/web");
    lab.wait_until("the budget allows one", Lab::TIMEOUT, || budget()["status"]["disruptionsAllowed"] == 1);
    let before = (lab.pods("web"), budget());
    for _ in 0..3 {
        assert_eq!(admin.would_evict(), Ok(Eviction::Accepted));
    }
    assert_eq!((lab.pods("web"), budget()), before);
    assert!(lab.front().writes().is_empty());

    assert_eq!(admin.evict(), Ok(Eviction::Accepted));
    lab.wait_until("the pod is gone", Lab::TIMEOUT, || admin.would_evict() == Ok(Eviction::Gone));
}

fn evictions() -> Value {
    json!([{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods/eviction"]}])
}

/// The lab's front serves the webhook, since it has a certificate that the API server can trust.
#[test]
fn a_webhook_refuses_for_now_with_any_status() {
    let (lab, admin) = &lab_and_admin();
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
        admin.assert_refused(lab, &format!("denied the request: failover {code}"));
    }
    lab.front().intercept(|path, _| path.starts_with("/webhook").then(|| Reply::Failure(503, "down".into())));
    admin.assert_refused(lab, "failed calling webhook");
    lab.delete(&format!("/apis/{ADMISSION}/validatingwebhookconfigurations/db"));
    admin.wait_until_allowed(lab);
}

#[test]
fn a_policy_refuses_for_now_with_any_reason() {
    let (lab, admin) = &lab_and_admin();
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
        admin.assert_refused(lab, &format!("frozen {reason}"));
    }
    lab.delete(&format!("/apis/{ADMISSION}/validatingadmissionpolicybindings/freeze"));
    admin.wait_until_allowed(lab);
}

#[test]
fn a_missing_right_and_two_budgets_are_faults() {
    let (lab, admin) = &lab_and_admin();
    let powerless =
        Evictor::new(lab.service_account_kubeconfig("default", "powerless"), Some(admin.pod.clone()));
    assert_eq!(powerless.evict().unwrap_err().kind, FaultKind::Denied);

    lab.apply(json!({
        "apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "all"},
        "spec": {"selector": {}, "maxUnavailable": 1},
    }));
    assert_eq!(admin.evict().unwrap_err().kind, FaultKind::Rejected);
}
