//! Writes kubeconfig files.

use std::path::Path;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::pki::{Authority, Identity};

/// Writes a kubeconfig whose one cluster, user and context are all called `name`, as kOps exports it.
pub(crate) fn write(path: &Path, name: &str, server: &str, ca: &Authority, user: Value) -> Result<()> {
    Ok(std::fs::write(path, text(name, server, ca, user)?)?)
}

pub(crate) fn text(name: &str, server: &str, ca: &Authority, user: Value) -> Result<String> {
    let cluster = json!({"server": server, "certificate-authority-data": BASE64_STANDARD.encode(ca.pem())});
    let config = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": name,
        "clusters": [{"name": name, "cluster": cluster}],
        "users": [{"name": name, "user": user}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
    });
    Ok(serde_yaml::to_string(&config)?)
}

pub(crate) fn certificate_user(identity: &Identity) -> Value {
    json!({
        "client-certificate-data": BASE64_STANDARD.encode(identity.certificate.pem()),
        "client-key-data": BASE64_STANDARD.encode(identity.key.serialize_pem()),
    })
}
