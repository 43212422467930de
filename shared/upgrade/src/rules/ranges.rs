//! The address ranges of the network, its pods and its services.

use std::net::Ipv4Addr;

use ipnet::{IpNet, Ipv4Net};

use crate::{
    context::Upgrade,
    field::Field,
    hit::{Hit, hits},
    report::Severity,
    rule::{Rule, When},
};

/// The default service range from kOps 1.28 on.
const DEFAULT_SERVICE_RANGE: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(100, 64, 0, 0), 13);

/// The non-masquerade range of a spec that names none.
const DEFAULT_NON_MASQUERADE_RANGE: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(100, 64, 0, 0), 10);

fn parse_cidr(field: &Field) -> Option<IpNet> {
    field.text().parse::<IpNet>().ok().map(|net| net.trunc())
}

/// Two CIDR ranges overlap only if one contains the other.
pub(super) fn overlap(a: IpNet, b: IpNet) -> bool {
    a.contains(&b) || b.contains(&a)
}

/// The IPv4 range that kOps takes the default pod and service ranges from.
fn non_masquerade_range(upgrade: &Upgrade) -> Option<Ipv4Net> {
    let field = upgrade.spec("nonMasqueradeCIDR");
    if field.is_set() {
        return field.text().parse::<Ipv4Net>().ok().map(|net| net.trunc());
    }
    // With these two plugins kOps derives it from the network, which only the cloud may know.
    let follows_network =
        ["amazonvpc", "gce"].iter().any(|plugin| upgrade.spec("networking").key(plugin).is_set());
    (!follows_network).then_some(DEFAULT_NON_MASQUERADE_RANGE)
}

/// The default service range before kOps 1.28: the first eighth of the non-masquerade range, up to a /12.
fn old_default_service_range(upgrade: &Upgrade) -> Option<Ipv4Net> {
    let whole = non_masquerade_range(upgrade)?;
    Ipv4Net::new(whole.network(), (whole.prefix_len() + 3).max(12)).ok()
}

/// The service range after the upgrade. Its default is known only if the non-masquerade range is IPv4.
fn service_range(upgrade: &Upgrade) -> Option<IpNet> {
    let field = upgrade.spec("serviceClusterIPRange");
    if field.is_set() {
        parse_cidr(&field)
    } else if upgrade.target_kops() >= 28 && non_masquerade_range(upgrade).is_some() {
        Some(DEFAULT_SERVICE_RANGE.into())
    } else {
        old_default_service_range(upgrade).map(IpNet::from)
    }
}

/// The pod range, which by default is the upper half of the non-masquerade range. With the Amazon VPC CNI
/// there is none, because pods get their addresses from the subnets.
fn pod_range(upgrade: &Upgrade) -> Option<IpNet> {
    if upgrade.spec("networking.amazonvpc").is_set() {
        return None;
    }
    let field = upgrade.spec("podCIDR");
    if field.is_set() {
        return parse_cidr(&field);
    }
    let whole = non_masquerade_range(upgrade)?;
    whole.subnets(whole.prefix_len() + 1).ok()?.nth(1).map(IpNet::from)
}

/// A hit if `field` overlaps the range of `users`, which are pods or services. A value that is not a CIDR
/// gives a hit that is marked as unknown.
fn hit_if_overlaps(field: &Field, users: &str, their_range: Option<IpNet>) -> Option<Hit> {
    let their_range = their_range?;
    if !field.is_set() {
        return None;
    }
    let Some(own_range) = parse_cidr(field) else {
        return Some(field.hit().unknown_because("it is not a CIDR"));
    };
    let hit = field.hit_if(overlap(own_range, their_range))?;
    Some(hit.with_detail(format!("{users} use {their_range}")))
}

