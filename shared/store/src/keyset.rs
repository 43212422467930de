//! Reads the cluster's certificate authorities from their keysets.

use std::fmt;

use base64::{Engine, prelude::BASE64_STANDARD};
use kops_model::{Fault, FaultKind, spec::Cluster, yaml};
use serde::Deserialize;

use crate::Store;

/// The keyset's path in the key store, then the one it had before kOps 1.22.
const PATHS: [&str; 2] = ["private/kubernetes-ca/keyset.yaml", "private/ca/keyset.yaml"];

/// A cluster's certificate authority. Its `Debug` form leaves out the key.
#[derive(Clone)]
pub struct Ca {
    /// The primary certificate.
    pub certificate_pem: String,
    /// The primary certificate's private key, as PKCS#1, SEC1 or PKCS#8.
    pub key_pem: String,
    /// Every certificate that is not distrusted.
    pub trusted_pem: String,
}

impl fmt::Debug for Ca {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ca").field("certificate_pem", &self.certificate_pem).finish_non_exhaustive()
    }
}

#[derive(Deserialize)]
struct Keyset {
    spec: Spec,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    primary_id: Option<String>,
    #[serde(default, deserialize_with = "yaml::or_default")]
    keys: Vec<Item>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Item {
    #[serde(default)]
    id: String,
    public_material: Option<String>,
    private_material: Option<String>,
    distrust_timestamp: Option<String>,
}

impl Item {
    /// A key that sorts decimal ids as numbers. They outgrow any integer type.
    fn rank(&self) -> Option<(usize, &str)> {
        let digits = self.id.trim_start_matches('0');
        (!self.id.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit()))
            .then_some((digits.len(), digits))
    }

    fn pem(&self, field: &str, material: Option<&str>) -> Result<String, String> {
        let material = material.ok_or_else(|| format!("the key {} has no {field}", self.id))?;
        let bytes = BASE64_STANDARD.decode(material.replace(char::is_whitespace, "")).ok();
        let text =
            bytes.and_then(|bytes| String::from_utf8(bytes).ok()).filter(|text| text.contains("-----BEGIN "));
        let text = text.ok_or_else(|| format!("the {field} of the key {} is not PEM in base64", self.id))?;
        Ok(format!("{}\n", text.trim_end()))
    }

    fn certificate(&self) -> Result<String, String> {
        self.pem("publicMaterial", self.public_material.as_deref())
    }
}

fn parse(bytes: &[u8]) -> Result<Ca, String> {
    // A type error quotes the value, which here may be a private key.
    let Keyset { spec } = yaml::parse(bytes).map_err(|error| {
        let text = error.to_string();
        match (text.split_once('"'), text.rsplit_once('"')) {
            (Some((before, _)), Some((_, after))) => format!("{}{after}", before.trim_end()),
            _ => text,
        }
    })?;
    let trusted = || spec.keys.iter().filter(|item| item.distrust_timestamp.is_none());
    let primary = trusted()
        .filter(|item| item.rank().is_some())
        .max_by_key(|item| (Some(&item.id) == spec.primary_id.as_ref(), item.rank()))
        .ok_or("it has no trusted key")?;
    let certificates =
        trusted().filter(|item| item.public_material.as_ref().is_some_and(|text| !text.is_empty()));
    Ok(Ca {
        certificate_pem: primary.certificate()?,
        key_pem: primary.pem("privateMaterial", primary.private_material.as_deref())?,
        trusted_pem: certificates.map(Item::certificate).collect::<Result<_, _>>()?,
    })
}

impl Store {
    /// The CA that has this keyset, such as `etcd-clients-ca`, if the cluster's key store has it.
    pub async fn named_ca(&self, cluster: &Cluster, keyset: &str) -> Result<Option<Ca>, Fault> {
        let keys = self.folder(cluster, cluster.spec.key_store.as_deref(), "pki")?;
        keys.read_first(&[format!("private/{keyset}/keyset.yaml")], parse).await
    }

    /// Reads the CA from the cluster's key store, which its spec may place outside this store.
    pub async fn ca(&self, cluster: &Cluster) -> Result<Ca, Fault> {
        let keys = self.folder(cluster, cluster.spec.key_store.as_deref(), "pki")?;
        if let Some(ca) = keys.read_first(&PATHS, parse).await? {
            return Ok(ca);
        }
        let cause =
            format!("{} does not exist; has `kops update cluster --yes` been run?", keys.url_of(PATHS[0]));
        Err(Fault::new(FaultKind::NotFound, format!("read the CA of {}", cluster.name), cause))
    }
}
