//! Subnets that kOps refuses, though an earlier release accepted them.

use crate::{
    context::Upgrade,
    field::Field,
    hit::{Hit, hits},
    rule::Rule,
};

fn in_subnets<'a>(upgrade: &Upgrade<'a>, key: &str) -> Vec<Field<'a>> {
    upgrade.spec("subnets").items().iter().map(|subnet| subnet.key(key)).collect()
}

/// Hits on the subnets that have no region, or another one than the first that has one.
fn missing_or_mixed_regions(upgrade: &Upgrade) -> Vec<Hit> {
    let regions = in_subnets(upgrade, "region");
    let first = regions.iter().find(|region| region.is_set()).map(Field::text);
    hits(regions.iter().filter_map(|region| region.hit_if(Some(region.text()) != first)))
}

pub(super) const RULES: &[Rule] = &[
    Rule {
        message: "kOps refuses a subnet whose type is not Public, Private, Utility or DualStack",
        remedy: "Set the type",
        only_if: |upgrade| upgrade.runs_off("aws"),
        check: |upgrade| {
            let is_known =
                |kind: &Field| ["Public", "Private", "Utility", "DualStack"].iter().any(|it| kind.equals(it));
            hits(in_subnets(upgrade, "type").iter().filter_map(|kind| kind.hit_if(!is_known(kind))))
        },
        ..Rule::error("subnet-type", 24)
    },
    Rule {
        message: "On OpenStack, kOps refuses a Public subnet without an external network",
        remedy: "Make the subnet Private, or set spec.cloudConfig.openstack.router.externalNetwork",
        only_if: |upgrade| {
            upgrade.runs_on("openstack")
                && !upgrade.spec("cloudConfig.openstack.router.externalNetwork").is_present()
        },
        check: |upgrade| {
            hits(in_subnets(upgrade, "type").iter().filter_map(|kind| kind.hit_if_equals("Public")))
        },
        ..Rule::error("openstack-public-subnet", 27)
    },
    Rule {
        message: "On Azure and DigitalOcean, kOps refuses subnets unless all name the same region",
        remedy: "Set each subnet's region",
        only_if: |upgrade| upgrade.runs_on("azure") || upgrade.runs_on("digitalocean"),
        check: missing_or_mixed_regions,
        ..Rule::error("subnet-region", 28)
    },
    Rule {
        message: "On GCE with a load balancer for the API, kOps' update fails for a shared subnet that names no range",
        remedy: "Set the subnet's cidr to its real range",
        only_if: |upgrade| {
            upgrade.runs_on("gce")
                && upgrade.spec("api.loadBalancer").is_set()
                && !upgrade.spec("networking.gce").is_set()
        },
        check: |upgrade| {
            let subnets = upgrade.spec("subnets").items();
            let shared = subnets.iter().filter(|subnet| subnet.key("id").is_set());
            hits(shared.filter_map(|subnet| subnet.key("cidr").hit_if_unset()))
        },
        ..Rule::error("gce-subnet-range", 29)
    },
];

#[cfg(test)]
mod tests {
    use super::super::testing::{assert_rules_fire_and_miss, case};

    #[test]
    fn each_rule_fires_and_has_a_near_miss() {
        let on = |cloud: &str, subnets: &str, more: &str| {
            case(&format!("{{cloudProvider: {cloud}, subnets: [{subnets}], {more}}}"))
        };
        let router = "cloudConfig: {openstack: {router: {externalNetwork: ''}}}";
        let balancer = "api: {loadBalancer: {type: Public}}";
        assert_rules_fire_and_miss(
            super::RULES,
            [
                ("subnet-type", on("gce", "{name: a}", ""), on("gce", "{type: Private}", "")),
                (
                    "openstack-public-subnet",
                    on("openstack", "{type: Public}", ""),
                    on("openstack", "{type: Public}", router),
                ),
                (
                    "subnet-region",
                    on("azure", "{region: a}, {}", ""),
                    on("azure", "{region: a}, {region: a}", ""),
                ),
                ("subnet-region", on("digitalocean", "{region: a}, {region: b}", ""), on("aws", "{}", "")),
                (
                    "gce-subnet-range",
                    on("gce", "{id: shared}", balancer),
                    on("gce", "{id: shared, cidr: 10.0.0.0/20}", balancer),
                ),
            ],
        );
    }
}
