//! Evictions, and what their responses mean. Each is exactly one request.

use std::time::Duration;

use k8s_openapi::{
    api::{core::v1 as core, policy::v1 as policy},
    apimachinery::pkg::apis::meta::v1::{DeleteOptions, ObjectMeta, Preconditions},
};
use kops_model::{
    Fault, FaultKind,
    pod::{Eviction, Pod},
};
use kube::core::params::PostParams;

use crate::{
    client::Client,
    error::{ErrorResponse, RequestError, one_line},
    request::{BuildResult, builder_for, json_body},
};

/// If the pod's UID differs, the API server retries the eviction for this long before it answers.
const SERVER_RETRY_TIME: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Real,
    DryRun,
}

impl Client {
    /// Requests the eviction of `pod`. A newer pod with the same name is never evicted in its place.
    pub async fn evict(&self, pod: &Pod) -> Result<Eviction, Fault> {
        self.post_eviction(pod, Mode::Real).await
    }

    /// A dry run of [`Self::evict`]. It uses up no budget, so each of several pods may pass a budget that
    /// allows only one disruption.
    pub async fn would_evict(&self, pod: &Pod) -> Result<Eviction, Fault> {
        self.post_eviction(pod, Mode::DryRun).await
    }

    async fn post_eviction(&self, pod: &Pod, mode: Mode) -> Result<Eviction, Fault> {
        let step = match mode {
            Mode::Real => format!("evict pod {pod}"),
            Mode::DryRun => format!("ask whether pod {pod} may be evicted"),
        };
        let timeout = self.idle_timeout().saturating_add(SERVER_RETRY_TIME);
        let request = self.build_request(step, || build_eviction(pod, mode))?.timeout(timeout);
        match self.send_write(&request).await {
            Ok(_) => Ok(Eviction::Accepted),
            Err(error) => interpret_error(error),
        }
    }
}

fn build_eviction(pod: &Pod, mode: Mode) -> BuildResult {
    let namespace = &pod.traits.namespace;
    // A dry run is set twice: admission webhooks see the query's option, and the deletion uses the body's.
    let dry_run = mode == Mode::DryRun;
    let params = PostParams { dry_run, ..Default::default() };
    let eviction = policy::Eviction {
        metadata: ObjectMeta {
            namespace: Some(namespace.clone()),
            name: Some(pod.name.clone()),
            ..Default::default()
        },
        delete_options: Some(DeleteOptions {
            preconditions: Some(Preconditions { uid: Some(pod.uid.clone()), resource_version: None }),
            dry_run: dry_run.then(|| vec!["All".into()]),
            ..Default::default()
        }),
    };
    builder_for::<core::Pod>(Some(namespace)).create_subresource(
        "eviction",
        &pod.name,
        &params,
        json_body(&eviction)?,
    )
}

/// Whether an admission webhook or policy refused, or a webhook could not be called. They choose their
/// own status and reason, so the only sign is the text that the API server puts around their message.
fn is_from_admission(response: &ErrorResponse) -> bool {
    ["admission webhook \"", "failed calling webhook \"", "ValidatingAdmissionPolicy '"]
        .iter()
        .any(|words| response.message.contains(words))
}

/// Tells a refusal and a pod that is gone from a fault. The API server gives them the same status codes.
fn interpret_error(RequestError { fault, response }: RequestError) -> Result<Eviction, Fault> {
    let Some(response) = response else { return Err(fault) };
    let message_has = |words: &str| response.message.contains(words);
    // A response from a proxy in front of the API server says nothing about the pod.
    let from_api_server = response.is_from_api_server();
    if is_from_admission(&response) {
        return Ok(Eviction::Refused(one_line(&response.message)));
    }
    if let Some(budget) = response.cause("DisruptionBudget") {
        return Ok(Eviction::Refused(one_line(budget)));
    }
    match response.code {
        404 if from_api_server => Ok(Eviction::Gone),
        409 if from_api_server && message_has("UID in") => Ok(Eviction::Gone),
        429 if message_has("disruption budget") => Ok(Eviction::Refused(one_line(&response.message))),
        403 if response.is_from_authorizer() => Err(fault),
        500 if message_has("more than one PodDisruptionBudget") => {
            Err(Fault { kind: FaultKind::Rejected, ..fault })
        }
        // These are about our credentials or the server. After a server error the pod may have been evicted.
        401 | 408 | 429 | 500.. => Err(fault),
        _ if from_api_server => Ok(Eviction::Refused(one_line(&response.message))),
        _ => Ok(Eviction::Refused(fault.cause)),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn answer(code: u16, body: &str) -> Result<Eviction, FaultKind> {
        interpret_error(RequestError::from_response("evict", ErrorResponse::new(code, body.as_bytes())))
            .map_err(|fault| fault.kind)
    }

    fn status(code: u16, message: &str, cause: &str) -> Result<Eviction, FaultKind> {
        let details = json!({"causes": [{"reason": cause, "message": "web needs 2"}]});
        answer(code, &json!({"kind": "Status", "message": message, "details": details}).to_string())
    }

    fn refused(words: &str) -> Result<Eviction, FaultKind> {
        Ok(Eviction::Refused(words.into()))
    }

    #[test]
    fn a_dry_run_is_set_in_the_query_and_in_the_body_and_every_eviction_names_its_uid() {
        let pod = Pod { name: "web".into(), uid: "u1".into(), ..Pod::default() };
        let build = |mode| {
            let request = build_eviction(&pod, mode).unwrap();
            let body: serde_json::Value = serde_json::from_slice(request.body()).unwrap();
            (request.uri().to_string().contains("dryRun=All"), body["deleteOptions"].clone())
        };
        assert_eq!(build(Mode::Real), (false, json!({"preconditions": {"uid": "u1"}})));
        assert_eq!(build(Mode::DryRun), (true, json!({"preconditions": {"uid": "u1"}, "dryRun": ["All"]})));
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
