//! Settings of the Kubernetes components that kOps refuses, though an earlier release accepted them.

use std::path::Path;

use crate::{
    context::Upgrade,
    field::Field,
    hit::{Hit, hits},
    rule::Rule,
};

fn critical_grace_without_total(upgrade: &Upgrade) -> Vec<Hit> {
    let critical = upgrade.in_cluster_kubelets("shutdownGracePeriodCriticalPods");
    let pairs = critical.iter().zip(upgrade.in_cluster_kubelets("shutdownGracePeriod"));
    hits(pairs.filter_map(|(critical, total)| critical.hit_if(critical.is_set() && !total.is_set())))
}

fn audit_webhook_apart_from_policy(upgrade: &Upgrade) -> Option<Hit> {
    let webhook = upgrade.spec("kubeAPIServer.auditWebhookConfigFile");
    let policy = upgrade.spec("kubeAPIServer.auditPolicyFile");
    let share_a_folder = Path::new(&webhook.text()).parent() == Path::new(&policy.text()).parent();
    webhook.hit_if(webhook.is_set() && !share_a_folder)
}

pub(super) const RULES: &[Rule] = &[
    Rule {
        message: "From Kubernetes 1.20, kOps refuses the kubelet's CFS quota period",
        remedy: "Remove the field",
        only_if: |upgrade| upgrade.target_kubernetes() >= 20,
        check: |upgrade| {
            hits(upgrade.in_cluster_kubelets("cpuCFSQuotaPeriod").iter().filter_map(Field::hit_if_set))
        },
        ..Rule::error("cfs-quota-period", 23)
    },
    Rule {
        message: "kOps refuses a shutdown grace period for critical pods without one for all pods",
        remedy: "Set shutdownGracePeriod beside it, to at least the same time",
        check: critical_grace_without_total,
        ..Rule::error("shutdown-grace-period", 23)
    },
    Rule {
        message: "From Kubernetes 1.26, kOps refuses the old list of admission plugins",
        remedy: "Move the list to spec.kubeAPIServer.enableAdmissionPlugins",
        only_if: |upgrade| upgrade.target_kubernetes() >= 26,
        check: |upgrade| {
            let plugins = upgrade.spec("kubeAPIServer.admissionControl");
            hits(plugins.hit_if(!plugins.items().is_empty()))
        },
        ..Rule::error("admission-control", 26)
    },
    Rule {
        message: "kOps refuses an audit webhook unless an audit policy is in the same folder",
        remedy: "Set spec.kubeAPIServer.auditPolicyFile to a file in that folder",
        check: |upgrade| hits(audit_webhook_apart_from_policy(upgrade)),
        ..Rule::error("audit-webhook-folder", 26)
    },
    Rule {
        message: "kOps refuses bootstrap tokens",
        remedy: "Remove the field. Nodes get their certificates from kops-controller",
        check: |upgrade| {
            let kubeconfigs = upgrade
                .in_cluster_kubelets("bootstrapKubeconfig")
                .into_iter()
                .filter_map(|it| it.hit_if_set());
            hits(kubeconfigs.chain(upgrade.spec("kubeAPIServer.enableBootstrapTokenAuth").hit_if_true()))
        },
        ..Rule::error("bootstrap-tokens", 28)
    },
    Rule {
        message: "From Kubernetes 1.25, kOps refuses the old name of the signing duration",
        remedy: "Rename the field to clusterSigningDuration",
        only_if: |upgrade| upgrade.target_kubernetes() >= 25,
        check: |upgrade| {
            hits(upgrade.spec("kubeControllerManager.experimentalClusterSigningDuration").hit_if_set())
        },
        ..Rule::error("signing-duration", 29)
    },
    Rule {
        message: "kOps refuses the scheduler's policy ConfigMap setting, even when it is false",
        remedy: "Remove the field, and put any policy in a KubeSchedulerConfiguration",
        check: |upgrade| hits(upgrade.spec("kubeScheduler.usePolicyConfigMap").hit_if_set()),
        ..Rule::error("scheduler-policy", 29)
    },
    Rule {
        message: "kOps no longer takes the old name of the kubelet's unsafe sysctls",
        remedy: "Rename the field to allowedUnsafeSysctls",
        check: |upgrade| {
            let lists = upgrade.in_kubelet_configs("experimentalAllowedUnsafeSysctls");
            hits(lists.iter().filter_map(|list| list.hit_if(!list.items().is_empty())))
        },
        ..Rule::error("unsafe-sysctls-name", 23)
    },
    Rule {
        message: "Kubernetes 1.21 removed the kubelet's flag for cAdvisor's JSON endpoints",
        remedy: "Remove the field, even if it is false",
        only_if: |upgrade| upgrade.target_kubernetes() >= 21,
        check: |upgrade| {
            hits(
                upgrade
                    .in_kubelet_configs("enableCadvisorJsonEndpoints")
                    .iter()
                    .filter_map(Field::hit_if_set),
            )
        },
        ..Rule::error("cadvisor-json-endpoints", 21)
    },
    Rule {
        fix_with_kops: Some(36),
        message: "kOps refuses an etcd image without a version. Earlier releases ignored the image",
        remedy: "Remove the field with kOps 1.36 or older, since 1.37 refuses that edit",
        check: |upgrade| {
            let etcds = upgrade.spec("etcdClusters").items();
            let unpinned = etcds.iter().filter(|etcd| !etcd.key("version").is_set());
            hits(unpinned.filter_map(|etcd| etcd.key("image").hit_if_set()))
        },
        ..Rule::error("etcd-image", 37)
    },
];

