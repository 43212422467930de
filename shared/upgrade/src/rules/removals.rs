//! Flags, values, admission plugins and APIs that Kubernetes has removed, and that a spec can still ask for.
//!
//! The last number of each row is the first Kubernetes minor without it. docs/upgrade.md gives the sources.

use crate::{
    context::Upgrade,
    field::Field,
    hit::{Hit, hits},
    rule::{Rule, When},
};

const FLAGS_PAGE: Option<&str> = Some("https://kubernetes.io/docs/reference/command-line-tools-reference/");
const APIS_PAGE: Option<&str> = Some("https://kubernetes.io/docs/reference/using-api/deprecation-guide/");

/// Fields that kOps passes as a flag. A field that kOps refuses by itself has a rule of its own.
const FLAGS: &[(&str, u64)] = &[
    ("kubeAPIServer.auditDynamicConfiguration", 19),
    ("kubeAPIServer.basicAuthFile", 19),
    ("kubeControllerManager.horizontalPodAutoscalerUseRestClients", 22),
    ("kubelet.seccompProfileRoot", 23),
    ("kubeAPIServer.address", 24),
    ("kubeAPIServer.experimentalEncryptionProviderConfig", 24),
    ("kubeAPIServer.insecureBindAddress", 24),
    ("kubelet.imagePullProgressDeadline", 24),
    ("kubeControllerManager.podEvictionTimeout", 27),
    ("kubeControllerManager.horizontalPodAutoscalerDownscaleDelay", 31),
    ("kubeControllerManager.horizontalPodAutoscalerUpscaleDelay", 31),
    ("kubeAPIServer.cloudProvider", 33),
    ("kubelet.registerSchedulable", 34),
    ("kubeControllerManager.concurrentServiceSyncs", 37),
];

/// What takes the place of some of those fields.
const SUCCESSORS: &[(&str, &str)] = &[
    ("kubeAPIServer.address", "bindAddress"),
    ("kubeAPIServer.experimentalEncryptionProviderConfig", "encryptionProviderConfig"),
    ("kubeControllerManager.podEvictionTimeout", "spec.kubeAPIServer.defaultUnreachableTolerationSeconds"),
    (
        "kubeControllerManager.horizontalPodAutoscalerDownscaleDelay",
        "horizontalPodAutoscalerDownscaleStabilization",
    ),
];

/// Fields, and values that they no longer take. For a list, these are items, which may start with a `-`.
const VALUES: &[(&str, &[&str], u64)] = &[
    ("kubeControllerManager.leaderElection.leaderElectResourceLock", &["endpoints", "configmaps"], 24),
    ("kubeProxy.proxyMode", &["userspace"], 26),
    (
        "kubeControllerManager.leaderElection.leaderElectResourceLock",
        &["endpointsleases", "configmapsleases"],
        28,
    ),
    ("kubelet.memorySwapBehavior", &["UnlimitedSwap"], 30),
    ("kubeControllerManager.cloudProvider", &["aws", "azure", "gce", "openstack"], 32),
    ("kubeControllerManager.controllers", &["service", "route", "cloud-node-lifecycle"], 37),
    (
        "kubeControllerManager.controllers",
        &["service-lb-controller", "node-route-controller", "cloud-node-lifecycle-controller"],
        37,
    ),
];

/// PodSecurityPolicy has a rule of its own.
const ADMISSION_PLUGINS: &[(&str, u64)] = &[
    ("Initializers", 18),
    ("PodPreset", 20),
    ("DenyEscalatingExec", 21),
    ("DenyExecOnPrivileged", 21),
    ("SecurityContextDeny", 30),
    ("PersistentVolumeLabel", 31),
    ("JobValidation", 37),
    ("PodGroupWorkloadExists", 37),
];

/// API versions that the API server refuses in `runtimeConfig`, whether they are turned on or off.
const REFUSED_APIS: &[(&str, u64)] = &[
    ("auditregistration.k8s.io/v1alpha1", 19),
    ("settings.k8s.io/v1alpha1", 20),
    ("batch/v2alpha1", 21),
    ("discovery.k8s.io/v1alpha1", 21),
    ("resource.k8s.io/v1alpha1", 27),
    ("flowcontrol.apiserver.k8s.io/v1alpha1", 29),
    ("resource.k8s.io/v1alpha2", 31),
    ("coordination.k8s.io/v1alpha1", 32),
    ("networking.k8s.io/v1alpha1", 34),
    ("storagemigration.k8s.io/v1alpha1", 35),
    ("autoscaling/v2beta1", 36),
    ("autoscaling/v2beta2", 36),
    ("scheduling.k8s.io/v1alpha1", 36),
    ("scheduling.k8s.io/v1alpha2", 37),
];

