//! Chooses how to reach the Kubernetes API.
//!
//! The first of these that exists is used:
//!
//! 1. kubectl's flags.
//! 2. The context that has the cluster's name.
//! 3. The current context, if it points to the cluster.
//! 4. The pod's service account.
//! 5. An administrator certificate, minted from the CA in the state store.
//!
//! A certificate is also minted when the context of 2 or 3 has stopped working.

use std::{net::IpAddr, sync::PoisonError, time::Duration};

use kops_cloud::{ApiTls, Cloud};
use kops_kube::{Client, Kubeconfig, Minting, Overrides};
use kops_model::{
    Fault, FaultKind,
    spec::{Specs, is_dns_placeholder},
};

use crate::Connection;

const CERTIFICATE_LIFETIME: Duration = Duration::from_hours(18);
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(3);

/// Whether any flag picks a server or an identity. If so, we never fall back on other credentials.
fn is_explicit(flags: &Overrides) -> bool {
    let texts =
        [&flags.context, &flags.cluster, &flags.user, &flags.server, &flags.token, &flags.impersonate];
    let paths =
        [&flags.kubeconfig, &flags.client_certificate, &flags.client_key, &flags.certificate_authority];
    texts.iter().any(|flag| flag.is_some()) || paths.iter().any(|flag| flag.is_some())
}

/// Returns the client if its address answers and the server accepts its credentials.
async fn require_usable(client: Result<Client, Fault>) -> Result<Client, Fault> {
    let client = client?;
    match client.why_unusable().await {
        Some(fault) => Err(fault),
        None => Ok(client),
    }
}

/// The fault to report when neither the context nor a minted certificate works.
fn combine_faults(from_context: Fault, from_minted: &Fault) -> Fault {
    // An address that is down gives the same cause twice, and saying it once is enough.
    if from_minted.cause == from_context.cause {
        return from_context;
    }
    let cause = format!("{}; with a minted certificate instead, {from_minted}", from_context.cause);
    Fault { cause, ..from_context }
}

impl Connection {
    pub(crate) async fn choose_credentials(&self) -> Result<Client, Fault> {
        let request = &self.located.request;
        if request.admin.is_some() {
            return self.minted_client("--admin asks for it").await;
        }
        let may_mint = self.located.store.is_some() && !request.use_kubeconfig && !is_explicit(&request.kube);
        if !may_mint {
            return self.existing_credentials().await;
        }
        let kubeconfig = self.located.kubeconfig.as_ref().map_err(Fault::clone)?;
        match self.context_name(kubeconfig) {
            Some(context) => self.context_or_minted_client(context).await,
            None if Client::in_pod() => self.existing_credentials().await,
            None => self.minted_client("kubectl has no context for it").await,
        }
    }

    /// The contexts that kOps exports go stale: their credentials expire, or their address goes away. Only
    /// then is a certificate minted. A denied request or a busy server must not make the user an
    /// administrator.
    async fn context_or_minted_client(&self, context: &str) -> Result<Client, Fault> {
        let client = match self.existing_credentials().await {
            Err(fault) if !matches!(fault.kind, FaultKind::Credentials | FaultKind::Transient) => {
                return Err(fault);
            }
            client => client,
        };
        let context_fault = match require_usable(client).await {
            Ok(client) => return Ok(client),
            Err(fault) => fault,
        };
        let minted =
            self.minted_client(&format!("context {context} does not work: {}", context_fault.cause)).await;
        require_usable(minted).await.map_err(|minted_fault| combine_faults(context_fault, &minted_fault))
    }

    /// The context of `--context`, else the one with the cluster's name, else the current one if it applies.
    fn context_name<'a>(&'a self, config: &'a Kubeconfig) -> Option<&'a str> {
        let (name, flags) = (self.located.name.as_str(), &self.located.request.kube);
        if let Some(context) = &flags.context {
            return Some(context);
        }
        if config.contexts().contains(&name) {
            return Some(name);
        }
        let current = config.current_context()?;
        let applies =
            self.located.named_by_context || is_explicit(flags) || config.cluster_of(current) == Some(name);
        applies.then_some(current)
    }

    /// A client from the kubeconfig, the flags or the service account.
    pub(crate) async fn existing_credentials(&self) -> Result<Client, Fault> {
        let (name, request) = (&self.located.name, &self.located.request);
        let config = self.located.kubeconfig.as_ref().map_err(Fault::clone)?;
        let flags = Overrides {
            server: request.kube.server.clone().or(request.api_server.clone()),
            ..request.kube.clone()
        };
        let client = match self.context_name(config) {
            None if Client::in_pod() && request.kube.server.is_none() => {
                tracing::info!("Kubernetes credentials: the pod's service account");
                Client::from_service_account(&flags).await?
            }
            None if !is_explicit(&request.kube) => {
                let remedy = if request.use_kubeconfig {
                    "drop --use-kubeconfig"
                } else {
                    "--state to mint a certificate"
                };
                let cause = format!("kubectl has no context for it; pass --context, or {remedy}");
                return Err(Fault::new(
                    FaultKind::Credentials,
                    format!("find Kubernetes credentials for {name}"),
                    cause,
                ));
            }
            context => {
                let source = context.map_or("the flags".into(), |context| format!("context {context}"));
                tracing::info!("Kubernetes credentials: {source}");
                Client::from_kubeconfig(config, context, &flags).await?
            }
        };
        self.reject_dns_placeholder(client).await
    }