#[cfg(test)]
mod tests {
    use super::super::testing::{assert_rules_fire_and_miss, case};

    #[test]
    fn each_rule_fires_and_has_a_near_miss() {
        let api = |fields: &str| case(&format!("kubeAPIServer: {{{fields}}}"));
        let kubelet = |fields: &str| case(&format!("kubelet: {{{fields}}}"));
        let quota = || kubelet("cpuCFSQuotaPeriod: 10ms");
        let critical = |more: &str| kubelet(&format!("shutdownGracePeriodCriticalPods: 10s, {more}"));
        let admission = || api("admissionControl: [NodeRestriction]");
        let webhook = |more: &str| api(&format!("auditWebhookConfigFile: /audit/hook.yaml, {more}"));
        let signing = || case("kubeControllerManager: {experimentalClusterSigningDuration: 1h}");
        assert_rules_fire_and_miss(
            super::RULES,
            [
                ("cfs-quota-period", quota(), quota().kubernetes(19, 19)),
                ("shutdown-grace-period", critical(""), critical("shutdownGracePeriod: 30s")),
                ("admission-control", admission(), admission().kubernetes(25, 25)),
                ("admission-control", admission(), api("admissionControl: []")),
                ("audit-webhook-folder", webhook(""), api("auditPolicyFile: /audit/policy.yaml")),
                (
                    "audit-webhook-folder",
                    webhook("auditPolicyFile: /srv/policy.yaml"),
                    webhook("auditPolicyFile: /audit/policy.yaml"),
                ),
                (
                    "bootstrap-tokens",
                    api("enableBootstrapTokenAuth: true"),
                    api("enableBootstrapTokenAuth: false"),
                ),
                ("bootstrap-tokens", case("masterKubelet: {bootstrapKubeconfig: /a}"), kubelet("")),
                ("signing-duration", signing(), signing().kubernetes(24, 24)),
                (
                    "scheduler-policy",
                    case("kubeScheduler: {usePolicyConfigMap: false}"),
                    case("kubeScheduler: {}"),
                ),
                (
                    "unsafe-sysctls-name",
                    kubelet("experimentalAllowedUnsafeSysctls: [a]"),
                    kubelet("allowedUnsafeSysctls: [a]"),
                ),
                (
                    "cadvisor-json-endpoints",
                    kubelet("enableCadvisorJsonEndpoints: false"),
                    kubelet("enableCadvisorJsonEndpoints: false").kubernetes(20, 20),
                ),
                (
                    "etcd-image",
                    case("etcdClusters: [{image: etcd}]"),
                    case("etcdClusters: [{image: etcd, version: 3.6.5}]"),
                ),
            ],
        );
    }
}
