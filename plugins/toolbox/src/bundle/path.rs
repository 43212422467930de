//! Paths in the bundle. They are built from names in the cluster, which cannot be trusted.

use std::sync::Arc;

use serde::Serialize;

use super::{INDEX, SUMMARY};

/// A path relative to the bundle's folder. It cannot leave that folder, whatever it is built from.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(crate) struct BundlePath(Arc<str>);

impl BundlePath {
    /// One path element for each part. Anything but plain file name characters is percent-encoded.
    pub(crate) fn new<T: AsRef<str>>(parts: impl IntoIterator<Item = T>) -> Self {
        Self(parts.into_iter().map(|part| element(part.as_ref())).collect::<Vec<_>>().join("/").into())
    }

    /// A node's folder, which must not be mistaken for one of the bundle's own entries.
    pub(crate) fn of_node(node: &str) -> Self {
        let is_reserved = [INDEX, SUMMARY, "cloud", "cluster-info", "kops", "nodes"].contains(&node);
        Self::new([if is_reserved { format!("{node}_node") } else { node.to_owned() }])
    }

    pub(crate) fn join(&self, part: &str) -> Self {
        Self(format!("{}/{}", self.0, element(part)).into())
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }
}

/// A name that is too long for a file keeps its start and its end, with a checksum between them.
fn element(name: &str) -> String {
    let plain = |at: usize, byte: u8| {
        byte.is_ascii_alphanumeric()
            || b"-_@+=,".contains(&byte)
            || byte == b'.' && at > 0
            || byte == b':' && cfg!(unix)
    };
    let encode =
        |(at, byte)| if plain(at, byte) { char::from(byte).to_string() } else { format!("%{byte:02X}") };
    let text: String = name.bytes().enumerate().map(encode).collect();
    if text.len() > 255 {
        let mut sum = flate2::Crc::new();
        sum.update(text.as_bytes());
        return format!("{}~{:08x}~{}", &text[..200], sum.sum(), &text[text.len() - 40..]);
    }
    if text.is_empty() { "%".into() } else { text }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    #[test]
    fn no_name_leaves_the_folder_and_no_two_collide() {
        let long = "x".repeat(300);
        let odd = [
            "..",
            ".",
            "",
            "/etc/passwd",
            "a/../../b",
            "a\\b",
            "a\0b",
            "%2F",
            "/",
            &long,
            &format!("y{long}"),
        ];
        let names: std::collections::BTreeSet<_> = odd.iter().map(|part| BundlePath::new([part])).collect();
        assert_eq!(names.len(), odd.len());
        for name in names {
            let parts: Vec<_> = Path::new(name.as_str()).components().collect();
            assert!(
                matches!(parts[..], [std::path::Component::Normal(part)] if part.len() <= 255),
                "{name:?}"
            );
        }
        assert_eq!(BundlePath::of_node(INDEX).as_str(), "index.json_node");
    }
}