/// API versions that it still accepts there for a while, and no longer serves.
const UNSERVED_APIS: &[(&str, u64)] = &[
    ("flowcontrol.apiserver.k8s.io/v1alpha1", 21),
    ("apiextensions.k8s.io/v1beta1", 22),
    ("apiregistration.k8s.io/v1beta1", 22),
    ("authorization.k8s.io/v1beta1", 22),
    ("extensions/v1beta1", 22),
    ("rbac.authorization.k8s.io/v1beta1", 22),
    ("rbac.authorization.k8s.io/v1alpha1", 23),
    ("node.k8s.io/v1alpha1", 24),
    ("autoscaling/v2beta1", 25),
    ("batch/v1beta1", 25),
    ("discovery.k8s.io/v1beta1", 25),
    ("events.k8s.io/v1beta1", 25),
    ("node.k8s.io/v1beta1", 25),
    ("policy/v1beta1", 25),
    ("autoscaling/v2beta2", 26),
    ("flowcontrol.apiserver.k8s.io/v1beta1", 26),
    ("flowcontrol.apiserver.k8s.io/v1beta2", 29),
    ("authentication.k8s.io/v1alpha1", 32),
    ("flowcontrol.apiserver.k8s.io/v1beta3", 32),
    ("authentication.k8s.io/v1beta1", 33),
    ("networking.k8s.io/v1alpha1", 33),
    ("storage.k8s.io/v1alpha1", 35),
    ("certificates.k8s.io/v1alpha1", 37),
    ("networking.k8s.io/v1beta1", 37),
    ("storage.k8s.io/v1beta1", 37),
];

/// The fields at `path`. One that starts with `kubelet` stands for every kubelet configuration.
fn fields_at<'a>(upgrade: &Upgrade<'a>, path: &str) -> Vec<Field<'a>> {
    match path.strip_prefix("kubelet.") {
        Some(rest) => upgrade.in_kubelet_configs(rest),
        None => vec![upgrade.spec(path)],
    }
}

fn removed_in(minor: u64, hit: Hit) -> Hit {
    hit.with_detail(format!("it is gone from Kubernetes 1.{minor} on")).with_release(minor)
}

/// The rows of `table` that are gone in the target Kubernetes.
fn gone(upgrade: &Upgrade, table: &'static [(&str, u64)]) -> impl Iterator<Item = (&'static str, u64)> {
    let target = upgrade.target_kubernetes();
    table.iter().copied().filter(move |(_, minor)| *minor <= target)
}

fn removed_flags(upgrade: &Upgrade) -> Vec<Hit> {
    let mut found = Vec::new();
    for (path, minor) in gone(upgrade, FLAGS) {
        let successor = SUCCESSORS.iter().find(|(old, _)| *old == path);
        for hit in fields_at(upgrade, path).iter().filter_map(Field::hit_if_set) {
            found.push(match successor {
                Some((_, new)) => {
                    removed_in(minor, hit).with_remedy(format!("Remove the field, and use {new}"))
                }
                None => removed_in(minor, hit),
            });
        }
    }
    found
}

fn removed_values(upgrade: &Upgrade) -> Vec<Hit> {
    let mut found = Vec::new();
    for (path, values, minor) in VALUES.iter().filter(|(_, _, minor)| *minor <= upgrade.target_kubernetes()) {
        let fields =
            fields_at(upgrade, path).into_iter().flat_map(|field| field.items().into_iter().chain([field]));
        let removed = fields.filter(|field| values.contains(&field.text().trim_start_matches('-')));
        found.extend(removed.map(|field| removed_in(*minor, field.hit())));
    }
    found
}

/// The admission plugins that kOps names to the API server. A list of enabled ones replaces the appended ones.
pub(super) fn admission_plugins_in<'a>(upgrade: &Upgrade<'a>) -> Vec<Field<'a>> {
    let list = |key| upgrade.spec("kubeAPIServer").key(key).items();
    let enabled = list("enableAdmissionPlugins");
    let enabled = if enabled.is_empty() { list("appendAdmissionPlugins") } else { enabled };
    [enabled, list("admissionControl"), list("disableAdmissionPlugins")].concat()
}

fn removed_admission_plugins(upgrade: &Upgrade) -> Vec<Hit> {
    let plugins = admission_plugins_in(upgrade);
    let judge = |plugin: &Field| {
        let (_, minor) = gone(upgrade, ADMISSION_PLUGINS).find(|(name, _)| plugin.equals(name))?;
        Some(removed_in(minor, plugin.hit()))
    };
    hits(plugins.iter().filter_map(judge))
}

