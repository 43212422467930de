//! Checks that a cloud controller manager's image is for the cluster's Kubernetes minor version. The patch
//! version need not match.

use kops_model::{
    snapshot::Snapshot,
    version::{Version, split_image},
};

use crate::{Report, skew::Span};

/// How an image's tags relate to Kubernetes 1.N.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scheme {
    /// `v1.N.x`.
    Minor,
    /// `vN.x.y`.
    Major,
    /// The project has version numbers of its own, which say nothing about Kubernetes.
    Own,
}

/// The scheme for each ending of an image's name. `/` is written as `-`, because a registry mirror may
/// flatten names that way.
const SCHEMES: [(&str, Scheme); 10] = [
    ("provider-aws-cloud-controller-manager", Scheme::Minor),
    ("cloud-provider-gcp-cloud-controller-manager", Scheme::Major),
    ("openstack-cloud-controller-manager", Scheme::Minor),
    ("azure-cloud-controller-manager", Scheme::Minor),
    ("azure-cloud-node-manager", Scheme::Minor),
    ("cloud-provider-vsphere", Scheme::Minor),
    ("cloud-provider-vsphere-cpi-release-manager", Scheme::Minor),
    ("hcloud-cloud-controller-manager", Scheme::Own),
    ("digitalocean-cloud-controller-manager", Scheme::Own),
    ("scaleway-cloud-controller-manager", Scheme::Own),
];

impl Scheme {
    /// The scheme of `image`, if it is a cloud controller that we know.
    pub fn of(image: &str) -> Option<Self> {
        let name = split_image(image).0.replace('/', "-");
        SCHEMES.iter().find(|(end, _)| name.ends_with(end)).map(|(_, scheme)| *scheme)
    }

    /// The Kubernetes minor that the tag of `image` is for, if it tells.
    pub fn minor(self, image: &str) -> Option<u64> {
        let version = Version::of_image(image)?;
        match self {
            Self::Minor => (version.major() == 1).then(|| version.minor()),
            Self::Major => (version.major() > 1).then(|| version.major()),
            Self::Own => None,
        }
    }

    /// The pattern of the tags for a Kubernetes minor, such as `v1.33.x`.
    pub fn line(self, minor: u64) -> String {
        if self == Self::Major { format!("v{minor}.x.y") } else { format!("v1.{minor}.x") }
    }
}

/// The warning for an image that is for none of the minor versions in `span`.
fn mismatch(image: &str, span: Span) -> Option<String> {
    let scheme = Scheme::of(image)?;
    let minor = scheme.minor(image).filter(|minor| !(span.oldest..=span.newest).contains(minor))?;
    Some(format!("{image} is for Kubernetes 1.{minor}, not {span}; use {}", scheme.line(span.newest)))
}

/// Compares the image that the spec pins with the spec's Kubernetes version, since the two are applied
/// together. Compares the images that are running with the API servers.
pub(crate) fn check(snapshot: &Snapshot, api_servers: Option<Span>, report: &mut Report) {
    let spec = &snapshot.specs.cluster.spec;
    let pinned = spec.cloud_controller_manager.image.as_deref().filter(|image| !image.is_empty());
    let spec_version = spec.kubernetes_version.as_ref().and_then(|text| Span::of(&[text.parse().ok()?]));
    let pin_mismatch = pinned.zip(spec_version).and_then(|(image, span)| mismatch(image, span));
    // kOps' own add-on is checked only against a correct pin. A wrong pin has its own warning. With no pin,
    // kOps' default image often mismatches, and the user can do nothing about that.
    let check_kops_add_on = pinned.is_some() && pin_mismatch.is_none();
    if let Some(message) = pin_mismatch {
        report.warn("CloudController", "spec.cloudControllerManager.image", message);
    }

    let (Some(kube), Some(api_servers)) = (&snapshot.kube, api_servers) else { return };
    for running in &kube.system_images {
        if running.from_kops && !check_kops_add_on {
            continue;
        }
        if let Some(message) = mismatch(&running.image, api_servers) {
            let name = format!("{}/{}", running.workload.namespace, running.workload.name);
            report.warn("CloudController", name, message);
        }
    }
}

#[cfg(test)]
mod tests {
    use kops_model::{
        fixture::Example,
        pod::{SystemImage, Workload},
    };

    use super::*;

    #[test]
    fn each_scheme_is_read_also_through_a_mirror() {
        for (image, minor) in [
            ("registry.k8s.io/provider-aws/cloud-controller-manager:v1.33.7@sha256:ab", Some(33)),
            ("mirror:5000/provider-aws-cloud-controller-manager:v1.33.0", Some(33)),
            ("registry.k8s.io/cloud-provider-gcp/cloud-controller-manager:v33.1.1", Some(33)),
            ("registry.k8s.io/provider-os/openstack-cloud-controller-manager:v1.33.0", Some(33)),
            ("mcr.microsoft.com/oss/v2/kubernetes/azure-cloud-controller-manager:v1.33.2", Some(33)),
            ("mcr.microsoft.com/oss/kubernetes/azure-cloud-node-manager:v1.33.2", Some(33)),
            ("registry.k8s.io/cloud-pv-vsphere/cloud-provider-vsphere:v1.33.0", Some(33)),
            ("gcr.io/cloud-provider-vsphere/cpi/release/manager:v1.22.3", Some(22)),
            ("hetznercloud/hcloud-cloud-controller-manager:v1.31.0", None),
            ("digitalocean/digitalocean-cloud-controller-manager:v0.1.56", None),
            ("scaleway/scaleway-cloud-controller-manager:latest", None),
        ] {
            assert_eq!(Scheme::of(image).unwrap().minor(image), minor, "{image}");
        }
        assert_eq!(Scheme::of("gcr.io/cloud-provider-vsphere/csi/release/driver:v3.1.0"), None);
    }

    #[test]
    fn only_an_image_that_the_operator_chose_is_warned_of() {
        let image = |minor| format!("registry.k8s.io/provider-aws/cloud-controller-manager:v1.{minor}.1");
        let warned = |pin: Option<u64>, running, from_kops| {
            let mut cluster = Example::default();
            cluster.specs.cluster.spec.kubernetes_version = Some("1.34.3".into());
            cluster.specs.cluster.spec.cloud_controller_manager.image = pin.map(image);
            let workload =
                Workload { namespace: "kube-system".into(), name: "ccm".into(), ..Workload::default() };
            cluster.kube.system_images.push(SystemImage { workload, image: image(running), from_kops });
            let mut report = Report::default();
            check(&cluster.snapshot(), Span::of(&[Version::one(34)]), &mut report);
            report.warnings.into_iter().map(|warning| warning.name).collect::<Vec<_>>().join(" ")
        };
        assert_eq!(warned(None, 36, true), "");
        assert_eq!(warned(None, 34, false), "");
        assert_eq!(warned(None, 36, false), "kube-system/ccm");
        assert_eq!(warned(Some(34), 32, true), "kube-system/ccm");
        assert_eq!(warned(Some(32), 32, true), "spec.cloudControllerManager.image");
    }
}
