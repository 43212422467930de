//! The client, and the three ways to make one: from a kubeconfig, a service account or the cluster's CA.

use std::{fmt::Display, path::Path, sync::Arc, time::Duration};

use base64::{Engine, engine::general_purpose::STANDARD};
use futures::future::BoxFuture;
use kops_model::{Contact, Fault, FaultKind, variable};
use kube::config::{AuthInfo, Cluster};
use tokio::sync::Mutex;

use crate::{
    connect::LastContact,
    error::RequestError,
    kubeconfig::Kubeconfig,
    mint::Minting,
    overrides::Overrides,
    probe_history::ProbeHistory,
    request::{BuildResult, Request},
    session::Session,
    wire::Interner,
};

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const DEFAULT_IDLE_TIMEOUT: Duration = Duration::from_secs(10);

/// A connection to one cluster's API. Clones share credentials and connections.
#[derive(Clone)]
pub struct Client {
    shared: Arc<Shared>,
    pub(crate) probe_history: ProbeHistory,
}

struct Shared {
    server: String,
    idle_timeout: Duration,
    session: Mutex<Session>,
    interner: Interner,
    contact: LastContact,
}

impl Client {
    /// A client for `context`, else for `--context`, else for the current context.
    ///
    /// Fails if an entry is missing or the credentials are unusable or expired.
    pub async fn from_kubeconfig(
        kubeconfig: &Kubeconfig,
        context: Option<&str>,
        overrides: &Overrides,
    ) -> Result<Self, Fault> {
        let (cluster, user) = kubeconfig.select(context, overrides)?;
        Self::new(cluster, user, None, overrides).await
    }

    /// Whether we run in a pod that has a service account.
    pub fn in_pod() -> bool {
        service_address().is_some() && Path::new(SERVICE_ACCOUNT).join("token").is_file()
    }

    /// A client with the pod's service account. Fails outside a pod.
    pub async fn from_service_account(overrides: &Overrides) -> Result<Self, Fault> {
        let server = service_address().ok_or_else(|| {
            let cause = "KUBERNETES_SERVICE_HOST and KUBERNETES_SERVICE_PORT are not set";
            Fault::new(FaultKind::Credentials, "use the pod's service account", cause)
        })?;
        let certificate_authority = Some(format!("{SERVICE_ACCOUNT}/ca.crt"));
        let cluster = Cluster { server: Some(server), certificate_authority, ..Default::default() };
        let user = AuthInfo { token_file: Some(format!("{SERVICE_ACCOUNT}/token")), ..Default::default() };
        Self::new(cluster, user, None, overrides).await
    }

    /// A client that signs and renews its own administrator certificate. Fails if the CA is unusable.
    ///
    /// It uses the proxy of a kubeconfig entry for the same cluster, else that of the environment.
    pub async fn minted(minting: Minting, overrides: &Overrides) -> Result<Self, Fault> {
        // Minting is the fallback for a kubeconfig that does not work, so a broken one is ignored.
        let kubeconfig = Kubeconfig::load(overrides).unwrap_or_default();
        let name = minting.tls_server_name.trim_start_matches("api.internal.");
        let cluster = Cluster {
            server: Some(minting.server.clone()),
            tls_server_name: Some(minting.tls_server_name.clone()).filter(|name| !name.is_empty()),
            certificate_authority_data: minting.trusted_pem.as_ref().map(|pem| STANDARD.encode(pem)),
            proxy_url: kubeconfig.proxy_for(name, &minting.server),
            ..Default::default()
        };
        Self::new(cluster, AuthInfo::default(), Some(minting), overrides).await
    }

