//! Evictions, and what their answers mean. Each is exactly one request.

use std::time::Duration;

use http::Method;
use kops_model::{
    Fault, FaultKind,
    pod::{Eviction, Pod},
};
use serde_json::json;

use crate::{
    Client,
    failure::{Failure, Refusal, one_line},
};

/// The API server repeats an eviction whose UID differs for this long before it says so.
const SERVER_RETRIES: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Real,
    DryRun,
}

impl Client {
    /// Asks for the eviction of this very pod, never of a later one with its name.
    pub async fn evict(&self, pod: &Pod) -> Result<Eviction, Fault> {
        self.post_eviction(pod, Mode::Real).await
    }

    /// What [`Self::evict`] would answer now. The pod stays and no budget is spent, so each of several
    /// pods may pass a budget that allows only one.
    pub async fn would_evict(&self, pod: &Pod) -> Result<Eviction, Fault> {
        self.post_eviction(pod, Mode::DryRun).await
    }

    async fn post_eviction(&self, pod: &Pod, mode: Mode) -> Result<Eviction, Fault> {
        let (namespace, name) = (&pod.traits.namespace, &pod.name);
        let mut eviction = json!({
            "apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"namespace": namespace, "name": name},
            "deleteOptions": {"preconditions": {"uid": pod.uid}},
        });
        let path = format!("/api/v1/namespaces/{namespace}/pods/{name}/eviction");
        let call = match mode {
            Mode::Real => self.call(format_args!("evict pod {pod}"), path),
            Mode::DryRun => {
                // Admission webhooks are told of the query's option, and the deletion takes the body's.
                eviction["deleteOptions"]["dryRun"] = json!(["All"]);
                self.call(format_args!("ask whether pod {pod} may be evicted"), path).with("dryRun", "All")
            }
        };
        let call =
            call.sending(Method::POST, eviction).within(self.patience().saturating_add(SERVER_RETRIES));
        self.send(&call).await.map_or_else(judge, |()| Ok(Eviction::Accepted))
    }
}

/// Whether an admission webhook or policy refused, or a webhook could not be called. They choose their
/// own status and reason, so only the words that the API server puts around theirs tell.
fn is_from_admission(refusal: &Refusal) -> bool {
    ["admission webhook \"", "failed calling webhook \"", "ValidatingAdmissionPolicy '"]
        .iter()
        .any(|words| refusal.message.contains(words))
}

/// Tells apart the answers to an eviction that share a status code.
fn judge(Failure { fault, refusal }: Failure) -> Result<Eviction, Fault> {
    let Some(refusal) = refusal else { return Err(fault) };
    let says = |words: &str| refusal.message.contains(words);
    // What a proxy on the way says is no news of the pod.
    let from_api_server = refusal.is_from_api_server();
    if is_from_admission(&refusal) {
        return Ok(Eviction::Refused(one_line(&refusal.message)));
    }
    if let Some(budget) = refusal.cause("DisruptionBudget") {
        return Ok(Eviction::Refused(one_line(budget)));
    }
    match refusal.code {
        404 if from_api_server => Ok(Eviction::Gone),
        409 if from_api_server && says("UID in") => Ok(Eviction::Gone),
        429 if says("disruption budget") => Ok(Eviction::Refused(one_line(&refusal.message))),
        403 if refusal.is_from_authorizer() => Err(fault),
        500 if says("more than one PodDisruptionBudget") => Err(Fault { kind: FaultKind::Rejected, ..fault }),
        // These are about our credentials or the server. After a server error the pod may be going.
        401 | 408 | 429 | 500.. => Err(fault),
        _ if from_api_server => Ok(Eviction::Refused(one_line(&refusal.message))),
        _ => Ok(Eviction::Refused(fault.cause)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn answer(code: u16, body: &str) -> Result<Eviction, FaultKind> {
        judge(Failure::refused("evict", Refusal::new(code, body.as_bytes()))).map_err(|fault| fault.kind)
    }

    fn status(code: u16, message: &str, cause: &str) -> Result<Eviction, FaultKind> {
        let details = json!({"causes": [{"reason": cause, "message": "web needs 2"}]});
        answer(code, &json!({"kind": "Status", "message": message, "details": details}).to_string())
    }

    fn refused(words: &str) -> Result<Eviction, FaultKind> {
        Ok(Eviction::Refused(words.into()))
    }

    #[test]
    fn a_pod_is_gone_only_if_the_api_server_says_so() {
        assert_eq!(status(404, "not found", ""), Ok(Eviction::Gone));
        assert_eq!(status(409, "the UID in the precondition does not match", ""), Ok(Eviction::Gone));
        assert_eq!(status(409, "the object has been modified", ""), refused("the object has been modified"));
        assert_eq!(answer(404, "no such route"), refused("no such route (HTTP 404)"));
    }

    #[test]
    fn admission_refuses_for_now_whatever_its_status() {
        for message in [
            r#"admission webhook "db.test" denied the request: User "a" cannot go"#,
            r#"Internal error occurred: failed calling webhook "db.test": connection refused"#,
            r#"pods "a" is forbidden: ValidatingAdmissionPolicy 'p' with binding 'b' denied request: no"#,
        ] {
            for code in [400, 401, 403, 404, 409, 422, 429, 500] {
                assert_eq!(status(code, message, ""), refused(message), "{code}");
            }
        }
    }

    #[test]
    fn only_a_missing_right_and_two_budgets_are_lasting() {
        let denial = r#"pods "a" is forbidden: User "u" cannot create resource "pods/eviction""#;
        assert_eq!(status(403, denial, ""), Err(FaultKind::Denied));
        assert_eq!(
            status(500, "This pod has more than one PodDisruptionBudget", ""),
            Err(FaultKind::Rejected)
        );
        assert_eq!(status(429, "", "DisruptionBudget"), refused("web needs 2"));
        assert_eq!(
            status(403, "it is being terminated", "NamespaceTerminating"),
            refused("it is being terminated")
        );
        assert_eq!(answer(429, "Too many requests"), Err(FaultKind::Transient));
        assert_eq!(status(500, "etcd timed out", ""), Err(FaultKind::Transient));
    }
}
