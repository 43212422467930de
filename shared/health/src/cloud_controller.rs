//! Which Kubernetes minor a cloud controller manager's image is for. Its patch is free.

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
    /// Not at all.
    Own,
}

/// The ends of the images' names, with `-` for `/`, since a mirror may flatten them.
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

    /// The tags that go with a Kubernetes minor.
    pub fn line(self, minor: u64) -> String {
        if self == Self::Major { format!("v{minor}.x.y") } else { format!("v1.{minor}.x") }
    }
}

fn mismatch(image: &str, span: Span) -> Option<String> {
    let scheme = Scheme::of(image)?;
    let minor = scheme.minor(image).filter(|minor| !(span.oldest..=span.newest).contains(minor))?;
    Some(format!("{image} is for Kubernetes 1.{minor}, not {span}; use {}", scheme.line(span.newest)))
}

/// A pin is held against the spec's version, with which it will be applied, and what runs against the
/// API servers. kOps' own defaults often mismatch, and there is nothing to do about those.
pub(crate) fn check(snapshot: &Snapshot, running: Option<Span>, report: &mut Report) {
    let spec = &snapshot.specs.cluster.spec;
    let pin = spec.cloud_controller_manager.image.as_deref().filter(|image| !image.is_empty());
    let wanted = spec.kubernetes_version.as_ref().and_then(|text| Span::of(&[text.parse().ok()?]));
    let of_pin = pin.zip(wanted).and_then(|(image, span)| mismatch(image, span));
    let judge_add_on = pin.is_some() && of_pin.is_none();
    if let Some(message) = of_pin {
        report.warn("CloudController", "spec.cloudControllerManager.image", message);
    }
    let images = snapshot.kube.iter().flat_map(|kube| &kube.system_images);
    for found in images.filter(|found| judge_add_on || !found.from_kops) {
        if let Some(message) = running.and_then(|span| mismatch(&found.image, span)) {
            report.warn(
                "CloudController",
                format!("{}/{}", found.workload.namespace, found.workload.name),
                message,
            );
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
