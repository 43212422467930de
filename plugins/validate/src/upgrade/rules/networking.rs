//! Network plugins and address ranges.

use std::net::Ipv4Addr;

use ipnet::{IpNet, Ipv4Net};

use super::{Hit, Rule, Severity, Upgrade, When, hits};
use crate::upgrade::field::Field;

/// The default service range from kOps 1.28 on.
const SERVICES: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(100, 64, 0, 0), 13);

fn range(field: &Field) -> Option<IpNet> {
    field.text().parse::<IpNet>().ok().map(|net| net.trunc())
}

pub(super) fn overlap(a: IpNet, b: IpNet) -> bool {
    a.contains(&b) || b.contains(&a)
}

/// The IPv4 range that kOps cuts its defaults from.
fn non_masquerade(upgrade: &Upgrade) -> Option<Ipv4Net> {
    upgrade.spec("nonMasqueradeCIDR").text().parse::<Ipv4Net>().ok().map(|net| net.trunc())
}

/// The default service range before 1.28: the first eighth, and no more than a /12.
fn old_default_services(upgrade: &Upgrade) -> Option<Ipv4Net> {
    let all = non_masquerade(upgrade)?;
    Ipv4Net::new(all.network(), (all.prefix_len() + 3).max(12)).ok()
}

fn services(upgrade: &Upgrade) -> Option<IpNet> {
    match upgrade.spec("serviceClusterIPRange") {
        field if field.is_set() => range(&field),
        _ if upgrade.target_kops() >= 28 => non_masquerade(upgrade).map(|_| SERVICES.into()),
        _ => old_default_services(upgrade).map(IpNet::from),
    }
}

/// By default pods get the upper half of the non-masquerade range.
fn pods(upgrade: &Upgrade) -> Option<IpNet> {
    if upgrade.spec("podCIDR").is_set() {
        return range(&upgrade.spec("podCIDR"));
    }
    let all = non_masquerade(upgrade).filter(|all| all.prefix_len() > 0)?;
    all.subnets(all.prefix_len() + 1).ok()?.nth(1).map(IpNet::from)
}

/// A hit if `field` overlaps `other`, and an unknown one if it holds no range.
fn hit_if_overlaps(field: &Field, what: &str, other: Option<IpNet>) -> Option<Hit> {
    let other = other.filter(|_| field.is_set())?;
    match range(field) {
        Some(own) => overlap(own, other).then(|| field.hit().with_detail(format!("{what} use {other}"))),
        None => Some(field.hit().unknown_because("it is not a CIDR")),
    }
}

fn pods_overlap_services(upgrade: &Upgrade) -> Vec<Hit> {
    let mut fields = vec![upgrade.spec("podCIDR"), upgrade.spec("kubeControllerManager.clusterCIDR")];
    if upgrade.crosses_kops(7) && upgrade.spec("networking.calico").is_set() {
        // Calico's pool used to be the whole of this range.
        fields.push(upgrade.spec("nonMasqueradeCIDR"));
    }
    let mut found =
        hits(fields.iter().filter_map(|field| hit_if_overlaps(field, "services", services(upgrade))));
    if fields.iter().all(|field| !field.is_set()) && !upgrade.spec("networking.amazonvpc").is_set() {
        found.extend(hit_if_overlaps(&upgrade.spec("serviceClusterIPRange"), "pods", pods(upgrade)));
    }
    let refused = upgrade.target_kops() == 28 && upgrade.to.kops.patch().is_some_and(|patch| patch <= 4);
    let error = |hit: Hit| {
        hit.with_severity(Severity::Error)
            .with_release(28)
            .with_remedy("Use kOps 1.28.5 or later, which accepts the overlap")
    };
    if refused { hits(found.into_iter().map(error)) } else { found }
}

fn subnets_overlap(upgrade: &Upgrade) -> Vec<Hit> {
    let pods = pods(upgrade).filter(|_| !upgrade.spec("networking.amazonvpc").is_set());
    let check = |subnet: &Field| {
        let cidr = subnet.key("cidr");
        hit_if_overlaps(&cidr, "services", services(upgrade)).or_else(|| hit_if_overlaps(&cidr, "pods", pods))
    };
    hits(upgrade.spec("subnets").items().iter().filter_map(check))
}