fn pods_overlap_services(upgrade: &Upgrade) -> Vec<Hit> {
    let mut pod_fields = vec![upgrade.spec("podCIDR"), upgrade.spec("kubeControllerManager.clusterCIDR")];
    if upgrade.crosses_kops(7) && upgrade.spec("networking.calico").is_set() {
        // Before kOps 1.7, Calico gave pods addresses from the whole of this range.
        pod_fields.push(upgrade.spec("nonMasqueradeCIDR"));
    }
    let found = if pod_fields.iter().any(Field::is_set) {
        hits(pod_fields.iter().filter_map(|field| hit_if_overlaps(field, "services", service_range(upgrade))))
    } else {
        hits(hit_if_overlaps(&upgrade.spec("serviceClusterIPRange"), "pods", pod_range(upgrade)))
    };

    let kops_refuses = upgrade.target_kops() == 28 && upgrade.to.kops.patch().is_some_and(|patch| patch <= 4);
    if !kops_refuses {
        return found;
    }
    hits(found.into_iter().map(|hit| {
        hit.with_severity(Severity::Error)
            .with_release(28)
            .with_remedy("Use kOps 1.28.5 or later, which accepts the overlap")
    }))
}

fn subnets_overlap(upgrade: &Upgrade) -> Vec<Hit> {
    let (services, pods) = (service_range(upgrade), pod_range(upgrade));
    hits(upgrade.spec("subnets").items().iter().filter_map(|subnet| {
        let cidr = subnet.key("cidr");
        // A subnet's IPv6 range may also be given as an offset, such as `/64#1`.
        let ipv6 = Some(subnet.key("ipv6CIDR")).filter(|range| parse_cidr(range).is_some());
        hit_if_overlaps(&cidr, "services", services)
            .or_else(|| hit_if_overlaps(&cidr, "pods", pods))
            .or_else(|| hit_if_overlaps(&ipv6?, "services", services))
    }))
}

/// A hit if the cluster relies on the default service range, and the new default is another range.
fn changed_service_range(upgrade: &Upgrade) -> Option<Hit> {
    let in_use = old_default_service_range(upgrade)?;
    let field = upgrade.spec("serviceClusterIPRange");
    let hit = field.hit_if(!field.is_set() && in_use != DEFAULT_SERVICE_RANGE)?;
    Some(hit.with_remedy(format!("Set spec.serviceClusterIPRange: {in_use}")))
}

fn ranges_with_host_bits(upgrade: &Upgrade) -> Vec<Hit> {
    let mut ranges =
        Vec::from(["networkCIDR", "nonMasqueradeCIDR", "serviceClusterIPRange"].map(|key| upgrade.spec(key)));
    if upgrade.target_kops() >= 28 {
        ranges.push(upgrade.spec("podCIDR"));
    }
    let routes =
        upgrade.spec("subnets").items().into_iter().flat_map(|subnet| subnet.key("additionalRoutes").items());
    ranges.extend(routes.map(|route| route.key("cidr")));
    let has_host_bits = |range: &Field| range.text().parse::<IpNet>().is_ok_and(|net| net != net.trunc());
    hits(ranges.iter().filter_map(|range| range.hit_if(has_host_bits(range))))
}

