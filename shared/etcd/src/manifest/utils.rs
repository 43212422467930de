//! Works out the kops-utils-cp image that kOps would use. A manifest with image volumes does not name it.

use kops_model::{spec::Assets, version::Version};

use super::{Refusal, refuse};

const REGISTRY: &str = "registry.k8s.io";
const REPOSITORY: &str = "kops/kops-utils-cp";

/// The image for a kOps version, or for the URL in `KOPS_BASE_URL`, with the spec's proxy and registry
/// applied. Fails for a kOps that no longer publishes it.
pub fn utils_image(kops: &str, assets: &Assets) -> Result<String, Refusal> {
    let tag = kops.trim().trim_end_matches('/').rsplit('/').next().unwrap_or(kops).replace("%2B", "+");
    let version: Version = tag.parse().or_else(refuse)?;
    if version.patch().is_none() {
        return refuse(format!("kOps {version} names no release; give its patch too"));
    }
    let tag = tag.trim_start_matches('v');
    if version.minor() >= 37 && !tag.starts_with("1.37.0-alpha.1") {
        return refuse(format!(
            "kOps {version} publishes no kops-utils-cp; name an earlier kOps, or the image"
        ));
    }
    let base_of = |url: &Option<String>| {
        url.as_deref().map(|url| url.trim_end_matches('/').to_owned()).filter(|url| !url.is_empty())
    };
    let mut name =
        format!("{}/{REPOSITORY}", base_of(&assets.container_proxy).as_deref().unwrap_or(REGISTRY));
    if let Some(registry) = base_of(&assets.container_registry) {
        let rest = name.strip_prefix(&format!("{REGISTRY}/")).unwrap_or(&name);
        name = if rest.starts_with(&format!("{registry}/")) {
            rest.to_owned()
        } else {
            format!("{registry}/{}", rest.replace('/', "-"))
        };
    }
    Ok(format!("{name}:{}", tag.replace('+', "-")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn image(kops: &str, proxy: &str, registry: &str) -> String {
        let assets =
            Assets { container_proxy: Some(proxy.into()), container_registry: Some(registry.into()) };
        utils_image(kops, &assets).unwrap_or_else(|refusal| refusal.0)
    }

    #[test]
    fn the_tag_comes_from_the_version_or_the_end_of_the_base_url() {
        assert_eq!(image("v1.34.3", "", ""), "registry.k8s.io/kops/kops-utils-cp:1.34.3");
        let built = image("https://builds.example/kops/1.36.0-beta.2+v1.36.0-12-gabc/", "", "");
        assert_eq!(built, "registry.k8s.io/kops/kops-utils-cp:1.36.0-beta.2-v1.36.0-12-gabc");
        assert!(image("1.37.0", "", "").contains("publishes no"));
    }

    #[test]
    fn proxy_and_registry_are_applied_once() {
        assert_eq!(image("1.34.3", "proxy.example/k8s", ""), "proxy.example/k8s/kops/kops-utils-cp:1.34.3");
        assert_eq!(image("1.34.3", "", "own.example"), "own.example/kops-kops-utils-cp:1.34.3");
        assert_eq!(image("1.34.3", "own.example", "own.example"), "own.example/kops/kops-utils-cp:1.34.3");
    }
}
