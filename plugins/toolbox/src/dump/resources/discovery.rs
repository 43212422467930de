//! Finds the resources that the API can list.

use kops_kube::Client;
use kops_model::{Fault, FaultKind};
use serde_json::Value;

use crate::json::{elements, text};

/// The resources that kOps does not dump either.
const EXCLUDED: [&str; 4] =
    ["componentstatuses", "podtemplates", "replicationcontrollers", "apps.controllerrevisions"];

pub(super) struct Group {
    /// Empty for the core group.
    name: String,
    /// Such as `apps/v1`, the preferred one first.
    versions: Vec<String>,
}

#[derive(Default)]
pub(super) struct Resource {
    /// As in kOps' file names: `pods`, `apps.deployments`.
    pub(super) qualified: String,
    pub(super) api_version: String,
    pub(super) kind: String,
    pub(super) namespaced: bool,
    /// Where it is listed across namespaces.
    pub(super) path: String,
}

async fn read(client: &Client, path: &str) -> Result<Value, Fault> {
    let absent = || Fault::new(FaultKind::NotFound, format!("read {path}"), "the API does not serve it");
    client.get_json(path).await?.ok_or_else(absent)
}

/// Every group, the core one first.
pub(super) async fn groups(client: &Client) -> Result<Vec<Group>, Fault> {
    let mut groups = vec![Group { name: String::new(), versions: vec!["v1".into()] }];
    for group in elements(&read(client, "/apis").await?["groups"]) {
        let mut versions: Vec<_> =
            elements(&group["versions"]).map(|version| text(version, "/groupVersion").to_owned()).collect();
        versions.sort_by_key(|version| version != text(group, "/preferredVersion/groupVersion"));
        groups.push(Group { name: text(group, "/name").into(), versions });
    }
    Ok(groups)
}

impl Group {
    /// Its name in the index. The underscore keeps it apart from any namespace.
    pub(super) fn index_name(&self) -> String {
        format!("{}_api", if self.name.is_empty() { "core" } else { &self.name })
    }

    /// Each resource in the first version that has it, since a custom one may be absent from the
    /// group's preferred version. Also the first fault, if a version could not be read.
    pub(super) async fn resources(&self, client: &Client) -> (Vec<Resource>, Option<Fault>) {
        let (mut resources, mut first_fault) = (Vec::<Resource>::new(), None);
        let (root, dot) = if self.name.is_empty() { ("api", "") } else { ("apis", ".") };
        for version in &self.versions {
            let path = format!("/{root}/{version}");
            let listing = read(client, &path).await.unwrap_or_else(|fault| {
                first_fault.get_or_insert(fault);
                Value::Null
            });
            for entry in elements(&listing["resources"]) {
                let plural = text(entry, "/name");
                let qualified = format!("{}{dot}{plural}", self.name);
                if elements(&entry["verbs"]).any(|verb| verb == "list")
                    && !plural.contains('/')
                    && !EXCLUDED.contains(&&*qualified)
                    && resources.iter().all(|known| known.qualified != qualified)
                {
                    resources.push(Resource {
                        qualified,
                        api_version: version.clone(),
                        kind: text(entry, "/kind").into(),
                        namespaced: entry["namespaced"] == true,
                        path: format!("{path}/{plural}"),
                    });
                }
            }
        }
        (resources, first_fault)
    }
}