pub(super) const RULES: &[Rule] = &[
    Rule {
        when: When::From,
        message: "The pod range overlaps the service range, so a pod can get a service's address",
        remedy: "Move pods to a range outside spec.serviceClusterIPRange (with Calico, a new IPPool), then roll the nodes",
        check: pods_overlap_services,
        ..Rule::warning("pod-service-overlap", 7)
    },
    Rule {
        when: When::Crossing,
        message: "The default service range becomes 100.64.0.0/13, which strands the services that exist",
        remedy: "Set spec.serviceClusterIPRange to the range in use",
        check: |upgrade| hits(changed_service_range(upgrade)),
        ..Rule::error("service-range-default", 28)
    },
    Rule {
        message: "kOps refuses a subnet that overlaps the service or pod range",
        remedy: "Move the subnet, spec.serviceClusterIPRange or spec.podCIDR so that they are apart",
        check: subnets_overlap,
        ..Rule::error("subnet-overlap", 28)
    },
    Rule {
        message: "kOps refuses a pod range outside spec.nonMasqueradeCIDR",
        remedy: "Widen spec.nonMasqueradeCIDR so that it holds the pod range",
        check: |upgrade| {
            let pods = upgrade.spec("podCIDR");
            let ranges = parse_cidr(&upgrade.spec("nonMasqueradeCIDR")).zip(parse_cidr(&pods));
            hits(pods.hit_if(ranges.is_some_and(|(whole, pods)| !whole.contains(&pods))))
        },
        ..Rule::error("pod-range-outside", 28)
    },
    Rule {
        message: "kOps refuses a range whose address is not the first of its network",
        remedy: "Write the first address, such as 100.64.0.0/10 for 100.64.0.1/10",
        check: ranges_with_host_bits,
        ..Rule::error("range-host-bits", 27)
    },
    Rule {
        message: "kOps refuses additional network ranges on any cloud but AWS",
        remedy: "Remove the field. The subnets must then lie in spec.networkCIDR",
        only_if: |upgrade| upgrade.runs_off("aws"),
        check: |upgrade| {
            let ranges = upgrade.spec("additionalNetworkCIDRs");
            hits(ranges.hit_if(!ranges.items().is_empty()))
        },
        ..Rule::error("additional-ranges-aws-only", 27)
    },
    Rule {
        message: "kOps refuses an additional network range that overlaps spec.nonMasqueradeCIDR",
        remedy: "Remove the range, or move spec.nonMasqueradeCIDR",
        only_if: |upgrade| {
            !upgrade.spec("networking.amazonvpc").is_set()
                && !upgrade.spec("networking.cilium.ipam").equals("eni")
        },
        check: |upgrade| {
            let (ranges, whole) = (
                upgrade.spec("additionalNetworkCIDRs").items(),
                non_masquerade_range(upgrade).map(IpNet::from),
            );
            hits(ranges.iter().filter_map(|range| hit_if_overlaps(range, "pods and services", whole)))
        },
        ..Rule::error("additional-range-overlap", 27)
    },
    Rule {
        message: "kOps refuses the API server's service range unless the cluster's is set to the same",
        remedy: "Set spec.serviceClusterIPRange to this range",
        check: |upgrade| {
            let of_cluster = upgrade.spec("serviceClusterIPRange").text();
            hits(upgrade.spec("kubeAPIServer.serviceClusterIPRange").hit_if_other_than(&of_cluster))
        },
        ..Rule::error("apiserver-service-range", 27)
    },
    Rule {
        when: When::Through(28),
        message: "With Docker and kubenet, this kOps refuses a kubelet whose non-masquerade range is not the cluster's",
        remedy: "Remove spec.kubelet.networkPluginName, which kOps sets itself",
        only_if: |upgrade| {
            upgrade.target_kubernetes() < 24
                && upgrade.spec("containerRuntime").equals("docker")
                && upgrade.spec("kubelet.networkPluginName").equals("kubenet")
        },
        check: |upgrade| {
            let of_cluster = upgrade.spec("nonMasqueradeCIDR").text();
            let kubelets = ["kubelet", "masterKubelet"].map(|key| upgrade.spec(key));
            let ranges = kubelets
                .iter()
                .filter(|kubelet| kubelet.is_set())
                .map(|kubelet| kubelet.key("nonMasqueradeCIDR"));
            hits(ranges.filter_map(|range| range.hit_if(!range.is_set() || !range.equals(&of_cluster))))
        },
        ..Rule::error("docker-kubenet-range", 27)
    },
];

#[cfg(test)]
mod tests {
    use super::{
        super::testing::{Case, assert_rules_fire_and_miss, case},
        *,
    };

    fn usual(more: &str) -> Case {
        case(&format!("{{nonMasqueradeCIDR: 100.64.0.0/10, {more}}}"))
    }

