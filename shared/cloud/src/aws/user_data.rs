//! The user data that a launch template gives its instances.

use std::io::Read;

use base64::{Engine, prelude::BASE64_STANDARD};
use flate2::read::GzDecoder;
use kops_model::{Fault, FaultKind};
use kops_provider::aws::Launch;
use serde::Deserialize;

use super::{Clients, client::ec2::Query};

/// User data has at most 16 KiB, so only a decompression bomb reaches this.
const MAX_UNPACKED_BYTES: u64 = 4 << 20;
const WORD_ENDS: [char; 3] = ['"', ' ', '\n'];

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Version {
    launch_template_data: Data,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Data {
    #[serde(default)]
    user_data: String,
}

impl Clients {
    /// The user data of `launch` as text, followed by any parts that kOps' `compressUserData` packed.
    pub(crate) async fn user_data(&self, launch: &Launch) -> Result<String, Fault> {
        let purpose = format!("read the user data of {launch}");
        let Launch::Template { id, version } = launch else {
            return Err(Fault::new(
                FaultKind::Rejected,
                purpose,
                "it is a launch configuration; update the cluster with kOps",
            ));
        };
        let query = Query::new("DescribeLaunchTemplateVersions")
            .with("LaunchTemplateId", id)
            .list("LaunchTemplateVersion", &[version]);
        let versions: Vec<Version> = self.ec2.list(&purpose, &query).await?;
        Ok(versions
            .first()
            .map(|version| unpack(&version.launch_template_data.user_data))
            .unwrap_or_default())
    }
}

fn unpack(encoded: &str) -> String {
    let script = decode(encoded.trim());
    let parts: String = script.split(WORD_ENDS).filter(|word| is_packed(word)).map(decode).collect();
    script + &parts
}

/// The user data as text, with each packed part unpacked in its place, on lines of its own.
pub(super) fn expand(encoded: &str) -> String {
    let script = decode(encoded.trim());
    let words = script.split_inclusive(WORD_ENDS).map(|word| {
        let unpacked = if is_packed(word) { decode(word.trim_end_matches(WORD_ENDS)) } else { String::new() };
        if unpacked.is_empty() { word.to_owned() } else { format!("\n{unpacked}\n") }
    });
    words.collect()
}

/// Base64 of gzip always starts with these four letters.
fn is_packed(word: &str) -> bool {
    word.starts_with("H4sI")
}

fn decode(text: &str) -> String {
    let (bytes, mut unpacked) = (BASE64_STANDARD.decode(text).unwrap_or_default(), Vec::new());
    let packed = GzDecoder::new(&*bytes).take(MAX_UNPACKED_BYTES).read_to_end(&mut unpacked).is_ok();
    String::from_utf8_lossy(if packed { &unpacked } else { &bytes }).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_packed_part_of_the_script_is_unpacked() {
        let mut packed = Vec::new();
        flate2::read::GzEncoder::new(&b"NodeupConfigHash: abc="[..], Default::default())
            .read_to_end(&mut packed)
            .unwrap();
        let script = format!("echo \"{}\" | base64 -d | gzip -d\n", BASE64_STANDARD.encode(packed));
        let encoded = BASE64_STANDARD.encode(script);
        assert!(unpack(&encoded).ends_with("NodeupConfigHash: abc="));
        assert_eq!(expand(&encoded), "echo \"\nNodeupConfigHash: abc=\n | base64 -d | gzip -d\n");
    }
}
