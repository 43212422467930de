//! Lists a cluster's instances.

use std::collections::BTreeSet;

use kops_model::{Fault, GroupName, InstanceId, cloud::Power};
use kops_provider::aws::{DETACHED_TAG, Ec2Instance};
use serde::Deserialize;

use super::{
    Clients, GROUP_TAG,
    client::ec2::{Query, Set, Tag},
};

/// With the addresses of the VPC CNI an instance is some 26 KB of XML. EC2 is slow to begin a full page of
/// 1,000, and a page that breaks off is fetched again. Much smaller pages would cost many calls, since EC2
/// may cut a page before it filters.
const PAGE_SIZE: &str = "400";

/// The instances that have the cluster's tag and have not terminated.
#[derive(Debug, Clone, Default)]
pub(super) struct InstanceList {
    pub(super) instances: Vec<Ec2Instance>,
    /// Those of `instances` that Karpenter may have launched from a template of kOps'.
    pub(super) karpenter: Vec<KarpenterInstance>,
    pub(super) unreadable: Vec<Unreadable>,
}

/// An instance that Karpenter launched, and the template that its tags name.
#[derive(Debug, Clone)]
pub(super) struct KarpenterInstance {
    pub(super) id: InstanceId,
    pub(super) group: GroupName,
    pub(super) template_id: Option<String>,
    pub(super) version: Option<u64>,
}

/// An instance whose record lacks its id, state or launch time.
#[derive(Debug, Clone)]
pub(super) struct Unreadable {
    pub(super) id: InstanceId,
    pub(super) group: Option<GroupName>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Reservation {
    #[serde(default)]
    instances_set: Set<Listed>,
}

/// An instance is reduced as it is parsed, so its tags are not kept.
#[derive(Deserialize)]
#[serde(from = "Instance")]
enum Listed {
    Live(Ec2Instance, Option<KarpenterInstance>),
    Terminated,
    Unreadable(Unreadable),
}

/// Every field may be missing, so that one odd record does not fail the whole page.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Instance {
    instance_id: String,
    instance_state: State,
    launch_time: String,
    tag_set: Set<Tag>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct State {
    name: String,
}

impl From<Instance> for Listed {
    fn from(instance: Instance) -> Self {
        let tags = &instance.tag_set.item;
        let tag = |key| tags.iter().find(|tag| tag.key == key).map(|tag| tag.value.as_str());
        let (id, group) = (InstanceId::from(instance.instance_id), tag(GROUP_TAG).map(GroupName::from));
        let power = match instance.instance_state.name.as_str() {
            "terminated" => return Self::Terminated,
            "" => return Self::Unreadable(Unreadable { id, group }),
            "running" => Power::Running,
            "stopping" | "stopped" => Power::Stopped,
            "shutting-down" => Power::ShuttingDown,
            // A state that we do not know counts as neither working nor gone.
            _ => Power::Pending,
        };
        let launched = match instance.launch_time.trim().parse() {
            Ok(time) if !id.as_str().is_empty() => time,
            _ => return Self::Unreadable(Unreadable { id, group }),
        };
        let karpenter = tags.iter().any(|tag| tag.key.starts_with("karpenter.sh/"));
        // A Karpenter that has node classes makes its own templates, even if one of kOps' is left over.
        let from_kops_template = karpenter && tag("karpenter.k8s.aws/ec2nodeclass").is_none();
        let source = match &group {
            Some(group) if from_kops_template => Some(KarpenterInstance {
                id: id.clone(),
                group: group.clone(),
                template_id: tag("aws:ec2launchtemplate:id").map(Into::into),
                version: tag("aws:ec2launchtemplate:version").and_then(|text| text.parse().ok()),
            }),
            _ => None,
        };
        let detached_from = tag(DETACHED_TAG).map(Into::into);
        Self::Live(Ec2Instance { id, power, launched, group, detached_from, karpenter }, source)
    }
}

impl Clients {
    /// Asks for the cluster's instances that have not terminated.
    pub(super) fn live_instances(&self) -> Query {
        let states = ["pending", "running", "stopping", "stopped", "shutting-down"];
        self.cluster_query("DescribeInstances")
            .filter("instance-state-name", &states)
            .with("MaxResults", PAGE_SIZE)
    }

    pub(super) async fn list_instances(&self) -> Result<InstanceList, Fault> {
        self.query_instances(self.live_instances()).await
    }

    /// Lists the instances of the `awaited` groups, and takes the others from the `last` list.
    pub(super) async fn list_instances_of(
        &self,
        awaited: &BTreeSet<GroupName>,
        last: InstanceList,
    ) -> Result<InstanceList, Fault> {
        let names: Vec<_> = awaited.iter().map(GroupName::as_str).collect();
        let mut list =
            self.query_instances(self.live_instances().filter(&format!("tag:{GROUP_TAG}"), &names)).await?;
        let listed: BTreeSet<_> = list.instances.iter().map(|instance| instance.id.clone()).collect();
        let is_other = |id: &InstanceId, group: Option<&GroupName>| {
            !listed.contains(id) && group.is_none_or(|group| !awaited.contains(group))
        };
        list.instances.extend(last.instances.into_iter().filter(|it| is_other(&it.id, it.group.as_ref())));
        list.karpenter.extend(last.karpenter.into_iter().filter(|it| is_other(&it.id, Some(&it.group))));
        Ok(list)
    }

    async fn query_instances(&self, query: Query) -> Result<InstanceList, Fault> {
        let purpose = format!("list the instances of {}", self.cluster);
        let found: Vec<Reservation> = self.ec2.list(&purpose, &query).await?;
        let mut list = InstanceList::default();
        for listed in found.into_iter().flat_map(|found| found.instances_set.item) {
            match listed {
                Listed::Live(instance, source) => {
                    let launched = self.session.transport.clock.to_local(instance.launched);
                    list.instances.push(Ec2Instance { launched, ..instance });
                    list.karpenter.extend(source);
                }
                Listed::Terminated => {}
                Listed::Unreadable(instance) => list.unreadable.push(instance),
            }
        }
        Ok(list)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::aws::client::ec2::{Page, parse};

    #[test]
    fn an_instance_is_read_from_its_own_fields_and_tags() {
        let text = "<AResponse><reservationSet><item><instancesSet><item><instanceId>i-1</instanceId>
            <instanceState><code>64</code><name>stopping</name></instanceState>
            <launchTime>2026-01-02T03:04:05.000Z</launchTime>
            <networkInterfaceSet><item><tagSet/><instanceId>other</instanceId></item></networkInterfaceSet>
            <tagSet><item><key>kops.k8s.io/instancegroup</key><value>a</value></item>
            <item><key>karpenter.sh/nodepool</key><value/></item></tagSet>
            </item></instancesSet></item></reservationSet></AResponse>";
        let page: Page<Reservation> = parse("A", text).unwrap();
        let expected = Ec2Instance {
            id: "i-1".into(),
            power: Power::Stopped,
            launched: "2026-01-02T03:04:05Z".parse().unwrap(),
            group: Some("a".into()),
            detached_from: None,
            karpenter: true,
        };
        let listed = &page.list.item[0].instances_set.item[0];
        assert!(matches!(listed, Listed::Live(instance, _) if *instance == expected));
    }
}