    #[test]
    fn each_rule_fires_and_has_a_near_miss() {
        let (overlap, default) = ("pod-service-overlap", "service-range-default");
        let subnet = |cidr: &str, more: &str| usual(&format!("subnets: [{{cidr: {cidr}}}], {more}"));
        let calico = || usual("networking: {calico: {}}");
        let ten = || case("nonMasqueradeCIDR: 10.0.0.0/16");
        assert_rules_fire_and_miss(
            RULES,
            [
                (overlap, usual("podCIDR: 100.64.0.0/11"), usual("podCIDR: 100.72.0.0/13")),
                (overlap, usual("kubeControllerManager: {clusterCIDR: 100.65.0.0/16}"), usual("")),
                (
                    overlap,
                    usual("serviceClusterIPRange: 100.96.0.0/16"),
                    usual("serviceClusterIPRange: 100.95.0.0/16"),
                ),
                (overlap, calico(), calico().kops(7, 8)),
                ("pod-range-outside", usual("podCIDR: 10.0.0.0/16"), usual("podCIDR: 100.96.0.0/11")),
                (default, ten(), usual("")),
                (default, ten().kops(27, 30), ten().kops(28, 30)),
                ("subnet-overlap", subnet("100.64.1.0/24", ""), subnet("100.72.0.0/24", "")),
                (
                    "subnet-overlap",
                    subnet("100.96.0.0/24", ""),
                    subnet("100.96.0.0/24", "networking: {amazonvpc: {}}"),
                ),
("subnet-overlap", case("subnets: [{cidr: 100.64.1.0/24}]"), case("subnets: [{cidr: 172.20.0.0/24, ipv6CIDR: '/64#1'}]")),
("subnet-overlap", case("{nonMasqueradeCIDR: 0.0.0.0/0, subnets: [{cidr: 172.20.0.0/24}]}"), case("{nonMasqueradeCIDR: 0.0.0.0/0, subnets: [{cidr: 10.0.0.0/24}]}")),
("range-host-bits", case("networkCIDR: 172.20.0.1/16"), case("networkCIDR: 172.20.0.0/16")),
("range-host-bits", case("podCIDR: 100.96.0.1/11").kops(27, 28), case("podCIDR: 100.96.0.1/11")),
("additional-ranges-aws-only", case("{cloudProvider: azure, additionalNetworkCIDRs: [10.1.0.0/16]}"), case("additionalNetworkCIDRs: [10.1.0.0/16]")),
("additional-range-overlap", case("additionalNetworkCIDRs: [100.64.0.0/16]"), usual("additionalNetworkCIDRs: [100.64.0.0/16], networking: {cilium: {ipam: eni}}")),
("apiserver-service-range", case("kubeAPIServer: {serviceClusterIPRange: 10.0.0.0/16}"), case("{serviceClusterIPRange: 10.0.0.0/16, kubeAPIServer: {serviceClusterIPRange: 10.0.0.0/16}}")),
("docker-kubenet-range", usual("containerRuntime: docker, kubelet: {networkPluginName: kubenet}").kubernetes(23, 23), usual("containerRuntime: docker, kubelet: {networkPluginName: kubenet, nonMasqueradeCIDR: 100.64.0.0/10}").kubernetes(23, 23)),
            ],
        );
    }

    #[test]
    fn overlapping_pods_are_a_warning_and_a_broken_range_is_unknown() {
        let found = |cidr: &str| usual(&format!("podCIDR: {cidr}")).findings("pod-service-overlap").remove(0);
        assert_eq!(found("100.64.0.0/10").severity, Severity::Warning);
        assert!(found("100.64/10").unknown);
    }

    #[test]
    fn the_remedy_names_the_service_range_in_use() {
        for (all, services) in [("10.0.0.0/16", "10.0.0.0/19"), ("10.0.0.0/8", "10.0.0.0/12")] {
            let found = case(&format!("nonMasqueradeCIDR: {all}")).findings("service-range-default");
            assert!(found[0].remedy.ends_with(services), "{found:?}");
        }
    }
}
