//! Reading and writing YAML. Every input becomes an [`Input`] first, which checks it against the limits.
//! The archived `serde_yaml` crate is used in this module and nowhere else.

mod error;
mod limits;
mod slips;
#[cfg(test)]
mod tests;
mod tree;

use std::borrow::Cow;

pub use error::YamlError;
pub use limits::{MAX_BYTES, MAX_BYTES as MOST_BYTES};
use serde::{Deserialize, Deserializer, Serialize, de::DeserializeOwned};
use serde_json::Value;

/// The text of a file as editors and shells save it: UTF-8, or UTF-16 with a byte order mark. The mark is
/// not part of the text.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, YamlError> {
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if !is_malformed {
        return Ok(text);
    }
    if encoding != encoding_rs::UTF_8 {
        return Err(YamlError::invalid("it is not valid UTF-16"));
    }
    let valid = &bytes[..encoding_rs::Encoding::utf8_valid_up_to(bytes)];
    let line = valid.split(|byte| *byte == b'\n').count();
    Err(YamlError::invalid(format!("line {line} is not valid UTF-8; save the file as UTF-8")))
}

/// The text of a YAML file that is within the limits, and so is cheap to parse.
pub struct Input<'a>(Cow<'a, str>);

impl<'a> Input<'a> {
    /// Decodes and checks `bytes`. Fails, with the line, on a syntax error or at the first limit passed.
    pub fn new(bytes: &'a [u8]) -> Result<Self, YamlError> {
        limits::check_size(bytes)?;
        let text = decode(bytes)?;
        limits::check(&text)?;
        Ok(Self(text))
    }

    /// The decoded text, without a byte order mark.
    pub fn text(&self) -> &str {
        &self.0
    }

    /// Every document, empty ones as `null`. Merge keys are applied. A number with a fraction is kept as
    /// the text that was written, so that an unquoted `1.30` does not become 1.3.
    pub fn documents(&self) -> Result<Vec<Value>, YamlError> {
        tree::read(|| self.deserializers()).map_err(|error| error.with_slip(&self.0))
    }

    /// Reads the only document, empty ones aside. Fails with the line and the field at fault.
    pub(crate) fn parse<T: DeserializeOwned>(&self) -> Result<T, YamlError> {
        let mut found = Vec::new();
        for document in self.deserializers() {
            found.extend(self.read::<Option<T>>(document)?);
        }
        if found.len() > 1 {
            return Err(YamlError::invalid(format!("it holds {} documents, not one", found.len())));
        }
        match found.pop() {
            Some(value) => Ok(value),
            None => Ok(T::deserialize(Input("".into()).deserializers())?),
        }
    }

    /// Reads the documents at `indexes`, which count from 0 and are sorted, in one pass over the text.
    pub fn parse_at<T: DeserializeOwned>(&self, indexes: &[usize]) -> Result<Vec<T>, YamlError> {
        let needed = indexes.last().map_or(0, |last| last.saturating_add(1));
        let mut found = Vec::new();
        for (index, document) in self.deserializers().take(needed).enumerate() {
            if indexes.binary_search(&index).is_ok() {
                found.push(self.read(document)?);
            }
        }
        Ok(found)
    }

    fn read<T: DeserializeOwned>(&self, document: serde_yaml::Deserializer<'_>) -> Result<T, YamlError> {
        T::deserialize(document).map_err(|error| YamlError::from(error).with_slip(&self.0))
    }

    #[expect(clippy::disallowed_methods, reason = "the text has been checked")]
    fn deserializers(&self) -> serde_yaml::Deserializer<'_> {
        serde_yaml::Deserializer::from_str(&self.0)
    }
}

/// Checks a file and reads all of it, as [`Input::documents`] does.
pub fn documents(bytes: &[u8]) -> Result<Vec<Value>, YamlError> {
    Input::new(bytes)?.documents()
}

/// Checks a file and reads its only document, empty ones aside. Fails with the line and the field at fault.
pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, YamlError> {
    Input::new(bytes)?.parse()
}

/// Reads one of a file's documents, counted from 0.
pub fn parse_nth<T: DeserializeOwned>(bytes: &[u8], index: usize) -> Result<Option<T>, YamlError> {
    Ok(Input::new(bytes)?.parse_at(&[index])?.pop())
}

/// Reads `null` as the default, as Go does.
pub fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(from: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(from)?.unwrap_or_default())
}

/// Writes `value` with sorted keys, as kOps does, so that YAML 1.1 readers get the same value.
pub fn to_string(value: &impl Serialize) -> Result<String, YamlError> {
    let mut value = serde_json::to_value(value).map_err(|error| YamlError::invalid(error.to_string()))?;
    value.sort_all_objects();
    // serde_yaml leaves `yes` and `off` bare, which Go and PyYAML read as booleans. It does quote a
    // string that starts with a control character, so those words get one, taken out again below.
    flag_boolean_words(&mut value);
    let mut text = serde_yaml::to_string(&value)?;
    for word in BOOLEAN_WORDS {
        text = text.replace(&format!("\"\\x01{word}\""), &format!("\"{word}\""));
    }
    Ok(text)
}

const BOOLEAN_WORDS: [&str; 16] =
    ["y", "Y", "yes", "Yes", "YES", "n", "N", "no", "No", "NO", "on", "On", "ON", "off", "Off", "OFF"];

fn flag_boolean_words(value: &mut Value) {
    match value {
        Value::String(text) if BOOLEAN_WORDS.contains(&text.as_str()) => text.insert(0, '\x01'),
        Value::Array(items) => items.iter_mut().for_each(flag_boolean_words),
        Value::Object(fields) => fields.values_mut().for_each(flag_boolean_words),
        _ => {}
    }
}
