//! Hetzner Cloud. It has no groups: a server's labels name its cluster and its instance group.

mod inventory;
mod pace;
mod provider;

use std::sync::{Arc, LazyLock, Mutex, OnceLock};

use futures::future::BoxFuture;
use http::{HeaderMap, header::AUTHORIZATION};
use kops_model::{Fault, FaultKind, variable};
use serde_json::Value;

use self::pace::Pace;
use crate::{
    ConnectOptions, json, locked,
    rest::{Access, Client, Page, Request, Response, Service, secret_header, transport::Transport},
    server_groups::ServerGroups,
};

/// One cluster's resources on Hetzner Cloud.
#[derive(Debug)]
pub struct Hetzner {
    api: Client,
    groups: ServerGroups,
}

struct Api {
    base: String,
    headers: HeaderMap,
    transport: Arc<Transport>,
}

/// One for the process, however often it connects, as `validate --wait` does.
static PACE: LazyLock<Mutex<Pace>> = LazyLock::new(Mutex::default);

impl Service for Api {
    fn access(&self, is_write: bool) -> BoxFuture<'_, Result<Access, Fault>> {
        Box::pin(async move {
            let wait_for_turn = || locked(&PACE).wait_for_turn(is_write);
            while let Some(wait) = wait_for_turn() {
                tokio::time::sleep(wait).await;
            }
            Ok(Access {
                base: self.base.clone(),
                headers: self.headers.clone(),
                transport: self.transport.clone(),
            })
        })
    }

    fn observe(&self, headers: &HeaderMap) {
        locked(&PACE).observe(headers);
    }
}

impl Hetzner {
    /// Makes no call.
    pub(crate) fn connect(options: &ConnectOptions<'_>) -> Result<Self, Fault> {
        let Some(token) = variable::text("HCLOUD_TOKEN") else {
            return Err(Fault::new(FaultKind::Credentials, "find Hetzner credentials", "set HCLOUD_TOKEN"));
        };
        let bearer = secret_header(&format!("Bearer {}", token.trim()), "HCLOUD_TOKEN")?;
        let api = Api {
            base: variable::text("HCLOUD_ENDPOINT").unwrap_or_else(|| "https://api.hetzner.cloud/v1".into()),
            headers: HeaderMap::from_iter([(AUTHORIZATION, bearer)]),
            transport: Arc::default(),
        };
        Ok(Self { api: Client::new(api), groups: ServerGroups::new(options) })
    }

    /// All resources of a `kind`, such as `servers`, that have the cluster's label.
    async fn labelled(&self, kind: &str) -> Result<Vec<Value>, Fault> {
        self.list(kind, &[("label_selector", &format!("kops.k8s.io/cluster={}", self.groups.cluster()))])
            .await
    }

    /// Pages go by number, so a deletion between two of them hides a resource that moves up to the earlier
    /// one. The total then changes, and the list is refused.
    async fn list(&self, kind: &str, filters: &[(&str, &str)]) -> Result<Vec<Value>, Fault> {
        let step = format!("list the {} of {} (GET /{kind})", kind.replace('_', " "), self.groups.cluster());
        let request = Request::get(step, kind).query("per_page", "50");
        let request = filters.iter().fold(request, |request, (name, value)| request.query(name, value));
        let first_total = OnceLock::new();
        let parse = |response: &Response| {
            let mut body: Value = response.json()?;
            let Some(Value::Array(items)) = body.get_mut(kind).map(Value::take) else {
                return Err(response.unexpected(&format!("it has no {kind}")));
            };
            let pages = &body["meta"]["pagination"];
            if *first_total.get_or_init(|| pages["total_entries"].clone()) != pages["total_entries"] {
                return Err(request.fault(FaultKind::Transient, "they changed between two pages"));
            }
            Ok(Page { items, next: json::scalar(&pages["next_page"]) })
        };
        self.api.read_pages(&request, "page", parse).await
    }

    /// The public address of the API's load balancer.
    pub(crate) async fn api_host(&self) -> Result<Option<String>, Fault> {
        let found =
            self.list("load_balancers", &[("name", &format!("api.{}", self.groups.cluster()))]).await?;
        Ok(found.iter().find_map(|balancer| json::scalar(&balancer["public_net"]["ipv4"]["ip"])))
    }
}
