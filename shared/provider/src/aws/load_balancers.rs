//! Target groups and Classic Load Balancers, as load balancers with backends.

use std::fmt;

use async_trait::async_trait;
use kops_model::{
    Fault,
    cloud::{Backend, Balancer},
};

use super::{Api, AwsProvider, LoadBalancer};
use crate::LoadBalancers;

const TARGET_GROUP: &str = "target group";

impl From<&LoadBalancer> for Balancer {
    fn from(balancer: &LoadBalancer) -> Self {
        match balancer {
            // The ARN ends in `targetgroup/<name>/<id>`.
            LoadBalancer::TargetGroup(arn) => {
                Self::new(TARGET_GROUP, arn.split('/').nth(1).unwrap_or(arn), arn)
            }
            LoadBalancer::Classic(name) => Self::new("load balancer", name, name),
        }
    }
}

impl From<&Balancer> for LoadBalancer {
    fn from(balancer: &Balancer) -> Self {
        let id = balancer.id.clone();
        if balancer.kind == TARGET_GROUP { Self::TargetGroup(id) } else { Self::Classic(id) }
    }
}

impl fmt::Display for LoadBalancer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Balancer::from(self).fmt(f)
    }
}

#[async_trait(?Send)]
impl<A: Api> LoadBalancers for AwsProvider<A> {
    async fn backends(&self, balancer: &Balancer) -> Result<Vec<Backend>, Fault> {
        self.api.targets(&balancer.into()).await
    }

    async fn deregister(&self, balancer: &Balancer, backends: &[Backend]) -> Result<(), Fault> {
        self.api.deregister(&balancer.into(), backends).await
    }

    async fn register(&self, balancer: &Balancer, backends: &[Backend]) -> Result<(), Fault> {
        self.api.register(&balancer.into(), backends).await
    }

    fn register_command(&self, balancer: &Balancer, backends: &[Backend]) -> String {
        match balancer.into() {
            LoadBalancer::TargetGroup(arn) => {
                let target = |Backend { id, port, .. }: &Backend| match port {
                    Some(port) => format!(" Id={id},Port={port}"),
                    None => format!(" Id={id}"),
                };
                let targets: String = backends.iter().map(target).collect();
                format!("aws elbv2 register-targets --target-group-arn {arn} --targets{targets}")
            }
            LoadBalancer::Classic(name) => {
                let ids: String = backends.iter().map(|backend| format!(" {}", backend.id)).collect();
                format!(
                    "aws elb register-instances-with-load-balancer --load-balancer-name {name} --instances{ids}"
                )
            }
        }
    }
}
