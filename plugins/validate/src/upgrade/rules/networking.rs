//! Network plugins and address ranges.

use std::net::Ipv4Addr;

use ipnet::{IpNet, Ipv4Net};

use crate::upgrade::{
    context::Upgrade,
    field::Field,
    hit::{Hit, hits},
    report::Severity,
    rule::{Rule, When},
};

/// The default service range from kOps 1.28 on.
const DEFAULT_SERVICE_RANGE: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(100, 64, 0, 0), 13);

fn parse_cidr(field: &Field) -> Option<IpNet> {
    field.text().parse::<IpNet>().ok().map(|net| net.trunc())
}

/// Two CIDR ranges overlap only if one contains the other.
pub(super) fn overlap(a: IpNet, b: IpNet) -> bool {
    a.contains(&b) || b.contains(&a)
}

/// The IPv4 range that kOps takes the default pod and service ranges from.
fn non_masquerade_range(upgrade: &Upgrade) -> Option<Ipv4Net> {
    upgrade.spec("nonMasqueradeCIDR").text().parse::<Ipv4Net>().ok().map(|net| net.trunc())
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
    let whole = non_masquerade_range(upgrade).filter(|whole| whole.prefix_len() > 0)?;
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
        hit_if_overlaps(&cidr, "services", services).or_else(|| hit_if_overlaps(&cidr, "pods", pods))
    }))
}

/// A hit if the cluster relies on the default service range, and the new default is another range.
fn changed_service_range(upgrade: &Upgrade) -> Option<Hit> {
    let in_use = old_default_service_range(upgrade)?;
    let field = upgrade.spec("serviceClusterIPRange");
    let hit = field.hit_if(!field.is_set() && in_use != DEFAULT_SERVICE_RANGE)?;
    Some(hit.with_remedy(format!("Set spec.serviceClusterIPRange: {in_use}")))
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
        message: "Calico moves its data from etcd to the Kubernetes API, which disrupts the pod network",
        remedy: "Back up etcd, plan for downtime and follow https://kops.sigs.k8s.io/etcd3-migration/",
        only_if: |upgrade| !upgrade.spec("networking.calico.majorVersion").equals("v3"),
        check: |upgrade| hits(upgrade.spec("networking.calico").hit_if_set()),
        ..Rule::error("calico-on-etcd", 12)
    },
    Rule {
        message: "Romana is no longer supported",
        remedy: "Move to another CNI, such as Cilium or Calico",
        check: |upgrade| hits(upgrade.spec("networking.romana").hit_if_set()),
        ..Rule::error("romana", 19)
    },
    Rule {
        message: "The Lyft VPC plugin is no longer supported",
        remedy: "Move to another CNI, such as Cilium or Calico",
        check: |upgrade| hits(upgrade.spec("networking.lyftvpc").hit_if_set()),
        ..Rule::error("lyft-vpc", 23)
    },
    Rule {
        message: "Weave is not supported from Kubernetes 1.23",
        remedy: "Move to another CNI, such as Cilium or Calico, while on Kubernetes 1.22",
        only_if: |upgrade| upgrade.target_kubernetes() >= 23,
        check: |upgrade| hits(upgrade.spec("networking.weave").hit_if_set()),
        ..Rule::error("weave", 23)
    },
    Rule {
        message: "Cilium stops writing each node's status into its network policies",
        remedy: "To keep that, set spec.networking.cilium.disableCNPStatusUpdates: false",
        only_if: |upgrade| upgrade.spec("networking.cilium").is_set(),
        check: |upgrade| hits(upgrade.spec("networking.cilium.disableCNPStatusUpdates").hit_if_unset()),
        ..Rule::info("cilium-policy-status", 23)
    },
    Rule {
        message: "External networking is not supported from Kubernetes 1.26",
        remedy: "Replace spec.networking.external with spec.networking.cni: {}",
        only_if: |upgrade| upgrade.target_kubernetes() >= 26,
        check: |upgrade| hits(upgrade.spec("networking.external").hit_if_set()),
        ..Rule::error("external-networking", 26)
    },
    Rule {
        message: "Canal is not supported from Kubernetes 1.28, and not at all from kOps 1.34",
        remedy: "Move to Calico while on Kubernetes 1.27",
        only_if: |upgrade| upgrade.target_kubernetes() >= 28 || upgrade.target_kops() >= 34,
        check: |upgrade| hits(upgrade.spec("networking.canal").hit_if_set()),
        ..Rule::error("canal", 28)
    },
    Rule {
        when: When::Through(31),
        message: "This kOps refuses Flannel from Kubernetes 1.28",
        remedy: "Stay on Kubernetes 1.27 until you use kOps 1.32, which accepts Flannel again, or move to another CNI",
        only_if: |upgrade| upgrade.target_kubernetes() >= 28,
        check: |upgrade| hits(upgrade.spec("networking.flannel").hit_if_set()),
        ..Rule::error("flannel", 28)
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
        let cni = |name: &str| case(&format!("networking: {{{name}: {{}}}}"));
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
                ("calico-on-etcd", calico(), case("networking: {calico: {majorVersion: v3}}")),
                ("romana", cni("romana"), cni("romana").kops(17, 18)),
                ("lyft-vpc", cni("lyftvpc"), cni("amazonvpc")),
                ("weave", cni("weave"), cni("weave").kubernetes(22, 22)),
                (
                    "cilium-policy-status",
                    cni("cilium"),
                    case("networking: {cilium: {disableCNPStatusUpdates: false}}"),
                ),
                ("external-networking", cni("external"), cni("external").kubernetes(25, 25)),
                ("canal", cni("canal"), cni("canal").kubernetes(27, 27)),
                ("canal", cni("canal").kops(33, 34).kubernetes(27, 27), cni("calico")),
                ("flannel", cni("flannel"), cni("flannel").kops(31, 32)),
                ("pod-range-outside", usual("podCIDR: 10.0.0.0/16"), usual("podCIDR: 100.96.0.0/11")),
                (default, ten(), usual("")),
                (default, ten().kops(27, 30), ten().kops(28, 30)),
                ("subnet-overlap", subnet("100.64.1.0/24", ""), subnet("100.72.0.0/24", "")),
                (
                    "subnet-overlap",
                    subnet("100.96.0.0/24", ""),
                    subnet("100.96.0.0/24", "networking: {amazonvpc: {}}"),
                ),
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
