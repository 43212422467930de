//! Reads, registers and deregisters the backends of target groups and classic load balancers.

use aws_sdk_elasticloadbalancing::types::Instance;
use aws_sdk_elasticloadbalancingv2::types::TargetDescription;
use kops_model::{
    Fault, InstanceId,
    cloud::{Backend, BackendState},
};
use kops_provider::aws::LoadBalancer;

use super::{
    Clients,
    client::{Failure, failure::succeed_if},
};

fn is_deleted(failure: &Failure) -> bool {
    matches!(failure.code(), "TargetGroupNotFound" | "LoadBalancerNotFound")
}

/// `unhealthy.draining` is not a deregistration. It is a registered target that has failed its health
/// checks, whose open connections a network load balancer keeps for up to 100 hours.
fn target_state(state: Option<&str>) -> BackendState {
    match state {
        Some("healthy") => BackendState::Healthy,
        Some("draining") => BackendState::Draining,
        Some("unused") => BackendState::Unused,
        _ => BackendState::Unhealthy,
    }
}

/// A classic balancer calls an instance `InService` while it drains. Only the description tells.
fn classic_state(state: Option<&str>, description: &str) -> BackendState {
    match state {
        _ if description.contains("deregistration currently in progress") => BackendState::Draining,
        _ if description.contains("not currently registered") => BackendState::Unused,
        Some("InService") => BackendState::Healthy,
        _ => BackendState::Unhealthy,
    }
}

fn classic_instance(id: &InstanceId) -> Instance {
    Instance::builder().instance_id(id.as_str()).build()
}

fn description(id: &InstanceId, port: Option<u16>) -> TargetDescription {
    TargetDescription::builder().id(id.as_str()).set_port(port.map(i32::from)).build()
}

impl Clients {
    /// What is registered with `balancer`. Nothing, if it has been deleted.
    pub(crate) async fn targets(&self, balancer: &LoadBalancer) -> Result<Vec<Backend>, Fault> {
        let step = |action| format!("read the targets of {balancer} (elasticloadbalancing:{action})");
        let found = match balancer {
            LoadBalancer::TargetGroup(arn) => {
                let request = self.elbv2().describe_target_health().target_group_arn(arn);
                self.session.read(&step("DescribeTargetHealth"), || request.clone().send()).await.map(
                    |answer| {
                        let targets = answer.target_health_descriptions().iter().filter_map(|entry| {
                            let (target, health) = (entry.target()?, entry.target_health());
                            let state =
                                target_state(health.and_then(|health| Some(health.state()?.as_str())));
                            let port = target.port().and_then(|port| port.try_into().ok());
                            Some(Backend { id: target.id()?.into(), port, state })
                        });
                        targets.collect()
                    },
                )
            }
            LoadBalancer::Classic(name) => {
                let request = self.elb().describe_instance_health().load_balancer_name(name);
                self.session.read(&step("DescribeInstanceHealth"), || request.clone().send()).await.map(
                    |answer| {
                        let targets = answer.instance_states().iter().filter_map(|entry| {
                            let state = classic_state(entry.state(), entry.description().unwrap_or_default());
                            Some(Backend { id: entry.instance_id()?.into(), port: None, state })
                        });
                        targets.collect()
                    },
                )
            }
        };
        found.or_else(|failure| if is_deleted(&failure) { Ok(Vec::new()) } else { Err(failure.into()) })
    }

    /// Stops `balancer` from sending new traffic to `targets`. One that has been deleted is no error.
    pub(crate) async fn deregister(&self, balancer: &LoadBalancer, targets: &[Backend]) -> Result<(), Fault> {
        if targets.is_empty() {
            return Ok(());
        }
        let ids = targets.iter().map(|target| target.id.as_str()).collect::<Vec<_>>().join(", ");
        let step = |action| format!("deregister {ids} from {balancer} (elasticloadbalancing:{action})");
        match balancer {
            LoadBalancer::TargetGroup(arn) => {
                let targets = targets.iter().map(|target| description(&target.id, target.port)).collect();
                let request =
                    self.elbv2().deregister_targets().target_group_arn(arn).set_targets(Some(targets));
                succeed_if(self.session.write(&step("DeregisterTargets"), request.send()).await, is_deleted)
            }
            LoadBalancer::Classic(name) => {
                let instances = targets.iter().map(|target| classic_instance(&target.id)).collect();
                let request = self.elb().deregister_instances_from_load_balancer().load_balancer_name(name);
                let request = request.set_instances(Some(instances)).send();
                succeed_if(
                    self.session.write(&step("DeregisterInstancesFromLoadBalancer"), request).await,
                    is_deleted,
                )
            }
        }
    }

    /// Registers `targets` with `balancer`, each on its own port. Their states are ignored.
    pub(crate) async fn register(&self, balancer: &LoadBalancer, targets: &[Backend]) -> Result<(), Fault> {
        if targets.is_empty() {
            return Ok(());
        }
        let ids = targets.iter().map(|target| target.id.as_str()).collect::<Vec<_>>().join(", ");
        let step = |action| format!("register {ids} with {balancer} (elasticloadbalancing:{action})");
        match balancer {
            LoadBalancer::TargetGroup(arn) => {
                let targets = targets.iter().map(|target| description(&target.id, target.port)).collect();
                let request =
                    self.elbv2().register_targets().target_group_arn(arn).set_targets(Some(targets));
                self.session.write(&step("RegisterTargets"), request.send()).await?;
            }
            LoadBalancer::Classic(name) => {
                let instances = targets.iter().map(|target| classic_instance(&target.id)).collect();
                let request = self.elb().register_instances_with_load_balancer().load_balancer_name(name);
                let request = request.set_instances(Some(instances)).send();
                self.session.write(&step("RegisterInstancesWithLoadBalancer"), request).await?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_state_is_unhealthy() {
        assert_eq!(target_state(Some("new")), BackendState::Unhealthy);
        assert_eq!(target_state(None), BackendState::Unhealthy);
        assert_eq!(classic_state(Some("Unknown"), "N/A"), BackendState::Unhealthy);
    }

    #[test]
    fn only_a_deregistered_target_is_draining() {
        assert_eq!(target_state(Some("draining")), BackendState::Draining);
        assert_eq!(target_state(Some("unhealthy.draining")), BackendState::Unhealthy);
        let description = "Instance deregistration currently in progress.";
        assert_eq!(classic_state(Some("InService"), description), BackendState::Draining);
    }
}
