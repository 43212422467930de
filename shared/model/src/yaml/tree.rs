//! Reads documents of any shape into JSON values.

use std::{
    cell::{Cell, RefCell},
    fmt,
};

use serde::{
    Deserialize, Deserializer,
    de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor},
};
use serde_json::{Map, Value};

use super::error::YamlError;

/// Reads every document that `open` yields.
///
/// `serde_yaml` gives a number's text only to a caller that asks for a string in advance. So if there are
/// unquoted fractions, the first pass finds them and a second pass reads them as strings.
pub(super) fn read<'a>(open: impl Fn() -> serde_yaml::Deserializer<'a>) -> Result<Vec<Value>, YamlError> {
    let first = Pass::default();
    let values = first.read(open())?;
    let fractions = first.fractions.into_inner();
    if fractions.is_empty() {
        return Ok(values);
    }
    drop(values);
    Pass { read_as_text: fractions, ..Pass::default() }.read(open())
}

/// One pass over the documents. A value's position is the number of values up to and including it.
#[derive(Default)]
struct Pass {
    position: Cell<usize>,
    /// The positions of the fractions that this pass has found.
    fractions: RefCell<Vec<usize>>,
    /// The positions of the fractions that an earlier pass found.
    read_as_text: Vec<usize>,
}

impl Pass {
    fn read(&self, documents: serde_yaml::Deserializer<'_>) -> Result<Vec<Value>, YamlError> {
        let root = Node { pass: self, is_root: true };
        documents.map(|document| Ok(root.deserialize(document)?)).collect()
    }
}

/// Reads one value with all that it contains.
#[derive(Clone, Copy)]
struct Node<'a> {
    pass: &'a Pass,
    is_root: bool,
}

impl Node<'_> {
    fn child(self) -> Self {
        Self { is_root: false, ..self }
    }
}

impl<'de> DeserializeSeed<'de> for Node<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<Value, D::Error> {
        self.pass.position.update(|position| position + 1);
        if self.pass.read_as_text.binary_search(&self.pass.position.get()).is_ok() {
            return String::deserialize(from).map(Value::String);
        }
        from.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Node<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value without a tag")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_none<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i128<E>(self, value: i128) -> Result<Value, E> {
        Ok(value.to_string().into())
    }

    fn visit_u128<E>(self, value: u128) -> Result<Value, E> {
        Ok(value.to_string().into())
    }

    fn visit_f64<E>(self, _: f64) -> Result<Value, E> {
        self.pass.fractions.borrow_mut().push(self.pass.position.get());
        Ok(Value::Null)
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| items.next_element_seed(self.child()).transpose()).collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let (mut map, mut merged) = (Map::new(), Vec::new());
        while let Some(key) = entries.next_key::<String>()? {
            match (key.as_str(), entries.next_value_seed(self.child())?) {
                ("<<", Value::Array(sources)) => merged.extend(sources),
                ("<<", source) => merged.push(source),
                // Two documents with no `---` between them look like this, and one would hide the other.
                ("kind", _) if self.is_root && map.contains_key("kind") => {
                    return Err(de::Error::custom(
                        "\"kind\" is given twice; is a --- missing in the document",
                    ));
                }
                (_, value) => _ = map.insert(key, value),
            }
        }
        for source in merged {
            let Value::Object(source) = source else {
                return Err(de::Error::custom("<< must merge a mapping"));
            };
            source.into_iter().for_each(|(key, value)| _ = map.entry(key).or_insert(value));
        }
        Ok(map.into())
    }
}