    /// `reason` tells the user why a certificate is minted.
    async fn minted_client(&self, reason: &str) -> Result<Client, Fault> {
        let (name, request) = (&self.located.name, &self.located.request);
        let Some(store) = self.store().await? else {
            return Err(Fault::new(
                FaultKind::Rejected,
                "mint a certificate",
                "there is no state store; pass --state",
            ));
        };
        let specs = self.specs().await?;
        let (ca, endpoint) = futures::try_join!(store.ca(&specs.cluster), self.api_endpoint(&specs))?;
        (request.note)(&format!(
            "Using an admin certificate for {name}, minted in memory from the state store's CA: {reason}"
        ));
        let minting = Minting {
            server: endpoint.url,
            tls_server_name: format!("api.internal.{name}"),
            trusted_pem: endpoint.is_signed_by_cluster_ca.then_some(ca.trusted_pem),
            ca_certificate_pem: ca.certificate_pem,
            ca_key_pem: ca.key_pem,
            lifetime: request.admin.filter(|lifetime| !lifetime.is_zero()).unwrap_or(CERTIFICATE_LIFETIME),
        };
        self.reject_dns_placeholder(Client::minted(minting, &request.kube).await?).await
    }

    /// The address of `--api-server`, else of the API's load balancer, else the API's public name.
    async fn api_endpoint(&self, specs: &Specs) -> Result<ApiEndpoint, Fault> {
        let (name, request) = (&self.located.name, &self.located.request);
        let access = Cloud::api_access(&specs.cluster);
        let mut url = match &request.api_server {
            Some(server) if server.contains("://") => server.clone(),
            Some(server) => format!("https://{server}"),
            None => {
                let mut host = None;
                if !request.no_cloud && access.cloud_knows_host {
                    host = self.cloud_clients().await?.api_host(&specs.cluster).await?;
                }
                let public_name =
                    specs.cluster.spec.master_public_name.clone().filter(|name| !name.is_empty());
                format!("https://{}", host.or(public_name).unwrap_or_else(|| format!("api.{name}")))
            }
        };
        if let ApiTls::PassedThroughOn(port) = access.tls
            && host_and_port(&url).is_some_and(|(_, port)| port.is_none())
        {
            url = format!("{}:{port}", url.trim_end_matches('/'));
        }
        Ok(ApiEndpoint { url, is_signed_by_cluster_ca: access.tls != ApiTls::Terminated })
    }

    /// Until a new cluster is up, its API's name resolves to a placeholder address on which nothing
    /// listens, so a request would only time out. A name that does not resolve at all is let through,
    /// since a proxy may be able to resolve it.
    async fn reject_dns_placeholder(&self, client: Client) -> Result<Client, Fault> {
        *self.last_tried.lock().unwrap_or_else(PoisonError::into_inner) = Some(client.clone());
        let Some(placeholder) = resolve_to_placeholder(client.server()).await else { return Ok(client) };
        _ = self.placeholder.set(placeholder);
        let cause = format!("its name still resolves to kOps' placeholder {placeholder}");
        Err(Fault::new(FaultKind::Transient, format!("reach {}", client.server()), cause))
    }
}

/// Where a client with a minted certificate connects.
struct ApiEndpoint {
    url: String,
    /// If not, the server's certificate is checked against the system's roots.
    is_signed_by_cluster_ca: bool,
}

async fn resolve_to_placeholder(url: &str) -> Option<IpAddr> {
    let (host, _) = host_and_port(url)?;
    let lookup = tokio::time::timeout(LOOKUP_TIMEOUT, tokio::net::lookup_host((host.as_str(), 443))).await;
    lookup.ok()?.ok()?.map(|address| address.ip()).find(is_dns_placeholder)
}

fn host_and_port(url: &str) -> Option<(String, Option<u16>)> {
    let url: http::Uri = url.parse().ok()?;
    Some((url.host()?.trim_matches(['[', ']']).to_owned(), url.port_u16()))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An address literal is only parsed, so nothing is looked up or contacted.
    #[tokio::test]
    async fn the_placeholder_is_recognised_in_both_address_families() {
        assert_eq!(resolve_to_placeholder("https://203.0.113.123").await, "203.0.113.123".parse().ok());
        assert_eq!(
            resolve_to_placeholder("https://[fd00:dead:add::]:8443/").await,
            "fd00:dead:add::".parse().ok()
        );
        assert_eq!(resolve_to_placeholder("https://127.0.0.1:6443").await, None);
    }
}
