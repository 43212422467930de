//! Calls to Auto Scaling about one group.

use aws_sdk_autoscaling::types::{Activity, ScalingActivityStatusCode};
use kops_model::{Fault, FaultKind, InstanceId};

use super::{
    Clients,
    client::{
        Failure,
        failure::{ValidationError, succeed_if},
    },
};

fn latest_launch_error(activities: &[Activity]) -> Option<String> {
    let launches =
        activities.iter().filter(|it| it.description().is_some_and(|text| text.starts_with("Launching")));
    // The list has the newest first, and of equals `max_by_key` takes the last.
    let latest = launches.rev().max_by_key(|activity| activity.start_time())?;
    matches!(latest.status_code()?, ScalingActivityStatusCode::Failed | ScalingActivityStatusCode::Cancelled)
        .then(|| latest.status_message().unwrap_or("AWS gives no reason").to_owned())
}

/// Gives a validation error the kind of fault that it stands for.
fn reclassify(failure: Failure) -> Failure {
    let kind = match failure.validation {
        Some(ValidationError::UnknownInstance) => FaultKind::NotFound,
        Some(ValidationError::WrongLifecycleState) => FaultKind::Transient,
        Some(ValidationError::NotInGroup) | None => failure.kind,
    };
    Failure { kind, ..failure }
}

impl Clients {
    /// Why the latest attempt of `group` to launch an instance failed, if it did.
    pub(crate) async fn launch_error(&self, group: &str) -> Result<Option<String>, Fault> {
        let request =
            self.scaling.describe_scaling_activities().auto_scaling_group_name(group).max_records(50);
        let step = format!("read the activities of {group} (autoscaling:DescribeScalingActivities)");
        Ok(latest_launch_error(
            self.session.read_optional(&step, || request.clone().send()).await?.activities(),
        ))
    }

    /// The id and status of an instance refresh that is under way in `group`.
    pub(crate) async fn active_refresh(&self, group: &str) -> Result<Option<String>, Fault> {
        // Only one can be active, and the newest come first.
        let request =
            self.scaling.describe_instance_refreshes().auto_scaling_group_name(group).max_records(10);
        let step = format!("read the instance refreshes of {group} (autoscaling:DescribeInstanceRefreshes)");
        let answer = self.session.read_optional(&step, || request.clone().send()).await?;
        Ok(answer.instance_refreshes().iter().find_map(|refresh| {
            let status = refresh.status().map_or("status unknown", |status| status.as_str());
            let ended = ["Successful", "Failed", "Cancelled", "RollbackFailed", "RollbackSuccessful"];
            let id = refresh.instance_refresh_id().unwrap_or_default();
            (!ended.contains(&status)).then(|| format!("{id} ({status})"))
        }))
    }

    /// Takes an instance out of `group`, which launches another. One that is not in it is no error.
    pub(crate) async fn detach(&self, group: &str, id: &InstanceId) -> Result<(), Fault> {
        let request =
            self.scaling.detach_instances().auto_scaling_group_name(group).instance_ids(id.as_str());
        let step = format!("detach {id} from {group} (autoscaling:DetachInstances)");
        let result = self.session.write(&step, request.should_decrement_desired_capacity(false).send()).await;
        succeed_if(result.map_err(reclassify), |failure| {
            failure.validation == Some(ValidationError::NotInGroup)
        })
    }

    /// Has an instance's group terminate and replace it, running its hooks. `NotFound` if no group has it.
    pub(crate) async fn terminate_in_group(&self, id: &InstanceId) -> Result<(), Fault> {
        let request = self.scaling.terminate_instance_in_auto_scaling_group().instance_id(id.as_str());
        let step = format!("terminate {id} (autoscaling:TerminateInstanceInAutoScalingGroup)");
        self.session
            .write(&step, request.should_decrement_desired_capacity(false).send())
            .await
            .map_err(reclassify)?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use aws_smithy_types::DateTime;

    use super::*;

    #[test]
    fn only_the_latest_launch_counts() {
        let activity = |time, description: &str, status: &str| {
            let activity = Activity::builder().start_time(DateTime::from_secs(time)).description(description);
            activity.status_code(status.into()).status_message("no capacity").build()
        };
        let failed = activity(2, "Launching a new EC2 instance.  Status Reason: no capacity", "Failed");
        let ended = activity(3, "Terminating EC2 instance: i-1", "Successful");
        let launched = activity(4, "Launching a new EC2 instance: i-2", "Successful");
        assert_eq!(latest_launch_error(&[ended, failed.clone()]).as_deref(), Some("no capacity"));
        assert_eq!(latest_launch_error(&[launched, failed]), None);
    }

    #[test]
    fn validation_errors_are_told_apart_by_their_wording() {
        let kind = |message| reclassify(Failure::from_response(400, "ValidationError", message, None)).kind;
        assert_eq!(kind("The instance i-1 is not in InService or Standby."), FaultKind::Transient);
        assert_eq!(kind("Instance Id not found - No managed instance found"), FaultKind::NotFound);
        assert_eq!(kind("AutoScalingGroup name not found"), FaultKind::Rejected);
    }
}
