//! Calls to EC2 about instances and their volumes.

use std::collections::BTreeSet;

use base64::{Engine, prelude::BASE64_STANDARD};
use kops_model::{Fault, FaultKind, InstanceId};
use kops_provider::aws::DETACHED_TAG;
use serde::Deserialize;

use super::{
    Clients,
    client::{
        Failure,
        ec2::{Query, Set, Tag},
        failure::succeed_if,
    },
};
use crate::{console_text, etcd_volumes::Holders};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Volume {
    #[serde(default)]
    attachment_set: Set<Attachment>,
    #[serde(default)]
    tag_set: Set<Tag>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Attachment {
    instance_id: String,
    status: String,
}

/// The value is required, so that an answer without it is not taken for "not protected".
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Protection {
    disable_api_termination: Flag,
}

#[derive(Deserialize)]
struct Flag {
    value: bool,
}

fn holders(volumes: &[Volume]) -> BTreeSet<InstanceId> {
    let mut holders = Holders::default();
    for volume in volumes {
        for tag in volume.tag_set.item.iter().filter(|tag| tag.key.starts_with("k8s.io/etcd/")) {
            let attached = volume.attachment_set.item.iter().filter(|to| to.status == "attached");
            holders.add(&tag.key, attached.map(|to| to.instance_id.as_str().into()));
        }
    }
    holders.of_all()
}

fn is_gone(failure: &Failure) -> bool {
    failure.code() == "InvalidInstanceID.NotFound"
}

fn terminate_query(id: &InstanceId) -> Query {
    Query::new("TerminateInstances").with("InstanceId.1", id.as_str())
}

fn detached_tag_query(action: &'static str, id: &InstanceId) -> Query {
    Query::new(action).with("ResourceId.1", id.as_str()).with("Tag.1.Key", DETACHED_TAG)
}

impl Clients {
    /// The instances that have attached a volume of each of the cluster's etcd clusters.
    pub(crate) async fn etcd_volume_holders(&self) -> Result<BTreeSet<InstanceId>, Fault> {
        let query = self.cluster_query("DescribeVolumes").with("MaxResults", "500");
        Ok(holders(&self.ec2.list(&format!("list the etcd volumes of {}", self.cluster), &query).await?))
    }

    /// The last lines on an instance's console. Empty until EC2 has captured some.
    pub(crate) async fn console_tail(&self, id: &InstanceId) -> Result<String, Fault> {
        Ok(console_text::tail(&self.console(id).await?))
    }

    pub(crate) async fn printable_console(&self, id: &InstanceId) -> Result<String, Fault> {
        Ok(console_text::printable(&self.console(id).await?))
    }

    /// All that EC2 keeps of an instance's console, as it was written.
    pub(crate) async fn console(&self, id: &InstanceId) -> Result<String, Fault> {
        #[derive(Deserialize)]
        struct Console {
            #[serde(default)]
            output: String,
        }
        let purpose = format!("read the console of {id}");
        let query = Query::new("GetConsoleOutput").with("InstanceId", id.as_str());
        // Only Nitro instances can give their latest output. Others have what was captured at boot.
        let console: Console =
            match self.ec2.read_optional(&purpose, &query.clone().with("Latest", "true")).await {
                Err(failure) if failure.code() == "UnsupportedOperation" => {
                    self.ec2.read_optional(&purpose, &query).await?
                }
                latest => latest?,
            };
        let bytes = BASE64_STANDARD.decode(console.output.replace(char::is_whitespace, ""));
        let bytes =
            bytes.map_err(|error| Fault::caused_by(FaultKind::Rejected, query.step(&purpose), &error))?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// Fails if [`Self::terminate`] would be denied. Changes nothing.
    pub(crate) async fn dry_run_terminate(&self, id: &InstanceId) -> Result<(), Fault> {
        self.dry_run(&format!("confirm the right to terminate {id}"), terminate_query(id)).await
    }

    /// Fails if [`Self::tag_detached`] would be denied. Changes nothing.
    pub(crate) async fn dry_run_tag(&self, id: &InstanceId) -> Result<(), Fault> {
        let query = detached_tag_query("CreateTags", id).with("Tag.1.Value", &self.cluster);
        self.dry_run(&format!("confirm the right to tag {id}"), query).await
    }

    /// Whether an instance has termination protection. One that is gone has none.
    pub(crate) async fn is_protected_from_termination(&self, id: &InstanceId) -> Result<bool, Fault> {
        let query = Query::new("DescribeInstanceAttribute")
            .with("InstanceId", id.as_str())
            .with("Attribute", "disableApiTermination");
        let purpose = format!("read the termination protection of {id}");
        match self.ec2.read_optional::<Protection>(&purpose, &query).await {
            Ok(answer) => Ok(answer.disable_api_termination.value),
            Err(failure) if is_gone(&failure) => Ok(false),
            Err(failure) => Err(failure.into()),
        }
    }

    async fn dry_run(&self, purpose: &str, query: Query) -> Result<(), Fault> {
        let result = self.ec2.read::<()>(purpose, &query.with("DryRun", "true")).await;
        succeed_if(result, |failure| failure.code() == "DryRunOperation" || is_gone(failure))
    }

    /// Marks an instance as detached from `group`, as kOps does. One that is gone is no error.
    pub(crate) async fn tag_detached(&self, id: &InstanceId, group: &str) -> Result<(), Fault> {
        let query = detached_tag_query("CreateTags", id).with("Tag.1.Value", group);
        succeed_if(self.ec2.write(&format!("tag {id} as detached"), &query).await, is_gone)
    }

    /// Removes that mark. An instance that is gone is no error.
    pub(crate) async fn untag_detached(&self, id: &InstanceId) -> Result<(), Fault> {
        succeed_if(
            self.ec2
                .write(&format!("remove the detached tag of {id}"), &detached_tag_query("DeleteTags", id))
                .await,
            is_gone,
        )
    }

    /// Terminates an instance through EC2, which runs no lifecycle hook. One that is gone is no error.
    pub(crate) async fn terminate(&self, id: &InstanceId) -> Result<(), Fault> {
        succeed_if(self.ec2.write(&format!("terminate {id}"), &terminate_query(id)).await, is_gone)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_holder_has_a_volume_of_every_etcd_cluster() {
        let volume = |key: &str, id: &str, status: &str| Volume {
            attachment_set: Set { item: vec![Attachment { instance_id: id.into(), status: status.into() }] },
            tag_set: Set { item: vec![Tag { key: key.into(), value: String::new() }] },
        };
        let volumes = [
            volume("k8s.io/etcd/main", "i-1", "attached"),
            volume("k8s.io/etcd/events", "i-1", "attached"),
            volume("k8s.io/etcd/main", "i-2", "attached"),
            volume("k8s.io/etcd/events", "i-2", "attaching"),
            volume("Name", "i-3", "attached"),
        ];
        assert_eq!(holders(&volumes), BTreeSet::from(["i-1".into()]));
    }
}
