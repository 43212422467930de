//! Finds a cluster's load balancers and target groups. AWS cannot filter these by tag, so all are listed
//! and their tags read in batches.

use std::collections::BTreeMap;

use aws_sdk_elasticloadbalancing::types::LoadBalancerDescription;
use aws_sdk_elasticloadbalancingv2::types::{LoadBalancer, LoadBalancerTypeEnum};
use futures::{StreamExt, TryStreamExt, future::BoxFuture, stream};
use kops_model::{Fault, FaultKind};

use super::{Aws, CLUSTER_TAG, Clients, MAX_CONCURRENT_CALLS, client::Failure};

/// How many balancers one `DescribeTags` takes.
const TAG_BATCH: usize = 20;

/// The two APIs of Elastic Load Balancing.
#[derive(Clone, Copy)]
pub(super) enum ElbApi {
    /// Classic load balancers, which calls identify by name.
    Classic,
    /// All other load balancers and target groups, which calls identify by ARN.
    V2,
}

pub(super) type Tags = BTreeMap<String, String>;

/// What kOps made a balancer for, such as `api`, by its `Name` tag.
pub(super) fn purpose(tags: &Tags) -> Option<&str> {
    let (purpose, owner) = tags.get("Name")?.split_once('.')?;
    (owner == tags.get(CLUSTER_TAG)?).then_some(purpose)
}

/// The API's balancer. While kOps replaces it there are two, and the higher revision is the new one.
fn for_api<T>(own: Vec<(T, Tags)>) -> Option<T> {
    let revision = |tags: &Tags| tags.get("kops.k8s.io/revision").and_then(|text| text.parse::<i64>().ok());
    let found = own.into_iter().filter(|(_, tags)| purpose(tags) == Some("api"));
    found.max_by_key(|(_, tags)| revision(tags).unwrap_or(0)).map(|(it, _)| it)
}

fn is_network(balancer: &LoadBalancer) -> bool {
    balancer.r#type().is_none_or(|kind| *kind == LoadBalancerTypeEnum::Network)
}

impl Aws {
    /// The names of the cluster's network load balancers, for the API or the bastion, that have no
    /// security group. An upgrade rule for AWS asks this.
    // Inlined into another crate, this would have that crate compile the clients again.
    #[inline(never)]
    pub fn nlbs_without_security_group(&self) -> BoxFuture<'_, Result<Vec<String>, Fault>> {
        Box::pin(self.0.nlbs_without_security_group())
    }
}

impl Clients {
    /// The DNS name of the load balancer, classic or network, in front of the cluster's API.
    pub(crate) async fn api_load_balancer(&self, classic: bool) -> Result<Option<String>, Fault> {
        if classic {
            return Ok(for_api(self.own_classic_balancers().await?).and_then(|it| it.dns_name));
        }
        Ok(for_api(self.own_balancers(is_network).await?).and_then(|it| it.dns_name))
    }

    pub(crate) async fn nlbs_without_security_group(&self) -> Result<Vec<String>, Fault> {
        let mut found = self.own_balancers(|it| is_network(it) && it.security_groups().is_empty()).await?;
        found.retain(|(_, tags)| matches!(purpose(tags), Some("api" | "bastion")));
        Ok(found.into_iter().filter_map(|(it, _)| it.load_balancer_name).collect())
    }

    /// The `step` of the fault of a call that lists `what`.
    pub(super) fn elb_step(&self, what: &str, action: &str) -> String {
        format!("list the {what} of {} (elasticloadbalancing:{action})", self.cluster)
    }

    pub(super) async fn own_classic_balancers(
        &self,
    ) -> Result<Vec<(LoadBalancerDescription, Tags)>, Failure> {
        let page = |marker| async move {
            let page = self.elb().describe_load_balancers().set_marker(marker).send().await?;
            Ok::<_, Failure>((page.load_balancer_descriptions.unwrap_or_default(), page.next_marker))
        };
        let what = "classic load balancers";
        let all = self.session.read_pages(&self.elb_step(what, "DescribeLoadBalancers"), page).await?;
        self.keep_own(what, ElbApi::Classic, all, |it| it.load_balancer_name.clone()).await
    }

