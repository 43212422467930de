//! Shows a cluster's Auto Scaling groups and what they did lately.

use aws_sdk_autoscaling::types::{AutoScalingGroup, LaunchTemplateSpecification};
use serde_json::{Value, json};

use super::resource::{Found, for_each_parent, json_list};
use crate::{
    Resource,
    aws::{CLUSTER_TAG, Clients},
};

/// How many of a group's latest activities are shown.
const MAX_ACTIVITIES: i32 = 50;

fn template(it: &LaunchTemplateSpecification) -> Value {
    json!({"LaunchTemplateId": it.launch_template_id, "LaunchTemplateName": it.launch_template_name, "Version": it.version})
}

fn group(it: &AutoScalingGroup) -> Resource {
    let mixed = it.mixed_instances_policy().and_then(|policy| policy.launch_template()).map(|mixed| {
        json!({
            "LaunchTemplateSpecification": mixed.launch_template_specification().map(template),
            "Overrides": json_list(mixed.overrides(), |it| json!({"InstanceType": it.instance_type})),
        })
    });
    let instances = json_list(it.instances(), |it| {
        json!({
            "InstanceId": it.instance_id, "LifecycleState": it.lifecycle_state().map(|state| state.as_str()),
            "HealthStatus": it.health_status, "ProtectedFromScaleIn": it.protected_from_scale_in,
            "LaunchTemplate": it.launch_template().map(template),
        })
    });
    let raw = json!({
        "AutoScalingGroupName": it.auto_scaling_group_name, "Status": it.status,
        "MinSize": it.min_size, "MaxSize": it.max_size, "DesiredCapacity": it.desired_capacity,
        "WarmPoolSize": it.warm_pool_size, "HealthCheckType": it.health_check_type,
        "AvailabilityZones": it.availability_zones, "VPCZoneIdentifier": it.vpc_zone_identifier,
        "LoadBalancerNames": it.load_balancer_names, "TargetGroupARNs": it.target_group_arns,
        "LaunchConfigurationName": it.launch_configuration_name, "LaunchTemplate": it.launch_template().map(template),
        "MixedInstancesPolicy": {"LaunchTemplate": mixed}, "Instances": instances,
        "SuspendedProcesses": json_list(it.suspended_processes(), |it| json!({"ProcessName": it.process_name, "SuspensionReason": it.suspension_reason})),
        "Tags": json_list(it.tags(), |tag| json!({"Key": tag.key, "Value": tag.value})),
    });
    Resource::new("AutoScalingGroupName", raw)
}

impl Clients {
    pub(super) async fn scaling_groups(&self) -> Found {
        let mut groups = self.list_scaling_groups(|it| Some(group(it))).await?;
        groups.retain(|group| group.tag(CLUSTER_TAG) == Some(&self.cluster));
        Ok(groups)
    }

    pub(super) async fn scaling_activities(&self, groups: Vec<Resource>) -> Found {
        for_each_parent(groups, |Resource { id, .. }| async move {
            let request = self.scaling.describe_scaling_activities().auto_scaling_group_name(&id).max_records(MAX_ACTIVITIES);
            let step = format!("list the activities of {id} (autoscaling:DescribeScalingActivities)");
            let answer = self.session.read(&step, || request.clone().send()).await?;
            let activities = json_list(answer.activities(), |it| json!({
                "Description": it.description, "Cause": it.cause, "StatusMessage": it.status_message,
                "StatusCode": it.status_code().map(|code| code.as_str()),
                "StartTime": it.start_time().map(ToString::to_string), "EndTime": it.end_time().map(ToString::to_string),
            }));
            Ok(Resource::new("AutoScalingGroupName", json!({"AutoScalingGroupName": id, "Activities": activities})))
        })
        .await
    }
}
