//! Reads parts of a JSON value that may be absent.

use serde_json::Value;

/// The items of an array. Anything else has none.
pub(crate) fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// A string that is not empty.
pub(crate) fn text(value: &Value) -> Option<&str> {
    value.as_str().filter(|text| !text.is_empty())
}

/// A string or a number as text, as ids may be either.
pub(crate) fn scalar(value: &Value) -> Option<String> {
    text(value).map(str::to_owned).or_else(|| Some(value.as_number()?.to_string()))
}
