//! Works out which cluster and which state store are meant, from flags, the environment and local files.

use std::{collections::BTreeMap, env, path::PathBuf, sync::Arc, time::Duration};

use kops_kube::{Kubeconfig, Overrides, ProbeHistory};
use kops_model::{Fault, FaultKind, variable, yaml};

/// What the command line says about the cluster.
#[derive(Clone)]
pub struct Request {
    /// `--name`.
    pub name: Option<String>,
    /// The positional name.
    pub argument: Option<String>,
    /// `--state`.
    pub state: Option<String>,
    /// `--config`.
    pub settings: Option<PathBuf>,
    /// kubectl's flags.
    pub kube: Overrides,
    /// `--use-kubeconfig`: never mint a certificate.
    pub use_kubeconfig: bool,
    /// `--admin`: always mint a certificate, with this lifetime.
    pub admin: Option<Duration>,
    /// `--api-server`.
    pub api_server: Option<String>,
    /// Leave the cloud alone, and the state store too unless `--state` names it.
    pub no_cloud: bool,
    /// Tells the user about a choice that was made for them.
    pub note: Arc<dyn Fn(&str) + Send + Sync>,
}

/// A cluster whose name and store are known, and to which no request has been made.
#[derive(Clone)]
pub struct Located {
    /// Its name.
    pub name: String,
    /// Its state store's URL.
    pub store: Option<String>,
    pub(crate) request: Request,
    /// A broken kubeconfig matters only if it turns out to be needed.
    pub(crate) kubeconfig: Result<Kubeconfig, Fault>,
    pub(crate) named_by_context: bool,
    /// Kept here so that it outlives a connection that is opened again after an outage.
    pub(crate) probes: ProbeHistory,
}

impl Located {
    /// The same cluster, with the kubeconfig as it is now: one may be exported while a command waits.
    /// Where a context named the cluster the old one stays, since the current context may have moved on.
    pub fn refreshed(&self) -> Self {
        let kubeconfig = if self.named_by_context {
            self.kubeconfig.clone()
        } else {
            Kubeconfig::load(&self.request.kube)
        };
        Self { kubeconfig, ..self.clone() }
    }
}

impl Request {
    /// Resolves name and store in kOps' order. Fails if there is no name, or two that differ.
    pub fn locate(self) -> Result<Located, Fault> {
        let refuse = |cause: String| Fault::new(FaultKind::Rejected, "tell which cluster is meant", cause);
        let kubeconfig = Kubeconfig::load(&self.kube);
        let flag = self.name.clone().filter(|name| !name.is_empty());
        let source = if flag.is_some() { "--name" } else { "KOPS_CLUSTER_NAME" };
        let given = match (flag.or_else(|| variable::text("KOPS_CLUSTER_NAME")), &self.argument) {
            (Some(name), Some(argument)) if name != *argument => {
                return Err(refuse(format!("{source} says {name:?} and the argument says {argument:?}")));
            }
            (name, argument) => name.or_else(|| argument.clone()),
        };
        let named_by_context = given.is_none();
        let name = match given {
            Some(name) => name,
            None => {
                let config = kubeconfig.as_ref().map_err(Fault::clone)?;
                let context = self.kube.context.as_deref().or(config.current_context());
                let name = self.kube.cluster.as_deref().or_else(|| config.cluster_of(context?)).ok_or_else(|| {
                    refuse(match &self.kube.context {
                        Some(context) => config.no_such_context(context),
                        None => "--name is required: KOPS_CLUSTER_NAME is unset and kubectl has no current context".into(),
                    })
                })?;
                (self.note)(&format!("Using cluster from kubectl context: {name}"));
                name.to_owned()
            }
        };
        tracing::info!("Cluster: {name}");
        let store = self.store()?;
        Ok(Located {
            name,
            store,
            request: self,
            kubeconfig,
            named_by_context,
            probes: ProbeHistory::default(),
        })
    }

    /// The state store's URL, if anything names one.
    pub fn store(&self) -> Result<Option<String>, Fault> {
        match self.state.clone().filter(|url| !url.is_empty()) {
            None if !self.no_cloud => variable::text("KOPS_STATE_STORE")
                .map_or_else(|| self.store_in_settings(), |url| Ok(Some(url))),
            given => Ok(given),
        }
    }

    /// kOps only warns about a settings file that it cannot read, and then stops for want of a store.
    /// We could go on without one, and would then ignore the specs' limits, so it is an error.
    fn store_in_settings(&self) -> Result<Option<String>, Fault> {
        let defaults =
            env::home_dir().into_iter().flat_map(|home| [home.join(".kops.yaml"), home.join(".kops/config")]);
        let Some(path) = self.settings.clone().or_else(|| defaults.into_iter().find(|path| path.exists()))
        else {
            return Ok(None);
        };
        let refuse = |cause: String| {
            Fault::new(FaultKind::Rejected, format!("read the settings file {}", path.display()), cause)
        };
        let bytes = std::fs::read(&path).map_err(|error| refuse(error.to_string()))?;
        let settings: Option<BTreeMap<String, serde_json::Value>> =
            yaml::parse(&bytes).map_err(|error| refuse(error.to_string()))?;
        match settings.into_iter().flatten().find(|(key, _)| key.eq_ignore_ascii_case("kops_state_store")) {
            None | Some((_, serde_json::Value::Null)) => Ok(None),
            Some((_, serde_json::Value::String(url))) => Ok(Some(url).filter(|url| !url.is_empty())),
            Some((key, _)) => Err(refuse(format!("{key} is not a URL"))),
        }
    }
}
