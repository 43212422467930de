//! Finds what a cluster has in EC2.

use std::collections::BTreeSet;

use futures::future::try_join_all;
use serde_json::Value;

use super::{
    fields::{self, Fields, show},
    resource::{Found, for_each_parent},
};
use crate::{
    Resource,
    aws::{
        CLUSTER_TAG, Clients,
        client::{ec2::Query, element::Element},
    },
};

/// The most values in one call's filters.
const MAX_FILTER_VALUES: usize = 200;

/// How one kind of resource is listed.
pub(super) struct ListCall {
    action: &'static str,
    /// The list in the answer.
    set: &'static str,
    id: &'static str,
    page_size: &'static str,
    fields: Fields,
}

const fn list_call(action: &'static str, set: &'static str, id: &'static str, fields: Fields) -> ListCall {
    ListCall { action, set, id, page_size: "200", fields }
}

pub(super) const VPCS: ListCall = list_call("DescribeVpcs", "vpcSet", "VpcId", fields::VPC);
pub(super) const SUBNETS: ListCall = list_call("DescribeSubnets", "subnetSet", "SubnetId", fields::SUBNET);
pub(super) const SECURITY_GROUPS: ListCall =
    list_call("DescribeSecurityGroups", "securityGroupInfo", "GroupId", fields::SECURITY_GROUP);
pub(super) const EGRESS_GATEWAYS: ListCall = list_call(
    "DescribeEgressOnlyInternetGateways",
    "egressOnlyInternetGatewaySet",
    "EgressOnlyInternetGatewayId",
    fields::EGRESS_GATEWAY,
);
pub(super) const VOLUMES: ListCall = list_call("DescribeVolumes", "volumeSet", "VolumeId", fields::VOLUME);
pub(super) const TEMPLATES: ListCall =
    list_call("DescribeLaunchTemplates", "launchTemplates", "LaunchTemplateId", fields::LAUNCH_TEMPLATE);
const ROUTE_TABLES: ListCall = ListCall {
    page_size: "100",
    ..list_call("DescribeRouteTables", "routeTableSet", "RouteTableId", fields::ROUTE_TABLE)
};
const INTERFACES: ListCall = list_call(
    "DescribeNetworkInterfaces",
    "networkInterfaceSet",
    "NetworkInterfaceId",
    fields::NETWORK_INTERFACE,
);
const INTERNET_GATEWAYS: ListCall = list_call(
    "DescribeInternetGateways",
    "internetGatewaySet",
    "InternetGatewayId",
    fields::INTERNET_GATEWAY,
);
const NAT_GATEWAYS: ListCall =
    list_call("DescribeNatGateways", "natGatewaySet", "NatGatewayId", fields::NAT_GATEWAY);

impl ListCall {
    fn query(&self) -> Query {
        Query::new(self.action).with("MaxResults", self.page_size)
    }
}

/// The NAT gateways that the routes of `tables` lead to.
pub(super) fn routed_gateways(tables: &[Resource]) -> BTreeSet<String> {
    let routes = tables.iter().flat_map(|table| table.list("Routes"));
    routes.filter_map(|route| Some(route["NatGatewayId"].as_str()?.to_owned())).collect()
}

pub(super) fn instance(element: &Element) -> Resource {
    Resource::new("InstanceId", show(element, fields::INSTANCE))
}

pub(super) fn image(element: &Element) -> Resource {
    Resource::new("ImageId", show(element, fields::IMAGE))
}

impl Clients {
    /// The key of the tag that says whether the cluster owns a resource or shares it.
    fn sharing_tag(&self) -> String {
        format!("kubernetes.io/cluster/{}", self.cluster)
    }

    pub(super) fn owns(&self, resource: &Resource) -> bool {
        match resource.tag(&self.sharing_tag()) {
            Some(sharing) => sharing == "owned",
            None => resource.tag(CLUSTER_TAG) == Some(&self.cluster),
        }
    }