    fn new(
        cluster: Cluster,
        user: AuthInfo,
        minting: Option<Minting>,
        flags: &Overrides,
    ) -> BoxFuture<'_, Result<Self, Fault>> {
        Box::pin(async move {
            let config = flags.configure(cluster, user)?;
            let server = config.cluster_url.to_string().trim_end_matches('/').to_owned();
            let proxy = config.proxy_url.as_ref().map(|proxy| format!(", through the proxy {proxy}"));
            tracing::info!("Kubernetes API: {server}{}", proxy.unwrap_or_default());
            let mut session = Session::new(config, minting);
            // Unusable credentials are reported now, not at the first request.
            session.transport().await?;
            let idle_timeout =
                flags.request_timeout.filter(|timeout| !timeout.is_zero()).unwrap_or(DEFAULT_IDLE_TIMEOUT);
            let (contact, interner) = (session.contact.clone(), Interner::default());
            let shared = Shared { server, idle_timeout, session: session.into(), interner, contact };
            Ok(Self { shared: Arc::new(shared), probe_history: ProbeHistory::default() })
        })
    }

    /// The API's URL, without a trailing slash.
    pub fn server(&self) -> &str {
        &self.shared.server
    }

    /// How the latest attempt to connect ended. `None` before the first, and through a proxy.
    pub fn contact(&self) -> Option<Contact> {
        *self.shared.contact.lock()
    }

    /// Checks with one request that the API answers and accepts our credentials.
    pub async fn ping(&self) -> Result<(), Fault> {
        Ok(self.get_discovery().await?)
    }

    /// Sends one request, and returns its fault if that shows the address or the credentials to be
    /// useless: nothing answers, or the server does not know who we are. A busy server does not show
    /// that, and neither does one that knows us and denies the request.
    pub async fn why_unusable(&self) -> Option<Fault> {
        let RequestError { fault, response } = self.get_discovery().await.err()?;
        let Some(response) = response else { return Some(fault) };
        // With anonymous auth on, a caller without credentials gets 403 in place of 401. So does one
        // whose certificate is dropped by a load balancer that terminates TLS.
        let is_anonymous = self.session().lock().await.is_anonymous() || response.is_for_anonymous();
        (response.code == 401 || response.code == 403 && is_anonymous).then_some(fault)
    }

    /// Unlike `/version`, discovery is closed to anonymous callers.
    async fn get_discovery(&self) -> Result<(), RequestError> {
        let request = self.get_request("reach the Kubernetes API", "/api");
        self.send(&request).await?.bytes().await.map(drop)
    }

    /// How long a request may go without receiving anything.
    pub(crate) fn idle_timeout(&self) -> Duration {
        self.shared.idle_timeout
    }

    pub(crate) fn session(&self) -> &Mutex<Session> {
        &self.shared.session
    }

    pub(crate) fn interner(&self) -> &Interner {
        &self.shared.interner
    }

    /// A GET of `path`. `step` is worded to follow "could not".
    pub(crate) fn get_request(&self, step: impl Display, path: impl Into<String>) -> Request {
        Request::get(format!("{step} at {}", self.server()), path.into())
    }

    /// The request that `build` makes with one of kube's request builders. Fails for an invalid name.
    pub(crate) fn build_request(
        &self,
        step: impl Display,
        build: impl FnOnce() -> BuildResult,
    ) -> Result<Request, Fault> {
        let step = format!("{step} at {}", self.server());
        match build() {
            Ok(request) => Ok(Request::from_http(step, request)),
            Err(error) => Err(Fault::caused_by(FaultKind::Rejected, step, &error)),
        }
    }

    /// Makes later requests resolve the server's name again and open new connections.
    pub(crate) fn drop_connections(&self) {
        if let Ok(mut session) = self.session().try_lock() {
            session.disconnect();
        }
    }
}

fn service_address() -> Option<String> {
    let (host, port) =
        (variable::text("KUBERNETES_SERVICE_HOST")?, variable::text("KUBERNETES_SERVICE_PORT")?);
    Some(if host.contains(':') {
        format!("https://[{host}]:{port}")
    } else {
        format!("https://{host}:{port}")
    })
}
