//! A place in an object, which may be empty, and which knows its own name for a finding.

use kops_model::version::Version;
use serde_json::Value;

use super::finding::Hit;

/// A field of a spec or of a live object. Absent and `null` are the same.
#[derive(Debug, Clone)]
pub(crate) struct Field<'a> {
    /// How a finding names it: `spec.networking.calico`, `InstanceGroup/nodes spec.image`.
    pub(crate) name: String,
    value: Option<&'a Value>,
}

impl<'a> Field<'a> {
    /// A whole object. A `name` that is not empty should end in a space.
    pub(crate) fn new(name: impl Into<String>, value: Option<&'a Value>) -> Self {
        Self { name: name.into(), value: value.filter(|value| !value.is_null()) }
    }

    /// The field at a dotted path below this one.
    pub(crate) fn at(&self, path: &str) -> Self {
        path.split('.').fold(self.clone(), |field, key| field.key(key))
    }

    /// The field under one key, which may have dots in it.
    pub(crate) fn key(&self, key: &str) -> Self {
        let dot = if self.name.is_empty() || self.name.ends_with(' ') { "" } else { "." };
        Self::new(format!("{}{dot}{key}", self.name), self.value.and_then(|value| value.get(key)))
    }

    /// The items of a list, named by their `name` if they have one.
    pub(crate) fn items(&self) -> Vec<Self> {
        let items = self.value.and_then(Value::as_array).into_iter().flatten().enumerate();
        let label = |index: usize, item: &Value| {
            item.get("name").and_then(Value::as_str).map_or(index.to_string(), str::to_owned)
        };
        items
            .map(|(index, item)| Self::new(format!("{}[{}]", self.name, label(index, item)), Some(item)))
            .collect()
    }

    /// The entries of a mapping.
    pub(crate) fn entries(&self) -> Vec<(&'a str, Self)> {
        let keys = self.value.and_then(Value::as_object).into_iter().flat_map(|map| map.keys());
        keys.map(|key| (key.as_str(), self.key(key))).collect()
    }

    /// Whether it has a value. As in Go, an empty string is none, and an empty mapping is one.
    pub(crate) fn is_set(&self) -> bool {
        self.value.is_some_and(|value| value.as_str() != Some(""))
    }

    /// Its value as text, or an empty string. A list or a mapping gives its JSON.
    pub(crate) fn text(&self) -> String {
        match self.value {
            None => String::new(),
            Some(Value::String(text)) => text.clone(),
            Some(other) => other.to_string(),
        }
    }

    /// Every string in it, at any depth.
    pub(crate) fn strings(&self) -> Vec<&'a str> {
        fn below(value: &Value) -> Vec<&str> {
            match value {
                Value::String(text) => vec![text],
                Value::Array(items) => items.iter().flat_map(below).collect(),
                Value::Object(entries) => entries.values().flat_map(below).collect(),
                _ => Vec::new(),
            }
        }
        self.value.map(below).unwrap_or_default()
    }

    /// Whether its text is exactly this.
    pub(crate) fn equals(&self, text: &str) -> bool {
        self.text() == text
    }

    /// Its value as a boolean, in any spelling that kOps reads as one.
    pub(crate) fn as_bool(&self) -> Option<bool> {
        match self.text().to_ascii_lowercase().as_str() {
            "true" | "yes" | "y" | "on" => Some(true),
            "false" | "no" | "n" | "off" => Some(false),
            _ => None,
        }
    }

    /// Whether it is true.
    pub(crate) fn is_true(&self) -> bool {
        self.as_bool() == Some(true)
    }

    /// Whether it is set to false.
    pub(crate) fn is_false(&self) -> bool {
        self.as_bool() == Some(false)
    }

    /// A hit on this field, with its value. Only a short scalar is shown, since specs can hold scripts
    /// and credentials; for a value that may be secret, use [`Self::hit_redacted`].
    pub(crate) fn hit(&self) -> Hit {
        let text = self.text();
        let plain = !self.value.is_some_and(|value| value.is_object() || value.is_array());
        let value = match self.is_set() {
            false => "unset",
            true if plain && text.len() <= 200 && !text.contains('\n') => &text,
            true => "set",
        };
        Hit::new(&self.name, without_credentials(value))
    }

    /// A hit on this field that does not show its value.
    pub(crate) fn hit_redacted(&self) -> Hit {
        Hit::new(&self.name, "set")
    }

    /// A hit if `condition` holds.
    pub(crate) fn hit_if(&self, condition: bool) -> Option<Hit> {
        condition.then(|| self.hit())
    }

    /// A hit if it is set.
    pub(crate) fn hit_if_set(&self) -> Option<Hit> {
        self.hit_if(self.is_set())
    }

    /// A hit if it is not set.
    pub(crate) fn hit_if_unset(&self) -> Option<Hit> {
        self.hit_if(!self.is_set())
    }

    /// A hit if it holds a version that `is_bad`, and an unknown one if it holds something else.
    pub(crate) fn hit_if_version(&self, is_bad: impl Fn(&Version) -> bool) -> Option<Hit> {
        match self.text().parse() {
            _ if !self.is_set() => None,
            Ok(version) => self.hit_if(is_bad(&version)),
            Err(_) => Some(self.hit().unknown_because("it is not a version")),
        }
    }
}

/// A URL may carry a password before its host, and a signature in its query.
fn without_credentials(text: &str) -> String {
    let Some((scheme, rest)) = text.split_once("://") else { return text.to_owned() };
    let rest = rest.split(['?', '#']).next().unwrap_or(rest);
    format!("{scheme}://{}", rest.rsplit('@').next().unwrap_or(rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hit_shows_no_credentials_of_a_url() {
        let url = "ftp://user:pass/word@example.com/files?signature=abc".into();
        assert_eq!(Field::new("url", Some(&url)).hit().value, "ftp://example.com/files");
    }
}
