//! The flags that say which cluster is meant and how to reach it.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use clap::Args;
use kops_cluster::{Located, Request};
use kops_kube::Overrides;
pub use kops_model::duration::parse as duration;

pub use crate::waits::WaitFlags;
use crate::{Complete, Error, Exit, klog::KlogFlags, terminal};

/// Reads a boolean as Go does.
pub fn boolean(text: &str) -> Result<bool, String> {
    match text {
        "1" | "t" | "T" | "true" | "TRUE" | "True" => Ok(true),
        "0" | "f" | "F" | "false" | "FALSE" | "False" => Ok(false),
        _ => Err("write true or false".into()),
    }
}

/// kubectl also takes a bare number of seconds.
fn request_timeout(text: &str) -> Result<Duration, String> {
    text.parse::<u32>().map_or_else(|_| duration(text), |seconds| Ok(Duration::from_secs(seconds.into())))
}

/// Refuses a value that looks like a cluster's name. A user who mistakes `-n` for `--name` would otherwise
/// act on the current context's cluster.
fn namespace(text: &str) -> Result<String, &'static str> {
    if text.contains('.') {
        Err("it is not a namespace; to name the cluster, use --name")
    } else {
        Ok(text.into())
    }
}

/// The flags of every command that reaches a cluster.
#[derive(Debug, Clone, Args)]
#[command(next_help_heading = "Cluster", about = None, long_about = None)]
pub struct ClusterFlags {
    /// The cluster's name [default: --name, $KOPS_CLUSTER_NAME, or that of kubectl's context]
    #[arg(value_name = "NAME", add = Complete::Clusters, help_heading = None)]
    argument: Option<String>,
    /// The cluster's name
    #[arg(long, value_name = "NAME", add = Complete::Clusters)]
    name: Option<String>,
    /// The state store, such as s3://bucket [default: $KOPS_STATE_STORE]
    #[arg(long, value_name = "URL")]
    state: Option<String>,
    /// kOps' settings file [default: ~/.kops.yaml or ~/.kops/config]
    #[arg(long, value_name = "FILE", add = Complete::Paths)]
    config: Option<PathBuf>,
    /// The Kubernetes API's address, in place of the one found
    #[arg(long, value_name = "URL")]
    api_server: Option<String>,
    /// Use kubectl's credentials only, and never mint a certificate from the store's CA
    #[arg(long)]
    use_kubeconfig: bool,
    /// Always mint a certificate from the store's CA, with this lifetime (18h if left out)
    #[arg(long, value_name = "DURATION", value_parser = duration, num_args = 0..=1, default_missing_value = "18h",
          conflicts_with_all = ["context", "user", "token", "client_certificate"])]
    admin: Option<Duration>,
    /// The log level: 1 shows what was chosen, and 2 each request
    #[arg(short, long = "v", value_name = "LEVEL", default_value_t = 0, hide_default_value = true)]
    pub verbosity: u8,
    #[command(flatten)]
    kubectl: KubectlFlags,
    #[command(flatten)]
    klog: KlogFlags,
}

