//! Names in the bundle, made from names that the cluster chose.

use std::sync::Arc;

use serde::Serialize;

use super::{INDEX, SUMMARY};

/// A place in the bundle. It is relative, and stays inside whatever names it was made from.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(crate) struct Name(Arc<str>);

impl Name {
    /// One path element for each part. Anything but plain file name characters is percent-encoded.
    pub(crate) fn new<T: AsRef<str>>(parts: impl IntoIterator<Item = T>) -> Self {
        Self(parts.into_iter().map(|part| element(part.as_ref())).collect::<Vec<_>>().join("/").into())
    }

    /// A node's folder, which must not be mistaken for one of the bundle's own entries.
    pub(crate) fn of_node(node: &str) -> Self {
        let own = [INDEX, SUMMARY, "cloud", "cluster-info", "kops", "nodes"].contains(&node);
        Self::new([if own { format!("{node}_node") } else { node.to_owned() }])
    }

    pub(crate) fn join(&self, part: &str) -> Self {
        Self(format!("{}/{}", self.0, element(part)).into())
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }
}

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
        let names: std::collections::BTreeSet<_> = odd.iter().map(|part| Name::new([part])).collect();
        assert_eq!(names.len(), odd.len());
        for name in names {
            let parts: Vec<_> = Path::new(name.as_str()).components().collect();
            assert!(
                matches!(parts[..], [std::path::Component::Normal(part)] if part.len() <= 255),
                "{name:?}"
            );
        }
        assert_eq!(Name::of_node(INDEX).as_str(), "index.json_node");
    }
}