    async fn matching(&self, call: &ListCall, queries: Vec<Query>) -> Found {
        let purpose = format!("list the resources of {}", self.cluster);
        let answers =
            try_join_all(queries.iter().map(|query| self.ec2.list_elements(&purpose, query, call.set)))
                .await?;
        Ok(answers.iter().flatten().map(|it| Resource::new(call.id, show(it, call.fields))).collect())
    }

    /// What has either of the cluster's tags. Filters cannot say "or", so it takes two calls.
    async fn tagged_among(&self, call: &ListCall, query: Query) -> Found {
        let (cluster, sharing) = (&self.cluster, self.sharing_tag());
        let by_name = query.clone().filter(&format!("tag:{CLUSTER_TAG}"), &[cluster]);
        let by_sharing = query.filter(&format!("tag:{sharing}"), &["owned", "shared"]);
        let mut found = self.matching(call, vec![by_name, by_sharing]).await?;
        found.retain(|it| it.tag(CLUSTER_TAG) == Some(cluster) || it.tag(&sharing).is_some());
        Ok(found)
    }

    pub(super) async fn tagged(&self, call: &ListCall) -> Found {
        self.tagged_among(call, call.query()).await
    }

    /// What is tagged, and what has one of `values` for `filter` and is `wanted`.
    async fn tagged_or(
        &self,
        call: &ListCall,
        filter: &str,
        values: &BTreeSet<String>,
        wanted: impl Fn(&Resource) -> bool,
    ) -> Found {
        let values = Vec::from_iter(values.iter().map(String::as_str));
        let queries =
            values.chunks(MAX_FILTER_VALUES).map(|values| call.query().filter(filter, values)).collect();
        let (tagged, related) = futures::try_join!(self.tagged(call), self.matching(call, queries))?;
        Ok(tagged.into_iter().chain(related.into_iter().filter(wanted)).collect())
    }

    /// Interfaces that are attached to nothing, which is how leaked ones show.
    pub(super) async fn unattached_interfaces(&self) -> Found {
        self.tagged_among(&INTERFACES, INTERFACES.query().filter("status", &["available"])).await
    }

    pub(super) async fn route_tables(&self, owned_vpcs: &BTreeSet<String>) -> Found {
        let unclaimed = |table: &Resource| {
            table.tag(CLUSTER_TAG).is_none() && !table.list("Associations").any(|it| it["Main"] == true)
        };
        self.tagged_or(&ROUTE_TABLES, "vpc-id", owned_vpcs, unclaimed).await
    }

    pub(super) async fn internet_gateways(&self, vpcs: &BTreeSet<String>) -> Found {
        self.tagged_or(&INTERNET_GATEWAYS, "attachment.vpc-id", vpcs, |_| true).await
    }

    pub(super) async fn nat_gateways(&self, routed: &BTreeSet<String>) -> Found {
        self.tagged_or(&NAT_GATEWAYS, "nat-gateway-id", routed, |_| true).await
    }

    /// The default and the latest version of each template.
    pub(super) async fn template_versions(&self, templates: Vec<Resource>) -> Found {
        for_each_parent(templates, |template| async move {
            let numbers =
                ["DefaultVersionNumber", "LatestVersionNumber"].map(|key| template.raw[key].to_string());
            let numbers = Vec::from_iter(BTreeSet::from_iter(numbers.iter().map(String::as_str)));
            let query = Query::new("DescribeLaunchTemplateVersions")
                .with("LaunchTemplateId", &template.id)
                .list("LaunchTemplateVersion", &numbers);
            let purpose = format!("read the launch template {}", template.id);
            let versions = self.ec2.list_elements(&purpose, &query, "launchTemplateVersionSet").await?;
            let versions: Value = versions.iter().map(|it| show(it, fields::TEMPLATE_VERSION)).collect();
            Ok(Resource::new(
                "LaunchTemplateId",
                serde_json::json!({"LaunchTemplateId": template.id, "LaunchTemplateVersions": versions}),
            ))
        })
        .await
    }
}