#[derive(Debug, Clone, Args)]
#[command(next_help_heading = "As in kubectl")]
struct KubectlFlags {
    /// The kubeconfig file
    #[arg(long, value_name = "FILE", add = Complete::Paths)]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig context
    #[arg(long, value_name = "NAME", add = Complete::Contexts)]
    context: Option<String>,
    /// The kubeconfig's cluster entry, which is not the kOps cluster
    #[arg(long, value_name = "NAME", hide_short_help = true)]
    cluster: Option<String>,
    /// The kubeconfig's user entry
    #[arg(long, value_name = "NAME", hide_short_help = true)]
    user: Option<String>,
    /// The API's address
    #[arg(short, long, value_name = "URL", hide_short_help = true)]
    server: Option<String>,
    /// A bearer token
    #[arg(long, hide_short_help = true)]
    token: Option<String>,
    /// The user to impersonate
    #[arg(long = "as", value_name = "USER", hide_short_help = true)]
    impersonate: Option<String>,
    /// A group to impersonate; repeatable
    #[arg(long = "as-group", value_name = "GROUP", hide_short_help = true)]
    impersonate_groups: Vec<String>,
    /// The UID to impersonate
    #[arg(long = "as-uid", value_name = "UID", hide_short_help = true)]
    impersonate_uid: Option<String>,
    /// How long one request may go without progress [default: 10s]
    #[arg(long, value_name = "DURATION", value_parser = request_timeout, hide_short_help = true)]
    request_timeout: Option<Duration>,
    /// The CA certificate to trust
    #[arg(long, value_name = "FILE", add = Complete::Paths, hide_short_help = true)]
    certificate_authority: Option<PathBuf>,
    /// A client certificate
    #[arg(long, value_name = "FILE", add = Complete::Paths, hide_short_help = true)]
    client_certificate: Option<PathBuf>,
    /// The client certificate's key
    #[arg(long, value_name = "FILE", add = Complete::Paths, hide_short_help = true)]
    client_key: Option<PathBuf>,
    /// The name to expect in the server's certificate
    #[arg(long, value_name = "NAME", hide_short_help = true)]
    tls_server_name: Option<String>,
    /// Trust any server certificate
    #[arg(long, hide_short_help = true)]
    insecure_skip_tls_verify: bool,
    /// Wrappers pass it to every kubectl command. As for `kubectl get nodes`, it narrows nothing.
    #[arg(short, long, hide = true, value_parser = namespace)]
    namespace: Option<String>,
}

impl ClusterFlags {
    /// The name on the command line, if there is one.
    pub fn given_name(&self) -> Option<&str> {
        self.name.as_deref().or(self.argument.as_deref())
    }

    /// The value of `--kubeconfig`.
    pub fn kubeconfig(&self) -> Option<&Path> {
        self.kubectl.kubeconfig.as_deref().filter(|path| !path.as_os_str().is_empty())
    }

    /// The value of `--config`.
    pub fn settings_file(&self) -> Option<&Path> {
        self.config.as_deref()
    }

    /// Works out which cluster is meant. With `no_cloud`, only `--state` names a store.
    pub fn locate(&self, no_cloud: bool) -> Result<Arc<Located>, Error> {
        Ok(Arc::new(self.request(no_cloud)?.locate()?))
    }

    /// Whether a flag, the environment or the settings file names a state store.
    pub fn has_store(&self) -> Result<bool, Error> {
        Ok(self.request(false)?.store()?.is_some())
    }

    fn request(&self, no_cloud: bool) -> Result<Request, Error> {
        if self.use_kubeconfig && self.admin.is_some() {
            return Err(Error::new(
                Exit::Unknown,
                "--admin mints a certificate, which --use-kubeconfig forbids",
            ));
        }
        self.klog.warn();
        if self.kubectl.namespace.is_some() {
            terminal::say_once("Warning: --namespace changes nothing; this command covers the whole cluster");
        }
        let Self { argument, name, state, config, api_server, use_kubeconfig, admin, kubectl, .. } =
            self.clone();
        let kube = Overrides {
            kubeconfig: kubectl.kubeconfig.filter(|path| !path.as_os_str().is_empty()),
            context: kubectl.context.filter(|context| !context.is_empty()),
            cluster: kubectl.cluster,
            user: kubectl.user,
            server: kubectl.server,
            token: kubectl.token,
            impersonate: kubectl.impersonate,
            impersonate_uid: kubectl.impersonate_uid,
            impersonate_groups: kubectl.impersonate_groups,
            tls_server_name: kubectl.tls_server_name,
            certificate_authority: kubectl.certificate_authority,
            client_certificate: kubectl.client_certificate,
            client_key: kubectl.client_key,
            insecure_skip_tls_verify: kubectl.insecure_skip_tls_verify,
            request_timeout: kubectl.request_timeout,
        };
        Ok(Request {
            name,
            argument,
            state,
            settings: config,
            kube,
            use_kubeconfig,
            admin,
            api_server: api_server.filter(|url| !url.is_empty()),
            no_cloud,
            note: Arc::new(terminal::say_once),
        })
    }
}
