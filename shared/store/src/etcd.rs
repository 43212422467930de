//! Reads the manifests and boot configuration of the groups that hold etcd members.

use std::collections::BTreeSet;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures::future::try_join_all;
use kops_etcd::{
    manifest::Manifest,
    stored::{NodeConfig, Stored, StoredGroup, StoredManifest},
};
use kops_model::{Fault, FaultKind, GroupName, spec::Cluster, version::Version};

use crate::Store;

impl Store {
    /// Everything that the store says about etcd.
    pub async fn etcd(&self, cluster: &Cluster) -> Result<Stored, Fault> {
        let etcds = &cluster.spec.etcd_clusters;
        let names: BTreeSet<_> =
            etcds.iter().flat_map(|etcd| &etcd.etcd_members).map(|member| &member.instance_group).collect();
        let groups = try_join_all(names.into_iter().map(|name| self.etcd_group(cluster, name)));
        let backups = try_join_all(
            etcds.iter().map(async |etcd| Ok((etcd.name.clone(), self.backups(cluster, etcd).await?))),
        );
        let (groups, backups, last_kops) = futures::try_join!(groups, backups, self.last_kops(cluster))?;
        Ok(Stored { last_kops, groups, backups: backups.into_iter().collect() })
    }

    /// The kOps that last updated the cluster, if the store says.
    pub async fn last_kops(&self, cluster: &Cluster) -> Result<Option<Version>, Fault> {
        let bytes = self.config_base(cluster)?.read("kops-version.txt").await?;
        Ok(bytes.and_then(|bytes| String::from_utf8_lossy(&bytes).parse().ok()))
    }

    async fn etcd_group(&self, cluster: &Cluster, name: &GroupName) -> Result<StoredGroup, Fault> {
        let base = self.config_base(cluster)?;
        let paths =
            ["control-plane", "master"].map(|role| format!("igconfig/{role}/{name}/nodeupconfig.yaml"));
        let hash = |bytes: &[u8]| BASE64_STANDARD.encode(ring::digest::digest(&ring::digest::SHA256, bytes));
        let config = base.read_first(&paths, |bytes| NodeConfig::parse(bytes, hash(bytes))).await?;
        let hosted = cluster
            .spec
            .etcd_clusters
            .iter()
            .filter(|etcd| etcd.etcd_members.iter().any(|m| &m.instance_group == name));
        let manifests = try_join_all(hosted.map(async |etcd| {
            // Stale files may remain, so the one that the node is told to load counts.
            let files = [format!("/{}-{name}.yaml", etcd.name), format!("/{}.yaml", etcd.name)];
            let listed = config
                .iter()
                .flat_map(|config| &config.manifests)
                .find(|url| files.iter().any(|file| url.ends_with(file)));
            let url = listed.cloned().unwrap_or_else(|| base.url_of(&format!("manifests/etcd{}", files[0])));
            let Some(bytes) = self.read_url(&url).await? else { return Ok(None) };
            let text = String::from_utf8(bytes)
                .map_err(|_| Fault::new(FaultKind::Rejected, format!("read {url}"), "it is not UTF-8"))?;
            Ok::<_, Fault>(Some(StoredManifest {
                etcd: etcd.name.clone(),
                parsed: Manifest::parse(&text),
                url,
                text,
            }))
        }));
        let manifests = manifests.await?.into_iter().flatten().collect();
        Ok(StoredGroup { name: name.clone(), config, manifests })
    }
}
