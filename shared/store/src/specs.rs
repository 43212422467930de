//! Finds clusters in a store and reads their specs.

use futures::{StreamExt, TryStreamExt, join, stream};
use kops_model::{
    Fault, FaultKind, closest,
    spec::{Cluster, InstanceGroup, Specs},
};

use crate::{SpecFiles, Store};

const MAX_CONCURRENT_READS: usize = 32;

/// Whether `name` is of a kind that editors, file managers and people leave in folders.
fn has_stray_name(name: &str) -> bool {
    let endings = ["~", ".bak", ".orig", ".swp", ".tmp", ".md", ".txt", "$folder$"];
    name.starts_with(['.', '#']) || name == "README" || endings.iter().any(|ending| name.ends_with(ending))
}

impl Store {
    /// Reads a cluster and its instance groups. `NotFound` if it is absent or has no groups.
    pub async fn specs(&self, cluster: &str) -> Result<Specs, Fault> {
        Ok(self.specs_and_files(cluster).await?.0)
    }

    /// Like [`Store::specs`], with the files that they were read from.
    pub async fn specs_and_files(&self, cluster: &str) -> Result<(Specs, SpecFiles), Fault> {
        let step = format!("read the cluster {cluster:?}");
        if matches!(cluster, "" | ".") || cluster.contains(['/', '\\']) || cluster.contains("..") {
            return Err(Fault::new(
                FaultKind::Rejected,
                step,
                "a cluster's name cannot be empty or hold `/` or `..`",
            ));
        }
        let path = format!("{cluster}/config");
        let (config, groups) = join!(self.read(&path), self.read_groups(cluster));
        let Some(config) = config? else {
            return Err(Fault::new(FaultKind::NotFound, step, self.explain_not_found(cluster).await));
        };
        let parsed = Cluster::parse(&config, cluster).map_err(|error| self.invalid_file(&path, error))?;
        let groups = groups?;
        if groups.is_empty() {
            let cause = format!("no InstanceGroup objects found in {}/instancegroup", self.url_of(cluster));
            return Err(Fault::new(FaultKind::NotFound, step, cause));
        }
        let mut specs = Specs { cluster: parsed, groups: Vec::new() };
        let mut files = SpecFiles { cluster: config, groups: Vec::new() };
        for (mut group, bytes) in groups {
            group.labels.insert("kops.k8s.io/cluster".into(), cluster.into());
            files.groups.push((group.name.clone(), group.spec.role, bytes));
            specs.groups.push(group);
        }
        Ok((specs, files))
    }

    async fn read_groups(&self, cluster: &str) -> Result<Vec<(InstanceGroup, Vec<u8>)>, Fault> {
        let folder = &format!("{cluster}/instancegroup");
        let mut names = self.list(folder).await?;
        names.retain(|name| !name.ends_with('/'));
        let reads = Vec::from_iter(names.iter().map(|name| self.read_group(folder, name, &names)));
        let groups: Vec<_> = stream::iter(reads).buffered(MAX_CONCURRENT_READS).try_collect().await?;
        Ok(groups.into_iter().flatten().collect())
    }

    /// The group in the file `name`, one of `names`, and its text. `None` if the file is gone, or is a stray
    /// file or a copy. Any other file that cannot be used is a fault, since a group left out would go
    /// unchecked.
    async fn read_group(
        &self,
        folder: &str,
        name: &str,
        names: &[String],
    ) -> Result<Option<(InstanceGroup, Vec<u8>)>, Fault> {
        let path = format!("{folder}/{name}");
        let bytes = match self.read(&path).await {
            Ok(Some(bytes)) => bytes,
            Ok(None) => return Ok(None),
            Err(fault) if fault.kind == FaultKind::Denied && has_stray_name(name) => return Ok(None),
            Err(fault) => return Err(fault),
        };
        let is_copy_of = |other: &String| {
            other != name && name.contains(other) && InstanceGroup::parse(&bytes, other).is_ok()
        };
        match InstanceGroup::parse(&bytes, name) {
            Ok(group) => Ok(Some((group, bytes))),
            Err(error) if has_stray_name(name) || names.iter().any(is_copy_of) => {
                tracing::info!("Ignoring {}, which is no instance group: {error}", self.url_of(&path));
                Ok(None)
            }
            Err(error) => Err(self.invalid_file(&path, error)),
        }
    }

    async fn explain_not_found(&self, cluster: &str) -> String {
        let hint = match self.clusters().await {
            Ok(known) => match closest(cluster, known.iter().map(String::as_str)) {
                Some(name) => format!("did you mean {name:?}?"),
                None if known.is_empty() => {
                    "it holds no clusters, so check --state or KOPS_STATE_STORE".into()
                }
                None if known.len() <= 5 => format!("it holds {}", known.join(", ")),
                None => format!("it holds {} other clusters", known.len()),
            },
            Err(_) => "check the name and the state store".into(),
        };
        format!("Cluster.kops.k8s.io {cluster:?} not found in {}; {hint}", self.url())
    }

    /// The sorted names of the store's clusters: the folders with a `config` that we may read.
    pub async fn clusters(&self) -> Result<Vec<String>, Fault> {
        let children = self.list("").await?;
        let folders: Vec<_> =
            children.iter().filter_map(|name| name.strip_suffix('/')).map(str::to_owned).collect();
        let name_if_cluster = |name: String| async move {
            match self.read(&format!("{name}/config")).await {
                Err(fault) if matches!(fault.kind, FaultKind::Denied | FaultKind::Rejected) => Ok(None),
                config => config.map(|config| config.map(|_| name)),
            }
        };
        let found: Vec<_> =
            stream::iter(folders).map(name_if_cluster).buffered(MAX_CONCURRENT_READS).try_collect().await?;
        let mut names: Vec<_> = found.into_iter().flatten().collect();
        names.sort();
        Ok(names)
    }
}
