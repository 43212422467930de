//! Lists all that a cluster has on AWS. Each kind of resource is listed by itself, so it fails by itself.

mod balancers;
mod ec2;
mod fields;
mod resource;
mod scaling;

use std::collections::BTreeSet;

use futures::{future::LocalBoxFuture, join};
use kops_model::{Fault, InstanceId};
use serde_json::{Value, json};

use self::resource::Found;
use super::{Clients, client::Failure, hosts::host};
use crate::{Hosts, Inventory, Kind, Progress, Resource};

impl Kind {
    /// The cluster's network.
    pub const VPCS: Self = Self::listed("vpcs", "vpc");
    /// The cluster's subnets.
    pub const SUBNETS: Self = Self::listed("subnets", "subnet");
    /// The cluster's load balancers, except for classic ones.
    pub const BALANCERS: Self = Self::listed("load-balancers", "load-balancer");
}

struct Collector<'a> {
    aws: &'a Clients,
    detailed: bool,
    report: &'a dyn Fn(Progress),
}

impl Inventory for Clients {
    fn cloud_name(&self) -> &'static str {
        "AWS"
    }

    fn hosts(&self) -> LocalBoxFuture<'_, Result<Hosts, Fault>> {
        Box::pin(Clients::hosts(self))
    }

    fn list_resources<'a>(&'a self, detailed: bool, report: &'a dyn Fn(Progress)) -> LocalBoxFuture<'a, ()> {
        Box::pin(self.inventory(detailed, report))
    }

    fn listing_section(&self, kind: Kind, found: &[Resource]) -> Option<(&'static str, Value)> {
        match kind {
            Kind::VPCS => Some(("vpc", json!({"id": found.first()?.id}))),
            Kind::SUBNETS => {
                let subnet = |it: &Resource| json!({"id": it.id, "zone": it.raw["AvailabilityZone"]});
                Some(("subnets", found.iter().map(subnet).collect()))
            }
            Kind::BALANCERS => {
                let balancer =
                    |it: &Resource| json!({"name": it.raw["LoadBalancerName"], "dnsName": it.raw["DNSName"]});
                let mut balancers: Vec<_> = found.iter().map(balancer).collect();
                balancers.sort_by(|a, b| a["name"].as_str().cmp(&b["name"].as_str()));
                Some(("loadBalancers", balancers.into()))
            }
            _ => None,
        }
    }

    fn console<'a>(&'a self, id: &'a InstanceId) -> LocalBoxFuture<'a, Result<String, Fault>> {
        Box::pin(Clients::console(self, id))
    }
}

impl Clients {
    /// Lists what kOps lists, and if `detailed` also scaling groups, launch templates, volumes, health and
    /// instances that do not run. Results and failures go to `report` as they arrive.
    pub(crate) async fn inventory(&self, detailed: bool, report: &dyn Fn(Progress)) {
        let collector = Collector { aws: self, detailed, report };
        let plain = |name, listed_as, work| collector.collect(Kind::listed(name, listed_as), work);
        join!(
            collector.network(),
            collector.instances(),
            collector.collect(Kind::SUBNETS, Box::pin(self.tagged(&ec2::SUBNETS))),
            collector.collect(Kind::BALANCERS, Box::pin(self.show_balancers())),
            plain("security-groups", "security-group", Box::pin(self.tagged(&ec2::SECURITY_GROUPS))),
            plain("network-interfaces", "network-interface", Box::pin(self.unattached_interfaces())),
            plain(
                "egress-only-internet-gateways",
                "egress-only-internet-gateway",
                Box::pin(self.tagged(&ec2::EGRESS_GATEWAYS))
            ),
            collector.collect_with_detail(
                (
                    Kind::listed("classic-load-balancers", "load-balancer"),
                    Box::pin(self.show_classic_balancers())
                ),
                ("classic-target-health", |all| Box::pin(self.classic_health(all))),
            ),
            collector.collect_with_detail(
                (Kind::listed("target-groups", "target-group"), Box::pin(self.target_groups())),
                ("target-health", |all| Box::pin(self.target_health(all))),
            ),
            collector.collect_with_detail(
                (Kind::extra("autoscaling-groups"), Box::pin(self.scaling_groups())),
                ("autoscaling-activities", |all| Box::pin(self.scaling_activities(all))),
            ),
            collector.collect_with_detail(
                (Kind::extra("launch-templates"), Box::pin(self.tagged(&ec2::TEMPLATES))),
                ("launch-template-versions", |all| Box::pin(self.template_versions(all))),
            ),
            collector.collect(Kind::extra("volumes"), Box::pin(self.tagged(&ec2::VOLUMES))),
        );
    }
}