    /// Only the tags of those that are `wanted` are read.
    pub(super) async fn own_balancers(
        &self,
        wanted: fn(&LoadBalancer) -> bool,
    ) -> Result<Vec<(LoadBalancer, Tags)>, Failure> {
        let page = |marker| async move {
            let page =
                self.elbv2().describe_load_balancers().page_size(400).set_marker(marker).send().await?;
            Ok::<_, Failure>((
                page.load_balancers.into_iter().flatten().filter(wanted).collect(),
                page.next_marker,
            ))
        };
        let what = "load balancers";
        let all = self.session.read_pages(&self.elb_step(what, "DescribeLoadBalancers"), page).await?;
        self.keep_own(what, ElbApi::V2, all, |it| it.load_balancer_arn.clone()).await
    }

    /// Those of `all` that carry the cluster's tag. `key` gives a classic balancer's name, or else an ARN.
    pub(super) async fn keep_own<T>(
        &self,
        what: &str,
        api: ElbApi,
        all: Vec<T>,
        key: fn(&T) -> Option<String>,
    ) -> Result<Vec<(T, Tags)>, Failure> {
        let (step, keys) = (self.elb_step(what, "DescribeTags"), Vec::from_iter(all.iter().filter_map(key)));
        let batches = Vec::from_iter(
            keys.chunks(TAG_BATCH).map(|batch| self.tags_of_existing(&step, api, batch.to_vec())),
        );
        let tags: Vec<_> = stream::iter(batches).buffer_unordered(MAX_CONCURRENT_CALLS).try_concat().await?;
        let mut tags = BTreeMap::from_iter(tags);
        tags.retain(|_, tags| tags.get(CLUSTER_TAG) == Some(&self.cluster));
        Ok(all.into_iter().filter_map(|it| tags.remove(&key(&it)?).map(|tags| (it, tags))).collect())
    }

    /// A balancer that was deleted since the listing fails its whole batch, even if it is another cluster's.
    /// The batch is then read one by one.
    async fn tags_of_existing(
        &self,
        step: &str,
        api: ElbApi,
        keys: Vec<String>,
    ) -> Result<Vec<(String, Tags)>, Failure> {
        match self.tags(step, api, keys.clone()).await {
            Err(failure) if failure.kind == FaultKind::NotFound => {}
            result => return result,
        }
        let mut found = Vec::new();
        for key in keys {
            match self.tags(step, api, vec![key]).await {
                Err(failure) if failure.kind == FaultKind::NotFound => {}
                result => found.extend(result?),
            }
        }
        Ok(found)
    }

    async fn tags(&self, step: &str, api: ElbApi, keys: Vec<String>) -> Result<Vec<(String, Tags)>, Failure> {
        if let ElbApi::Classic = api {
            let request = self.elb().describe_tags().set_load_balancer_names(Some(keys));
            let answer = self.session.read(step, || request.clone().send()).await?;
            let found = answer.tag_descriptions.into_iter().flatten().filter_map(|entry| {
                let tags =
                    entry.tags.into_iter().flatten().map(|tag| (tag.key, tag.value.unwrap_or_default()));
                Some((entry.load_balancer_name?, tags.collect()))
            });
            Ok(found.collect())
        } else {
            let request = self.elbv2().describe_tags().set_resource_arns(Some(keys));
            let answer = self.session.read(step, || request.clone().send()).await?;
            let found = answer.tag_descriptions.into_iter().flatten().filter_map(|entry| {
                let tags = entry.tags.into_iter().flatten();
                Some((
                    entry.resource_arn?,
                    tags.filter_map(|tag| Some((tag.key?, tag.value.unwrap_or_default()))).collect(),
                ))
            });
            Ok(found.collect())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_api_s_balancer_needs_both_tags_and_no_revision() {
        let found = |tags: &[(&str, &str)]| {
            for_api(vec![((), tags.iter().map(|&(key, value)| (key.into(), value.into())).collect())])
        };
        assert_eq!(found(&[(CLUSTER_TAG, "c"), ("Name", "api.c")]), Some(()));
        assert_eq!(found(&[("Name", "api.c")]), None);
    }

    #[test]
    fn the_api_s_balancer_is_the_highest_revision_with_its_name() {
        let tagged = |name: &str, revision: &str| {
            let tags = [(CLUSTER_TAG, "c.io"), ("Name", name), ("kops.k8s.io/revision", revision)];
            (format!("{name} {revision}"), tags.map(|(key, value)| (key.into(), value.into())).into())
        };
        let others = || vec![tagged("bastion.c.io", "20"), tagged("api.other.io", "20")];
        assert_eq!(for_api(others()), None);
        let own = vec![tagged("api.c.io", "9"), tagged("api.c.io", "12"), tagged("api.c.io", "")];
        assert_eq!(for_api([own, others()].concat()).as_deref(), Some("api.c.io 12"));
    }
}
