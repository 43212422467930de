//! Which servers are reached without the proxy.

use std::net::IpAddr;

pub(crate) fn host_of(uri: &str) -> String {
    let uri = uri.parse::<http::Uri>().unwrap_or_default();
    uri.host().unwrap_or_default().trim_matches(['[', ']']).to_owned()
}

/// Whether `uri` is on this machine or its link, so that a proxy would reach another server.
pub(crate) fn is_local(uri: &str) -> bool {
    let host = host_of(uri);
    match host.parse() {
        Ok(IpAddr::V4(address)) => address.is_loopback() || address.is_link_local(),
        Ok(IpAddr::V6(address)) => address.is_loopback(),
        Err(_) => host == "localhost",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_addresses_of_this_machine_skip_the_proxy() {
        assert!(["http://127.0.0.1:1/", "https://localhost/", "http://[::1]:2"].into_iter().all(is_local));
        assert!(!["https://ec2.us-east-1.amazonaws.com", "http://10.0.0.1"].into_iter().any(is_local));
    }
}
