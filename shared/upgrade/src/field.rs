//! How the rules read specs.

use kops_model::version::Version;
use serde_json::Value;

use super::hit::Hit;

/// The longest value that a hit shows.
const MAX_SHOWN_BYTES: usize = 200;

/// A position in a spec: the value there, if there is one, and the name that a finding gives the position.
///
/// The rules cover fields that kOps has long removed, so they read specs as untyped JSON. Going down to a
/// field never fails: a field that is absent or `null` is unset, and so is everything below it.
#[derive(Debug, Clone)]
pub(crate) struct Field<'a> {
    /// For example `spec.networking.calico`, or `InstanceGroup/nodes spec.image`.
    pub(crate) name: String,
    value: Option<&'a Value>,
}

impl<'a> Field<'a> {
    /// The name of a whole object is empty or ends in a space, so that no dot is put before its keys.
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

    /// This field if it is set, and otherwise `fallback`.
    pub(crate) fn or(self, fallback: Self) -> Self {
        if self.is_set() { self } else { fallback }
    }

    /// The items of a list. Each is named `list[name]` if it has a `name` key, and otherwise `list[index]`.
    pub(crate) fn items(&self) -> Vec<Self> {
        let items = self.value.and_then(Value::as_array).into_iter().flatten();
        let named = items.enumerate().map(|(index, item)| {
            let label = item["name"].as_str().map_or_else(|| index.to_string(), str::to_owned);
            Self::new(format!("{}[{label}]", self.name), Some(item))
        });
        named.collect()
    }

    /// The keys of a mapping, each with its field.
    pub(crate) fn entries(&self) -> Vec<(&'a str, Self)> {
        let keys = self.value.and_then(Value::as_object).into_iter().flat_map(|map| map.keys());
        keys.map(|key| (key.as_str(), self.key(key))).collect()
    }

    /// Whether the field is there at all. For a few fields, kOps takes an empty string for a value.
    pub(crate) fn is_present(&self) -> bool {
        self.value.is_some()
    }

    /// Whether the field has a value. As in kOps, an empty string is unset, while an empty mapping is set.
    pub(crate) fn is_set(&self) -> bool {
        self.value.is_some_and(|value| value.as_str() != Some(""))
    }

    /// The value as text, which is empty if the field is unset. A list or a mapping gives its JSON.
    pub(crate) fn text(&self) -> String {
        match self.value {
            None => String::new(),
            Some(Value::String(text)) => text.clone(),
            Some(other) => other.to_string(),
        }
    }

    /// Every string in the value, at any depth.
    pub(crate) fn strings(&self) -> Vec<&'a str> {
        fn strings_in(value: &Value) -> Vec<&str> {
            match value {
                Value::String(text) => vec![text],
                Value::Array(items) => items.iter().flat_map(strings_in).collect(),
                Value::Object(entries) => entries.values().flat_map(strings_in).collect(),
                _ => Vec::new(),
            }
        }
        self.value.map(strings_in).unwrap_or_default()
    }

    pub(crate) fn equals(&self, text: &str) -> bool {
        self.text() == text
    }

    /// The value as a boolean, in any spelling that kOps reads as one.
    fn as_bool(&self) -> Option<bool> {
        match self.text().to_ascii_lowercase().as_str() {
            "true" | "yes" | "y" | "on" => Some(true),
            "false" | "no" | "n" | "off" => Some(false),
            _ => None,
        }
    }

    /// Whether the field is set to true. An unset field is neither true nor false.
    pub(crate) fn is_true(&self) -> bool {
        self.as_bool() == Some(true)
    }

    /// Whether the field is set to false.
    pub(crate) fn is_false(&self) -> bool {
        self.as_bool() == Some(false)
    }

    /// A hit on this field. Specs can hold scripts and credentials, so the hit shows the value only if it
    /// is a short, one-line scalar. For a value that may itself be a secret, use [`Self::hit_redacted`].
    pub(crate) fn hit(&self) -> Hit {
        if !self.is_set() {
            return Hit::new(&self.name, "unset");
        }
        let text = self.text();
        let is_collection = matches!(self.value, Some(Value::Object(_) | Value::Array(_)));
        if is_collection || text.len() > MAX_SHOWN_BYTES || text.contains('\n') {
            return self.hit_redacted();
        }
        Hit::new(&self.name, without_credentials(&text))
    }

    /// A hit on this field that shows `set` in place of the value.
    pub(crate) fn hit_redacted(&self) -> Hit {
        Hit::new(&self.name, "set")
    }

    pub(crate) fn hit_if(&self, condition: bool) -> Option<Hit> {
        condition.then(|| self.hit())
    }

    pub(crate) fn hit_if_set(&self) -> Option<Hit> {
        self.hit_if(self.is_set())
    }

    pub(crate) fn hit_if_unset(&self) -> Option<Hit> {
        self.hit_if(!self.is_set())
    }

    pub(crate) fn hit_if_true(&self) -> Option<Hit> {
        self.hit_if(self.is_true())
    }

    pub(crate) fn hit_if_equals(&self, text: &str) -> Option<Hit> {
        self.hit_if(self.equals(text))
    }

    /// A hit if the field is set to anything but `text`.
    pub(crate) fn hit_if_other_than(&self, text: &str) -> Option<Hit> {
        self.hit_if(self.is_set() && !self.equals(text))
    }

    pub(crate) fn hit_if_starts_with(&self, prefix: &str) -> Option<Hit> {
        self.hit_if(self.text().starts_with(prefix))
    }

    /// A hit if the field holds a version for which `is_affected` is true. A value that is not a version
    /// gives a hit that is marked as unknown.
    pub(crate) fn hit_if_version(&self, is_affected: impl Fn(&Version) -> bool) -> Option<Hit> {
        if !self.is_set() {
            return None;
        }
        match self.text().parse() {
            Ok(version) => self.hit_if(is_affected(&version)),
            Err(_) => Some(self.hit().unknown_because("it is not a version")),
        }
    }
}

/// A URL may carry a password before its host, and a signature in its query.
fn without_credentials(text: &str) -> String {
    let Some(scheme_end) = text.find("://") else { return text.to_owned() };
    let query = text[scheme_end..].find(['?', '#']).map_or(text.len(), |at| scheme_end + at);
    kops_model::url::without_credentials(&text[..query])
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