/// A hit if the cluster uses this network plugin with this Kubernetes minor or a later one.
fn plugin_from(upgrade: &Upgrade, name: &str, kubernetes: u64) -> Vec<Hit> {
    hits(
        upgrade
            .spec("networking")
            .key(name)
            .hit_if_set()
            .filter(|_| upgrade.target_kubernetes() >= kubernetes),
    )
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
        check: |upgrade| {
            let calico = upgrade.spec("networking.calico");
            hits(calico.hit_if_set().filter(|_| !calico.key("majorVersion").equals("v3")))
        },
        ..Rule::error("calico-on-etcd", 12)
    },
    Rule {
        message: "Romana is no longer supported",
        remedy: "Move to another CNI, such as Cilium or Calico",
        check: |upgrade| plugin_from(upgrade, "romana", 0),
        ..Rule::error("romana", 19)
    },
    Rule {
        message: "The Lyft VPC plugin is no longer supported",
        remedy: "Move to another CNI, such as Cilium or Calico",
        check: |upgrade| plugin_from(upgrade, "lyftvpc", 0),
        ..Rule::error("lyft-vpc", 23)
    },
    Rule {
        message: "Weave is not supported from Kubernetes 1.23",
        remedy: "Move to another CNI, such as Cilium or Calico, while on Kubernetes 1.22",
        check: |upgrade| plugin_from(upgrade, "weave", 23),
        ..Rule::error("weave", 23)
    },
    Rule {
        message: "Cilium stops writing each node's status into its network policies",
        remedy: "To keep that, set spec.networking.cilium.disableCNPStatusUpdates: false",
        check: |upgrade| {
            let cilium = upgrade.spec("networking.cilium");
            hits(cilium.key("disableCNPStatusUpdates").hit_if_unset().filter(|_| cilium.is_set()))
        },
        ..Rule::info("cilium-policy-status", 23)
    },
    Rule {
        message: "External networking is not supported from Kubernetes 1.26",
        remedy: "Replace spec.networking.external with spec.networking.cni: {}",
        check: |upgrade| plugin_from(upgrade, "external", 26),
        ..Rule::error("external-networking", 26)
    },
    Rule {
        message: "Canal is not supported from Kubernetes 1.28, and not at all from kOps 1.34",
        remedy: "Move to Calico while on Kubernetes 1.27",
        check: |upgrade| plugin_from(upgrade, "canal", if upgrade.target_kops() >= 34 { 0 } else { 28 }),
        ..Rule::error("canal", 28)
    },
    Rule {
        when: When::Through(31),
        message: "This kOps refuses Flannel from Kubernetes 1.28",
        remedy: "Stay on Kubernetes 1.27 until you use kOps 1.32, which accepts Flannel again, or move to another CNI",
        check: |upgrade| plugin_from(upgrade, "flannel", 28),
        ..Rule::error("flannel", 28)
    },
    Rule {
        when: When::Crossing,
        message: "The default service range becomes 100.64.0.0/13, which strands the services that exist",
        remedy: "Set spec.serviceClusterIPRange to the range in use",
        check: |upgrade| {
            let moved = old_default_services(upgrade).filter(|old| *old != SERVICES);
            let unset = upgrade.spec("serviceClusterIPRange").hit_if_unset();
            hits(
                unset
                    .zip(moved)
                    .map(|(hit, old)| hit.with_remedy(format!("Set spec.serviceClusterIPRange: {old}"))),
            )
        },
        ..Rule::error("service-range-default", 28)
    },
    Rule {
        message: "kOps refuses a subnet that overlaps the service or pod range",
        remedy: "Move the subnet, spec.serviceClusterIPRange or spec.podCIDR so that they are apart",
        check: subnets_overlap,
        ..Rule::error("subnet-overlap", 28)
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
    fn each_rule_fires_and_just_misses() {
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
