//! Shows a cluster's load balancers, target groups and their members' health.

use serde_json::{Value, json};

use super::resource::{Found, for_each_parent, json_list};
use crate::{
    Resource,
    aws::{
        Clients,
        balancer_lookup::{ElbApi, Tags},
        client::Failure,
    },
};

fn pairs(tags: &Tags) -> Value {
    json_list(tags, |(key, value)| json!({"Key": key, "Value": value}))
}

impl Clients {
    pub(super) async fn show_balancers(&self) -> Found {
        let found = self.own_balancers(|_| true).await?.into_iter().map(|(it, tags)| {
            let raw = json!({
                "LoadBalancerArn": it.load_balancer_arn, "LoadBalancerName": it.load_balancer_name,
                "DNSName": it.dns_name, "VpcId": it.vpc_id, "SecurityGroups": it.security_groups,
                "Type": it.r#type().map(|kind| kind.as_str()), "Scheme": it.scheme().map(|scheme| scheme.as_str()),
                "State": it.state().map(|state| json!({"Code": state.code().map(|code| code.as_str()), "Reason": state.reason})),
                "AvailabilityZones": json_list(it.availability_zones(), |zone| json!({"ZoneName": zone.zone_name, "SubnetId": zone.subnet_id})),
                "Tags": pairs(&tags),
            });
            Resource::new("LoadBalancerArn", raw)
        });
        Ok(found.collect())
    }

    pub(super) async fn show_classic_balancers(&self) -> Found {
        let found = self.own_classic_balancers().await?.into_iter().map(|(it, tags)| {
            let raw = json!({
                "LoadBalancerName": it.load_balancer_name, "DNSName": it.dns_name, "Scheme": it.scheme,
                "VPCId": it.vpc_id, "Subnets": it.subnets, "SecurityGroups": it.security_groups,
                "AvailabilityZones": it.availability_zones,
                "Instances": json_list(it.instances(), |instance| json!({"InstanceId": instance.instance_id})),
                "Tags": pairs(&tags),
            });
            Resource::new("LoadBalancerName", raw)
        });
        Ok(found.collect())
    }

    pub(super) async fn target_groups(&self) -> Found {
        let page = |marker| async move {
            let page = self.elbv2().describe_target_groups().page_size(400).set_marker(marker).send().await?;
            Ok::<_, Failure>((page.target_groups.unwrap_or_default(), page.next_marker))
        };
        let what = "target groups";
        let groups = self.session.read_pages(&self.elb_step(what, "DescribeTargetGroups"), page).await?;
        let own = self.keep_own(what, ElbApi::V2, groups, |it| it.target_group_arn.clone()).await?;
        let found = own.into_iter().map(|(it, tags)| {
            let raw = json!({
                "TargetGroupArn": it.target_group_arn, "TargetGroupName": it.target_group_name,
                "VpcId": it.vpc_id, "Port": it.port, "Protocol": it.protocol().map(|protocol| protocol.as_str()),
                "HealthCheckPort": it.health_check_port, "HealthCheckPath": it.health_check_path,
                "HealthCheckProtocol": it.health_check_protocol().map(|protocol| protocol.as_str()),
                "LoadBalancerArns": it.load_balancer_arns, "Tags": pairs(&tags),
            });
            Resource::new("TargetGroupArn", raw)
        });
        Ok(found.collect())
    }

    pub(super) async fn target_health(&self, groups: Vec<Resource>) -> Found {
        for_each_parent(groups, |Resource { id, .. }| async move {
            let request = self.elbv2().describe_target_health().target_group_arn(&id);
            let step = self.elb_step("targets", "DescribeTargetHealth");
            let answer = self.session.read(&step, || request.clone().send()).await?;
            let targets = json_list(answer.target_health_descriptions(), |it| {
                let health = it.target_health().map(|health| json!({
                    "State": health.state().map(|state| state.as_str()),
                    "Reason": health.reason().map(|reason| reason.as_str()), "Description": health.description,
                }));
                json!({"Target": it.target().map(|target| json!({"Id": target.id, "Port": target.port})), "TargetHealth": health})
            });
            Ok(Resource::new("TargetGroupArn", json!({"TargetGroupArn": id, "TargetHealthDescriptions": targets})))
        })
        .await
    }

    pub(super) async fn classic_health(&self, balancers: Vec<Resource>) -> Found {
        for_each_parent(balancers, |Resource { id, .. }| async move {
            let request = self.elb().describe_instance_health().load_balancer_name(&id);
            let step = self.elb_step("targets", "DescribeInstanceHealth");
            let answer = self.session.read(&step, || request.clone().send()).await?;
            let states = json_list(answer.instance_states(), |it| {
                json!({"InstanceId": it.instance_id, "State": it.state, "ReasonCode": it.reason_code, "Description": it.description})
            });
            Ok(Resource::new("LoadBalancerName", json!({"LoadBalancerName": id, "InstanceStates": states})))
        })
        .await
    }
}
