//! Redacts objects by their structure, and then each of their strings as text.

use base64::{Engine, prelude::BASE64_STANDARD};
use kops_model::yaml;
use serde_json::{Map, Value};

use super::{
    HIDDEN, Redactor,
    names::{self, Hide},
};

/// Shorter values, such as `1` or `dev`, would be found in strings that have nothing to do with them.
const MIN_REPEAT_LENGTH: usize = 6;
/// How many documents may be nested in each other's strings. A deeper one is redacted as text.
const MAX_NESTING: u8 = 4;

/// Where in an object a value is.
#[derive(Clone, Copy, Default)]
struct Position {
    /// In a custom resource's schema, where a field's name is followed by its description.
    in_schema: bool,
    /// How many strings it is inside.
    depth: u8,
    /// How values are hidden here, because of a credential's name further up.
    group: Hide,
}

/// Hides a string or a number, or those of a list, as `how` says.
fn hide_plain_values(value: &mut Value, how: Hide) {
    let is_secret = match value {
        _ if how == Hide::Never => false,
        Value::Array(items) => return items.iter_mut().for_each(|item| hide_plain_values(item, how)),
        Value::String(text) => how.applies_to(text.as_bytes()),
        Value::Number(number) => how.applies_to(number.to_string().as_bytes()),
        Value::Null | Value::Bool(_) | Value::Object(_) => false,
    };
    if is_secret {
        hide(value);
    }
}

fn hide(value: &mut Value) {
    match value {
        Value::Object(fields) => fields.values_mut().for_each(hide),
        Value::Array(items) => items.iter_mut().for_each(hide),
        Value::Null | Value::Bool(_) => {}
        Value::String(text) if text.is_empty() => {}
        Value::String(_) | Value::Number(_) => *value = HIDDEN.into(),
    }
}

fn each_string(value: &mut Value, change: &impl Fn(&mut String)) {
    match value {
        Value::Object(fields) => fields.values_mut().for_each(|value| each_string(value, change)),
        Value::Array(items) => items.iter_mut().for_each(|value| each_string(value, change)),
        Value::String(text) => change(text),
        Value::Null | Value::Bool(_) | Value::Number(_) => {}
    }
}

/// Hides a Secret's values, and their repeats elsewhere in it. Its name and keys stay.
fn hide_secret(secret: &mut Map<String, Value>) {
    let mut values = Vec::new();
    for key in ["data", "stringData"] {
        for value in secret
            .get(key)
            .and_then(Value::as_object)
            .into_iter()
            .flat_map(Map::values)
            .filter_map(Value::as_str)
        {
            let decoded = BASE64_STANDARD.decode(value).ok().and_then(|bytes| String::from_utf8(bytes).ok());
            values.extend(
                decoded
                    .map(|text| text.trim().to_owned())
                    .into_iter()
                    .chain([value.to_owned(), BASE64_STANDARD.encode(value)]),
            );
        }
        secret.get_mut(key).into_iter().for_each(hide);
    }
    for key in ["annotations", "labels"] {
        let Some(section) = secret.get_mut("metadata").and_then(|metadata| metadata.get_mut(key)) else {
            continue;
        };
        each_string(section, &|text| {
            // A tool's copy of the object may hold earlier values too, in any form.
            if text.contains(['{', '\n'])
                || text.len() > 256
                || values
                    .iter()
                    .any(|value| text == value || value.len() >= MIN_REPEAT_LENGTH && text.contains(value))
            {
                *text = HIDDEN.into();
            }
        });
    }
}

/// The YAML documents in a string, read from its `redacted` text if that still parses. Other text has none.
///
/// Returns `None` if the limits on YAML refuse the string. It may then hold a secret that only its
/// structure would reveal, so the caller must hide all of it.
fn yaml_documents(redacted: &str, original: &str) -> Option<Vec<Value>> {
    if ![":\n", ":\r\n", ": {", "value:"].iter().any(|sign| original.contains(sign)) {
        // JSON that is too deep for the JSON parser comes here.
        let is_refused = original.trim_start().starts_with(['{', '['])
            && yaml::Input::new(original.as_bytes()).is_err_and(|error| error.is_refused_by_limits());
        return if is_refused { None } else { Some(Vec::new()) };
    }
    match yaml::documents(redacted.as_bytes()).or_else(|_| yaml::documents(original.as_bytes())) {
        Ok(documents) => Some(documents),
        Err(error) if error.is_refused_by_limits() => None,
        Err(_) => Some(Vec::new()),
    }
}

/// A field's value ends where the field does, so a name such as `server.key` can be taken at its word.
fn judge_field(group: Hide, name: &str) -> Hide {
    let name = name.strip_suffix(".txt").unwrap_or(name);
    let is_key = name
        .len()
        .checked_sub(4)
        .and_then(|at| name.get(at..))
        .is_some_and(|end| end.eq_ignore_ascii_case("_key") || end == ".key");
    if is_key { Hide::Always } else { names::judge_within(group, name) }
}

