//! Names from the kubeconfig, the state store and the cluster, for completion. Any failure gives none.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use kops_cluster::{Connection, Request};
use kops_kube::{Kubeconfig, Overrides};

use super::source::Complete;

/// Short, because someone is waiting at a prompt.
const TIMEOUT: Duration = Duration::from_secs(2);

/// The values on the command line so far.
#[derive(Default)]
pub(super) struct Given<'a> {
    /// The last value of each flag, by the flag's id.
    pub(super) flags: BTreeMap<&'a str, &'a str>,
    pub(super) argument: Option<&'a str>,
}

impl Given<'_> {
    /// The cluster that the shared flags name so far. The ids are the field names of `ClusterFlags`.
    fn request(&self) -> Request {
        let value = |id: &str| self.flags.get(id).map(|value| expand_home(value));
        Request {
            name: value("name"),
            argument: self.argument.map(expand_home),
            state: value("state"),
            settings: value("config").map(Into::into),
            kube: Overrides {
                kubeconfig: value("kubeconfig").map(Into::into),
                context: value("context"),
                ..Overrides::default()
            },
            // A key press must not mint an admin certificate.
            use_kubeconfig: true,
            admin: None,
            api_server: value("api_server"),
            no_cloud: false,
            note: Arc::new(|_| {}),
        }
    }
}

/// The shell has not expanded `~` yet.
fn expand_home(value: &str) -> String {
    match (value.strip_prefix("~/"), std::env::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest).display().to_string(),
        _ => value.to_owned(),
    }
}

/// The sorted names that `source` offers.
pub(super) fn look_up(source: Complete, given: &Given<'_>) -> Vec<String> {
    let Ok(runtime) = tokio::runtime::Builder::new_current_thread().enable_all().build() else {
        return Vec::new();
    };
    let names = Box::pin(read_names(source, given.request()));
    let found = runtime.block_on(async { tokio::time::timeout(TIMEOUT, names).await });
    runtime.shutdown_background();
    let Ok(Some(mut names)) = found else { return Vec::new() };
    names.sort();
    names
}

async fn read_names(source: Complete, request: Request) -> Option<Vec<String>> {
    let connect = |request: Request| Some(Connection::new(Arc::new(request.locate().ok()?)));
    match source {
        Complete::Clusters => {
            // Listing a store takes no cluster, so any name will do.
            let connection = connect(Request { name: Some("any".into()), argument: None, ..request })?;
            connection.store().await.ok()??.clusters().await.ok()
        }
        Complete::Contexts => {
            let kubeconfig = Kubeconfig::load(&request.kube).ok()?;
            Some(kubeconfig.contexts().into_iter().map(str::to_owned).collect())
        }
        Complete::Groups => {
            let connection = connect(request)?;
            let specs = connection.specs().await.ok()?;
            Some(specs.groups.iter().map(|group| group.name.to_string()).collect())
        }
        Complete::Nodes => {
            let connection = connect(request)?;
            let nodes = connection.client().await.ok()?.nodes().await.ok()?;
            Some(nodes.iter().map(|node| node.name.to_string()).collect())
        }
        Complete::Paths => None,
        Complete::Words(words) => Some(words.iter().map(ToString::to_string).collect()),
    }
}
