//! kubectl's flags, and how they turn a kubeconfig's cluster and user into the transport's settings.

use std::{
    net::IpAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use kops_model::{Fault, FaultKind};
use kube::config::{self, AuthInfo, Cluster, Context, NamedAuthInfo, NamedCluster, NamedContext};

use crate::connect::CONNECT_TIMEOUT;

/// kubectl's flags, which take precedence over the kubeconfig.
#[derive(Default, Clone, Debug)]
pub struct Overrides {
    /// `--kubeconfig`.
    pub kubeconfig: Option<PathBuf>,
    /// `--context`.
    pub context: Option<String>,
    /// `--cluster`, which names a kubeconfig entry.
    pub cluster: Option<String>,
    /// `--user`.
    pub user: Option<String>,
    /// `--server`.
    pub server: Option<String>,
    /// `--token`.
    pub token: Option<String>,
    /// `--as`.
    pub impersonate: Option<String>,
    /// `--as-uid`.
    pub impersonate_uid: Option<String>,
    /// `--tls-server-name`.
    pub tls_server_name: Option<String>,
    /// `--as-group`.
    pub impersonate_groups: Vec<String>,
    /// `--certificate-authority`.
    pub certificate_authority: Option<PathBuf>,
    /// `--client-certificate`.
    pub client_certificate: Option<PathBuf>,
    /// `--client-key`.
    pub client_key: Option<PathBuf>,
    /// `--insecure-skip-tls-verify`.
    pub insecure_skip_tls_verify: bool,
    /// `--request-timeout`: how long a request may go without progress. Zero means the default.
    pub request_timeout: Option<Duration>,
}

impl Overrides {
    fn apply(&self, cluster: &mut Cluster, user: &mut AuthInfo) {
        for (flag, setting) in [
            (&self.server, &mut cluster.server),
            (&self.tls_server_name, &mut cluster.tls_server_name),
            (&self.impersonate, &mut user.impersonate),
            (&self.impersonate_uid, &mut user.impersonate_uid),
        ] {
            if flag.is_some() {
                setting.clone_from(flag);
            }
        }
        if self.certificate_authority.is_some() || self.insecure_skip_tls_verify {
            cluster.certificate_authority = self.certificate_authority.as_deref().map(path_to_string);
            cluster.certificate_authority_data = None;
            cluster.insecure_skip_tls_verify = Some(self.insecure_skip_tls_verify);
        }
        if let Some(token) = &self.token {
            user.token = Some(token.as_str().into());
            (user.token_file, user.auth_provider, user.username, user.password) = (None, None, None, None);
        }
        if let Some(path) = &self.client_certificate {
            (user.client_certificate, user.client_certificate_data) = (Some(path_to_string(path)), None);
        }
        if let Some(path) = &self.client_key {
            (user.client_key, user.client_key_data) = (Some(path_to_string(path)), None);
        }
        if !self.impersonate_groups.is_empty() {
            user.impersonate_groups = Some(self.impersonate_groups.clone());
        }
    }

    /// The transport's settings for this cluster and user, with the flags applied.
    pub(crate) fn configure(&self, mut cluster: Cluster, mut user: AuthInfo) -> Result<kube::Config, Fault> {
        self.apply(&mut cluster, &mut user);
        if self.insecure_skip_tls_verify && self.certificate_authority.is_some() {
            return Err(setup_fault(
                "--certificate-authority and --insecure-skip-tls-verify exclude each other",
            ));
        }
        let server = cluster.server.take().ok_or_else(|| setup_fault("the cluster entry has no server"))?;
        cluster.server = Some(parse_url(&server, "https")?.to_string());
        let entry_proxy = cluster.proxy_url.clone();
        // `kube` takes a cluster and a user only as part of a whole kubeconfig.
        let mut config = kube::Config::try_from(config::Kubeconfig {
            clusters: vec![NamedCluster { cluster: Some(cluster), ..Default::default() }],
            auth_infos: vec![NamedAuthInfo { auth_info: Some(user), ..Default::default() }],
            contexts: vec![NamedContext {
                context: Some(Context { user: Some(String::new()), ..Default::default() }),
                ..Default::default()
            }],
            current_context: Some(String::new()),
            ..Default::default()
        })
        .map_err(|error| setup_fault(error.to_string()))?;

        // As in kubectl, the entry's proxy always applies. The environment's does not apply to loopback.
        let environment_proxy = if is_loopback(&config.cluster_url) {
            None
        } else {
            config.proxy_url.as_ref().map(http::Uri::to_string)
        };
        config.proxy_url =
            entry_proxy.or(environment_proxy).map(|proxy| parse_url(&proxy, "http")).transpose()?;
        if config.cluster_url.scheme_str() == Some("http") {
            // Credentials are never sent in the clear.
            let AuthInfo { impersonate, impersonate_uid, impersonate_groups, .. } = config.auth_info;
            config.auth_info =
                AuthInfo { impersonate, impersonate_uid, impersonate_groups, ..Default::default() };
            config.root_cert = Some(Vec::new());
        }
        // kube's own retries would repeat writes, and hide the 429 of an eviction.
        config.default_retry = false;
        config.connect_timeout = Some(CONNECT_TIMEOUT);
        Ok(config)
    }
}

/// The fault for flags or kubeconfig entries that no client can be made from.
pub(crate) fn setup_fault(cause: impl Into<String>) -> Fault {
    Fault::new(FaultKind::Rejected, "set up the Kubernetes client", cause)
}

fn is_loopback(url: &http::Uri) -> bool {
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

fn parse_url(text: &str, default_scheme: &str) -> Result<http::Uri, Fault> {
    let url = if text.contains("://") { text.to_owned() } else { format!("{default_scheme}://{text}") };
    url.parse().map_err(|error| setup_fault(format!("{text:?} is not a URL: {error}")))
}

fn path_to_string(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}