impl Redactor {
    /// Redacts an object in place. An item of a Kubernetes list must have its `kind`.
    pub(crate) fn object(&self, value: &mut Value) {
        self.value(value, Position::default());
    }

    fn value(&self, value: &mut Value, position: Position) {
        match value {
            Value::Object(fields) => self.fields(fields, position),
            Value::Array(items) => self.items(items, position),
            Value::String(text) => self.string(text, position),
            Value::Null | Value::Bool(_) | Value::Number(_) => {}
        }
    }

    /// An array may be a command line.
    fn items(&self, items: &mut [Value], position: Position) {
        let mut follows_flag = false;
        for item in items {
            let word = item.as_str().unwrap_or_default();
            let is_value = follows_flag && !word.starts_with("--");
            follows_flag = word.starts_with('-') && !word.contains('=') && names::judge(word) == Hide::Always;
            let setting = word.split_once('=').filter(|(name, value)| {
                !name.contains(char::is_whitespace)
                    && judge_field(Hide::Never, name).applies_to(value.as_bytes())
            });
            match setting {
                _ if is_value => hide_plain_values(item, Hide::Always),
                Some((name, _)) => *item = self.text(&format!("{name}={HIDDEN}")).into(),
                None => self.value(item, position),
            }
        }
    }

    fn fields(&self, fields: &mut Map<String, Value>, position: Position) {
        if fields.get("kind").is_some_and(|kind| kind == "Secret") {
            hide_secret(fields);
        }
        // A taint or a toleration has a key and a value too.
        let is_taint = fields.contains_key("effect") || fields.contains_key("operator");
        let names = ["name", "Name", "key", "Key"].iter().filter_map(|key| fields.get(*key)?.as_str());
        let of_value =
            names.map(|name| judge_field(Hide::Never, name)).max().filter(|_| !is_taint).unwrap_or_default();
        for (key, value) in fields {
            let how = match key.as_str() {
                // Scripts and files for machines, and bytes in which no pattern could find a secret.
                "additionalUserData" | "fileAssets" => {
                    let parts = value.as_array_mut().into_iter().flatten();
                    parts.filter_map(|part| part.get_mut("content")).for_each(hide);
                    Hide::Never
                }
                "binaryData" | "userData" | "UserData" if !position.in_schema => {
                    hide(value);
                    Hide::Never
                }
                "value" | "Value" => of_value.max(position.group),
                // A list of secrets is mostly one of their names.
                _ if value.is_array() && key.ends_with("ecrets") => Hide::IfRandom,
                _ => judge_field(position.group, key),
            };
            hide_plain_values(value, how);
            let in_schema = position.in_schema || key == "openAPIV3Schema";
            let is_group =
                (value.is_object() || value.is_array()) && !in_schema && key != "additionalUserData";
            let group = if is_group { names::judge_group_within(position.group, key) } else { Hide::Never };
            let group = if is_group && key.eq_ignore_ascii_case("value") { how } else { group };
            self.value(value, Position { in_schema, group, ..position });
        }
    }

    /// A string may be a document itself, as `last-applied-configuration` and many a ConfigMap's value are.
    fn string(&self, text: &mut String, position: Position) {
        let has_hint = self.hints.is_match(text.as_bytes());
        if !has_hint && self.custom.is_empty() && !self.encoded.is_match(text.as_bytes()) {
            return;
        }
        let (parse, inside) =
            (position.depth < MAX_NESTING, Position { depth: position.depth + 1, ..position });
        let redact_if_needed = |document: &Value| {
            let mut redacted = document.clone();
            self.value(&mut redacted, inside);
            if redacted == *document { None } else { Some(redacted) }
        };
        if parse
            && text.trim_start().starts_with(['{', '['])
            && let Ok(document) = serde_json::from_str(text)
        {
            if let Some(redacted) = redact_if_needed(&document) {
                *text = redacted.to_string();
            }
            // The built-in rules for text would only break the syntax now.
            for pattern in &self.custom {
                *text =
                    String::from_utf8_lossy(&pattern.replace_all(text.as_bytes(), HIDDEN.as_bytes())).into();
            }
            return;
        }
        let original = std::mem::take(text);
        *text = self.text(&original);
        if !parse || !has_hint || position.in_schema {
            return;
        }
        let Some(documents) = yaml_documents(text, &original) else {
            *text = HIDDEN.into();
            return;
        };
        // Writing YAML anew loses its comments, so that is done only if the rules for text missed something.
        let documents = documents.into_iter().filter(|it| it.is_object() || it.is_array());
        if let Some(redacted) = redact_if_needed(&documents.collect()) {
            let written = redacted.as_array().into_iter().flatten().filter_map(|it| yaml::to_string(it).ok());
            *text = self.text(&written.collect::<Vec<_>>().join("---\n"));
        }
    }
}