impl<'a> Collector<'a> {
    /// Runs `work` if its kind is wanted, and reports the result. `None` if it is not wanted or fails.
    async fn collect(&self, kind: Kind, work: LocalBoxFuture<'a, Found>) -> Option<Vec<Resource>> {
        if kind.listed_as.is_none() && !self.detailed {
            return None;
        }
        (self.report)(Progress::Asked(kind));
        let mut found = work.await;
        if let Ok(found) = &mut found {
            found.sort_by(|a, b| a.id.cmp(&b.id));
            found.dedup_by(|a, b| a.id == b.id);
        }
        self.report_result(kind, found.clone());
        found.ok()
    }

    fn report_result(&self, kind: Kind, found: Found) {
        (self.report)(Progress::Answered(kind, found.map_err(Fault::from)));
    }

    /// Collects one kind, and then a detail of each of its resources.
    async fn collect_with_detail(
        &self,
        (kind, work): (Kind, LocalBoxFuture<'a, Found>),
        (detail, ask): (&'static str, impl FnOnce(Vec<Resource>) -> LocalBoxFuture<'a, Found>),
    ) {
        match self.collect(kind, work).await {
            Some(found) => _ = self.collect(Kind::extra(detail), ask(found)).await,
            None if self.detailed => (self.report)(Progress::Blocked(Kind::extra(detail), kind)),
            None => {}
        }
    }

    /// Tags find most of these. The VPC and the routes lead to those that someone else made.
    async fn network(&self) {
        let aws = self.aws;
        let vpcs = self.collect(Kind::VPCS, Box::pin(aws.tagged(&ec2::VPCS))).await.unwrap_or_default();
        let owned: BTreeSet<_> = vpcs.iter().filter(|vpc| aws.owns(vpc)).map(|vpc| vpc.id.clone()).collect();
        let vpcs: BTreeSet<_> = vpcs.into_iter().map(|vpc| vpc.id).collect();
        let routing = async {
            let tables = Box::pin(async move { aws.route_tables(&owned).await });
            let tables = self.collect(Kind::listed("route-tables", "route-table"), tables).await;
            let routed = ec2::routed_gateways(&tables.unwrap_or_default());
            self.collect(
                Kind::listed("nat-gateways", "nat-gateway"),
                Box::pin(async move { aws.nat_gateways(&routed).await }),
            )
            .await
        };
        let gateways = Box::pin(async move { aws.internet_gateways(&vpcs).await });
        join!(routing, self.collect(Kind::listed("internet-gateways", "internet-gateway"), gateways));
    }

    async fn instances(&self) {
        let (instances, images) = (Kind::listed("instances", "instance"), Kind::extra("images"));
        (self.report)(Progress::Asked(instances));
        let found = match self.aws.instance_elements().await {
            Ok(found) => found,
            Err(failure) => {
                self.report_result(instances, Err(failure));
                return (self.report)(Progress::Blocked(images, instances));
            }
        };
        let (running, stopped): (Vec<_>, _) =
            found.into_iter().partition(|it| it.text("instanceState/name") == Some("running"));
        let report_hosts = |images| {
            (self.report)(Progress::Running(running.iter().filter_map(|it| host(it, images)).collect()))
        };
        report_hosts(&[]);
        self.report_result(instances, Ok(running.iter().map(ec2::instance).collect()));
        if self.detailed {
            self.report_result(
                Kind::extra("stopped-instances"),
                Ok(stopped.iter().map(ec2::instance).collect()),
            );
        }
        (self.report)(Progress::Asked(images));
        let found = self.aws.images_of(&running).await;
        report_hosts(found.as_deref().unwrap_or_default());
        self.report_result(
            images,
            found.as_ref().map(|found| found.iter().map(ec2::image).collect()).map_err(Failure::clone),
        );
    }
}