/// The entries of `runtimeConfig` whose API version is in `table` and gone. An entry may name a resource too.
fn apis_in<'a>(upgrade: &Upgrade<'a>, table: &'static [(&str, u64)]) -> Vec<(Field<'a>, u64)> {
    let names = |key: &str, api: &str| {
        key.strip_prefix(api).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    };
    let entries = upgrade.spec("kubeAPIServer.runtimeConfig").entries().into_iter();
    entries
        .filter_map(|(key, field)| Some((field, gone(upgrade, table).find(|(api, _)| names(key, api))?.1)))
        .collect()
}

fn unserved_apis(upgrade: &Upgrade) -> Vec<Hit> {
    let entries = apis_in(upgrade, UNSERVED_APIS).into_iter();
    let newly_gone =
        entries.filter(|(field, minor)| !field.is_false() && upgrade.first_runs_kubernetes(*minor));
    hits(newly_gone.map(|(field, minor)| removed_in(minor, field.hit())))
}

pub(super) const RULES: &[Rule] = &[
    Rule {
        message: "kOps passes this field as a flag, and the component does not start with it",
        remedy: "Remove the field, even if it is false or 0",
        link: FLAGS_PAGE,
        check: removed_flags,
        ..Rule::error("flag-removed", 19)
    },
    Rule {
        message: "The component does not start with this value",
        remedy: "Remove it",
        link: FLAGS_PAGE,
        check: removed_values,
        ..Rule::error("flag-value-removed", 24)
    },
    Rule {
        message: "The API server does not start with this admission plugin in any of its lists",
        remedy: "Take it off the list",
        link: Some("https://kubernetes.io/docs/reference/access-authn-authz/admission-controllers/"),
        check: removed_admission_plugins,
        ..Rule::error("admission-plugin-removed", 18)
    },
    Rule {
        message: "The API server does not start with this API version in its runtime configuration, even if it is off",
        remedy: "Remove the entry",
        link: APIS_PAGE,
        check: |upgrade| {
            hits(apis_in(upgrade, REFUSED_APIS).iter().map(|(field, minor)| removed_in(*minor, field.hit())))
        },
        ..Rule::error("runtime-config-removed", 19)
    },
    Rule {
        when: When::From,
        message: "The API server no longer serves this API version, although the spec turns it on",
        remedy: "Move its clients to the newer version, and remove the entry",
        link: APIS_PAGE,
        check: unserved_apis,
        ..Rule::warning("runtime-config-unserved", 21)
    },
    Rule {
        message: "kOps passes this field as a flag that no kubelet has, so no node starts. kOps 1.33 to 1.35 did not",
        remedy: "Remove the field",
        link: FLAGS_PAGE,
        check: |upgrade| {
            hits(upgrade.in_kubelet_configs("imageMinimumGCAge").iter().filter_map(Field::hit_if_set))
        },
        ..Rule::error("image-gc-age", 36)
    },
];

#[cfg(test)]
mod tests {
    use super::super::testing::{assert_rules_fire_and_miss, case};

    #[test]
    fn each_rule_fires_and_has_a_near_miss() {
        let at = |spec: &str, minor| case(spec).kops(minor - 1, minor);
        let eviction = "kubeControllerManager: {podEvictionTimeout: 0s}";
        let in_group = |minor| at("{}", minor).group("kubelet: {registerSchedulable: false}");
        let (userspace, controllers) =
            ("kubeProxy: {proxyMode: userspace}", "kubeControllerManager: {controllers: ['*', -route]}");
        let plugin = "kubeAPIServer: {disableAdmissionPlugins: [PersistentVolumeLabel]}";
        let api = |entry: &str, minor| at(&format!("kubeAPIServer: {{runtimeConfig: {{{entry}}}}}"), minor);
        let age = "kubelet: {imageMinimumGCAge: 5m}";
        assert_rules_fire_and_miss(
            super::RULES,
            [
                ("flag-removed", at(eviction, 27), at(eviction, 26)),
                ("flag-removed", in_group(34), in_group(33)),
                ("flag-value-removed", at(userspace, 26), at(userspace, 25)),
                ("flag-value-removed", at(controllers, 37), at(controllers, 36)),
                ("admission-plugin-removed", at(plugin, 31), at(plugin, 30)),
                (
                    "runtime-config-removed",
                    api("batch/v2alpha1: 'false'", 21),
                    api("batch/v2alpha1: 'true'", 20),
                ),
                (
                    "runtime-config-removed",
                    api("autoscaling/v2beta1/horizontalpodautoscalers: 'true'", 36),
                    api("batch/v1beta1: 'true'", 36),
                ),
                (
                    "runtime-config-unserved",
                    api("batch/v1beta1: 'true'", 25),
                    api("batch/v1beta1: 'false'", 25),
                ),
                ("image-gc-age", at(age, 36), at(age, 35)),
            ],
        );
    }
}
