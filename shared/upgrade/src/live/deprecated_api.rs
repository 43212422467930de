//! Requests for deprecated APIs, from the API server's metrics.

use kops_model::version::Version;

/// A deprecated API that a client has requested since the API server started.
#[derive(Debug, Clone)]
pub(crate) struct DeprecatedApi {
    /// For example `policy/v1beta1 podsecuritypolicies`.
    pub(crate) name: String,
    /// The Kubernetes minor that removes the API.
    pub(crate) removed_in: u64,
}

impl DeprecatedApi {
    pub(crate) const METRIC: &str = "apiserver_requested_deprecated_apis";

    /// Parses one sample of [`Self::METRIC`]. Returns `None` if no removal of the API is planned.
    pub(crate) fn parse(sample: &str) -> Option<Self> {
        let label = |name: &str| {
            sample
                .split(['{', ',', '}'])
                .find_map(|pair| pair.strip_prefix(name)?.strip_prefix("=\"")?.strip_suffix('"'))
        };
        let name = format!("{}/{} {}", label("group")?, label("version")?, label("resource")?);
        let removed_in = label("removed_release")?.parse::<Version>().ok()?.minor();
        // The core API group has an empty name, which leaves a leading slash.
        Some(Self { name: name.trim_start_matches('/').into(), removed_in })
    }
}
