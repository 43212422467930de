//! What a cluster's spec says about the way to its Kubernetes API.

/// The result of [`Cloud::api_access`](crate::Cloud::api_access).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct ApiAccess {
    /// Whether it is worth connecting to the cloud to ask for [`Cloud::api_host`](crate::Cloud::api_host).
    pub cloud_knows_host: bool,
    /// Whether a client certificate reaches the API server.
    pub tls: ApiTls,
}

/// What the load balancer in front of the API does with TLS.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ApiTls {
    /// It passes TLS through, or there is no load balancer.
    PassedThrough,
    /// It terminates TLS on the default port, and passes it through on this one.
    PassedThroughOn(u16),
    /// It terminates TLS with a certificate of its own, and so drops client certificates.
    Terminated,
}
