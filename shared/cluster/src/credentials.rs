//! Chooses how to reach the Kubernetes API.
//!
//! First match: kubectl's flags; the context named like the cluster; the current context, if it is the
//! cluster's; the pod's service account; a certificate minted from the store's CA.

use std::{net::IpAddr, time::Duration};

use kops_kube::{Client, Kubeconfig, Minting, Overrides};
use kops_model::{Fault, FaultKind, spec::is_dns_placeholder};
use kops_store::Store;

use crate::Connection;

const CERTIFICATE_LIFETIME: Duration = Duration::from_hours(18);
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(3);

/// Whether any flag picks a server or an identity, in which case nothing else may stand in for it.
fn is_explicit(flags: &Overrides) -> bool {
    let texts =
        [&flags.context, &flags.cluster, &flags.user, &flags.server, &flags.token, &flags.impersonate];
    let paths =
        [&flags.kubeconfig, &flags.client_certificate, &flags.client_key, &flags.certificate_authority];
    texts.iter().any(|flag| flag.is_some()) || paths.iter().any(|flag| flag.is_some())
}

/// The client, if its address answers and its credentials are known there.
async fn usable(client: Result<Client, Fault>) -> Result<Client, Fault> {
    let client = client?;
    client.why_unusable().await.map_or(Ok(client), Err)
}

impl Connection {
    pub(crate) async fn choose_credentials(&self) -> Result<Client, Fault> {
        let request = &self.located.request;
        let may_mint = self.located.store.is_some() && !request.use_kubeconfig && !is_explicit(&request.kube);
        if request.admin.is_some() {
            return self.mint("--admin asks for it").await;
        }
        if !may_mint {
            return self.existing_credentials().await;
        }
        let Some(context) = self.context(self.located.kubeconfig.as_ref().map_err(Fault::clone)?) else {
            return if Client::in_pod() {
                self.existing_credentials().await
            } else {
                self.mint("kubectl has no context for it").await
            };
        };
        // Exported kOps contexts go stale: their credentials expire, or their address dies. A server that
        // denies a request or is busy shows neither, and must not turn its caller into an administrator.
        let stale = match self.existing_credentials().await {
            Err(fault) if !matches!(fault.kind, FaultKind::Credentials | FaultKind::Transient) => {
                return Err(fault);
            }
            client => match usable(client).await {
                Ok(client) => return Ok(client),
                Err(fault) => fault,
            },
        };
        let minted = self.mint(&format!("context {context} does not work: {}", stale.cause)).await;
        usable(minted).await.map_err(|fault| match fault.cause == stale.cause {
            true => stale,
            false => Fault {
                cause: format!("{}; with a minted certificate instead, {fault}", stale.cause),
                ..stale
            },
        })
    }

    /// The context that flags ask for, or that is the cluster's own.
    fn context<'a>(&'a self, config: &'a Kubeconfig) -> Option<&'a str> {
        let (name, flags) = (self.located.name.as_str(), &self.located.request.kube);
        let is_ours = |current: &&str| {
            self.located.named_by_context || is_explicit(flags) || config.cluster_of(current) == Some(name)
        };
        let named = || config.contexts().into_iter().find(|context| *context == name);
        flags.context.as_deref().or_else(named).or_else(|| config.current_context().filter(is_ours))
    }

    /// A client from the kubeconfig, the flags or the service account.
    pub(crate) async fn existing_credentials(&self) -> Result<Client, Fault> {
        let (name, request) = (&self.located.name, &self.located.request);
        let config = self.located.kubeconfig.as_ref().map_err(Fault::clone)?;
        let flags = Overrides {
            server: request.kube.server.clone().or(request.api_server.clone()),
            ..request.kube.clone()
        };
        let client = match self.context(config) {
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
        self.refuse_placeholder(client).await
    }

    async fn mint(&self, because: &str) -> Result<Client, Fault> {
        let (name, request) = (&self.located.name, &self.located.request);
        let no_store =
            || Fault::new(FaultKind::Rejected, "mint a certificate", "there is no state store; pass --state");
        let store: &Store = self.store().await?.ok_or_else(no_store)?;
        let specs = self.specs().await?;
        let spec = &specs.cluster.spec;
        let balancer = spec.api.load_balancer.as_ref();
        let class = balancer.and_then(|balancer| balancer.class.as_deref());
        let own_certificate =
            balancer.is_some_and(|b| b.ssl_certificate.as_ref().is_some_and(|arn| !arn.is_empty()));
        let find_server = async {
            if let Some(server) = &request.api_server {
                return Ok(if server.contains("://") { server.clone() } else { format!("https://{server}") });
            }
            let mut host = None;
            if !request.no_cloud && matches!(class, Some("Network" | "Classic")) {
                host = self.aws().await?.api_load_balancer(class == Some("Classic")).await?;
            }
            let public = spec.master_public_name.clone().filter(|name| !name.is_empty());
            Ok(format!("https://{}", host.or(public).unwrap_or_else(|| format!("api.{name}"))))
        };
        let (ca, mut server) = futures::try_join!(store.ca(&specs.cluster), find_server)?;
        // With the user's own certificate on 443, a network load balancer passes client certificates on 8443.
        if own_certificate
            && class == Some("Network")
            && endpoint(&server).is_some_and(|(_, port)| port.is_none())
        {
            server = format!("{}:8443", server.trim_end_matches('/'));
        }
        (request.note)(&format!(
            "Using an admin certificate for {name}, minted in memory from the state store's CA: {because}"
        ));
        let minting = Minting {
            server,
            tls_server_name: format!("api.internal.{name}"),
            trusted_pem: (!own_certificate || class == Some("Network")).then_some(ca.trusted_pem),
            ca_certificate_pem: ca.certificate_pem,
            ca_key_pem: ca.key_pem,
            lifetime: request.admin.filter(|lifetime| !lifetime.is_zero()).unwrap_or(CERTIFICATE_LIFETIME),
        };
        self.refuse_placeholder(Client::minted(minting, &request.kube).await?).await
    }

    /// Nothing listens on the placeholder, so a request would only wait for its deadline. A name that
    /// does not resolve here is left to the request, since a proxy may resolve it.
    async fn refuse_placeholder(&self, client: Client) -> Result<Client, Fault> {
        let Some(placeholder) = placeholder_behind(client.server()).await else { return Ok(client) };
        _ = self.placeholder.set(placeholder);
        let cause = format!("its name still resolves to kOps' placeholder {placeholder}");
        Err(Fault::new(FaultKind::Transient, format!("reach {}", client.server()), cause))
    }
}

async fn placeholder_behind(url: &str) -> Option<IpAddr> {
    let (host, _) = endpoint(url)?;
    let lookup = tokio::time::timeout(LOOKUP_TIMEOUT, tokio::net::lookup_host((host.as_str(), 443))).await;
    lookup.ok()?.ok()?.map(|address| address.ip()).find(is_dns_placeholder)
}

fn endpoint(url: &str) -> Option<(String, Option<u16>)> {
    let url: http::Uri = url.parse().ok()?;
    Some((url.host()?.trim_matches(['[', ']']).to_owned(), url.port_u16()))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An address literal is only parsed, so nothing is looked up or contacted.
    #[tokio::test]
    async fn the_placeholder_is_recognised_in_both_address_families() {
        assert_eq!(placeholder_behind("https://203.0.113.123").await, "203.0.113.123".parse().ok());
        assert_eq!(
            placeholder_behind("https://[fd00:dead:add::]:8443/").await,
            "fd00:dead:add::".parse().ok()
        );
        assert_eq!(placeholder_behind("https://127.0.0.1:6443").await, None);
    }
}
