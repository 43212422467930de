//! Works out which cluster and which state store are meant, from flags, the environment and local files.

use std::{collections::BTreeMap, env, path::PathBuf, sync::Arc, time::Duration};

use kops_kube::{Kubeconfig, Overrides, ProbeHistory};
use kops_model::{Fault, FaultKind, variable, yaml};

/// What the command line says about the cluster.
#[derive(Clone)]
pub struct Request {
    /// `--name`.
    pub name: Option<String>,
    /// The cluster's name, if it was given as a positional argument.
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
    /// Make no request to the cloud, and none to the state store unless `--state` names it.
    pub no_cloud: bool,
    /// Prints a notice of a choice that was made for the user, such as which credentials are used.
    pub note: Arc<dyn Fn(&str) + Send + Sync>,
}

/// A cluster's name and state store, as resolved from local sources without any network request.
#[derive(Clone)]
pub struct Located {
    /// The name under which the state store and the cloud's tags know the cluster.
    pub name: String,
    /// The state store's URL. A cluster can be read without one, from its tags and labels.
    pub store: Option<String>,
    pub(crate) request: Request,
    /// A broken kubeconfig matters only if it turns out to be needed.
    pub(crate) kubeconfig: Result<Kubeconfig, Fault>,
    /// Whether the name came from the kubeconfig, because no flag or variable gave one.
    pub(crate) named_by_context: bool,
    /// Kept here so that it outlives a connection that is opened again after an outage.
    pub(crate) probes: ProbeHistory,
}

impl Located {
    /// The same cluster with the kubeconfig read again, since the user may export one while a command waits.
    /// If the name came from the kubeconfig, it is not read again: its current context may now point to
    /// another cluster.
    pub fn refreshed(&self) -> Self {
        let kubeconfig = if self.named_by_context {
            self.kubeconfig.clone()
        } else {
            Kubeconfig::load(&self.request.kube)
        };
        Self { kubeconfig, ..self.clone() }
    }

    /// The same cluster, reached as `kops update cluster` reaches it: only through the context of its name.
    pub fn as_kops_sees_it(&self) -> Self {
        let kubeconfig = self.request.kube.kubeconfig.clone();
        let kube = Overrides { kubeconfig, context: Some(self.name.clone()), ..Overrides::default() };
        Self {
            request: Request { kube, admin: None, api_server: None, ..self.request.clone() },
            ..self.clone()
        }
    }
}

impl Request {
    /// Resolves name and store in kOps' order. Fails if there is no name, or two that differ.
    pub fn locate(self) -> Result<Located, Fault> {
        let kubeconfig = Kubeconfig::load(&self.kube);
        let explicit_name = self.explicit_name()?;
        let named_by_context = explicit_name.is_none();
        let name = match explicit_name {
            Some(name) => name,
            None => self.name_from_kubeconfig(kubeconfig.as_ref().map_err(Fault::clone)?)?,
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

    /// The name from `--name`, `KOPS_CLUSTER_NAME` or the positional argument.
    fn explicit_name(&self) -> Result<Option<String>, Fault> {
        let (source, name) = match &self.name {
            Some(name) if !name.is_empty() => ("--name", Some(name.clone())),
            _ => ("KOPS_CLUSTER_NAME", variable::text("KOPS_CLUSTER_NAME")),
        };
        if let (Some(name), Some(argument)) = (&name, &self.argument)
            && name != argument
        {
            return Err(name_fault(format!("{source} says {name:?} and the argument says {argument:?}")));
        }
        Ok(name.or_else(|| self.argument.clone()))
    }

    fn name_from_kubeconfig(&self, config: &Kubeconfig) -> Result<String, Fault> {
        let context = self.kube.context.as_deref().or(config.current_context());
        let Some(name) = self.kube.cluster.as_deref().or_else(|| config.cluster_of(context?)) else {
            return Err(name_fault(match &self.kube.context {
                Some(context) => config.no_such_context(context),
                None => {
                    "--name is required: KOPS_CLUSTER_NAME is unset and kubectl has no current context".into()
                }
            }));
        };
        (self.note)(&format!("Using cluster from kubectl context: {name}"));
        Ok(name.to_owned())
    }

    /// The state store's URL from `--state`, else `KOPS_STATE_STORE`, else kOps' settings file.
    pub fn store(&self) -> Result<Option<String>, Fault> {
        if let Some(url) = self.state.as_ref().filter(|url| !url.is_empty()) {
            return Ok(Some(url.clone()));
        }
        if self.no_cloud {
            return Ok(None);
        }
        match variable::text("KOPS_STATE_STORE") {
            Some(url) => Ok(Some(url)),
            None => self.store_in_settings(),
        }
    }

    /// An unreadable settings file is an error. kOps only warns, but it then stops because it has no store.
    /// We would carry on without a store, and so ignore the limits in the specs.
    fn store_in_settings(&self) -> Result<Option<String>, Fault> {
        let defaults =
            env::home_dir().into_iter().flat_map(|home| [home.join(".kops.yaml"), home.join(".kops/config")]);
        let Some(path) = self.settings.clone().or_else(|| defaults.into_iter().find(|path| path.exists()))
        else {
            return Ok(None);
        };
        let read_fault = |cause: String| {
            Fault::new(FaultKind::Rejected, format!("read the settings file {}", path.display()), cause)
        };
        let bytes = std::fs::read(&path).map_err(|error| read_fault(error.to_string()))?;
        let settings: Option<BTreeMap<String, serde_json::Value>> =
            yaml::parse(&bytes).map_err(|error| read_fault(error.to_string()))?;
        match settings.into_iter().flatten().find(|(key, _)| key.eq_ignore_ascii_case("kops_state_store")) {
            None | Some((_, serde_json::Value::Null)) => Ok(None),
            Some((_, serde_json::Value::String(url))) => Ok(Some(url).filter(|url| !url.is_empty())),
            Some((key, _)) => Err(read_fault(format!("{key} is not a URL"))),
        }
    }
}

fn name_fault(cause: String) -> Fault {
    Fault::new(FaultKind::Rejected, "tell which cluster is meant", cause)
}
