//! Cuts a JSON list into its items as the bytes arrive, so that only one item is held at a time.

use crate::request::MAX_OBJECT_BYTES;

/// Finds the objects in the arrays of a top-level object. It only counts brackets, and leaves the
/// parsing of each item to the caller.
#[derive(Default)]
pub struct Splitter {
    /// Everything but the items, with arrays left empty.
    envelope: Vec<u8>,
    /// The name of the array that we are in.
    array: Option<String>,
    item: Vec<u8>,
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl Splitter {
    /// Calls `on_item` for each item that ends in `chunk`, with the name of the item's array.
    pub fn feed(
        &mut self,
        chunk: &[u8],
        on_item: &mut dyn FnMut(&str, &[u8]) -> serde_json::Result<()>,
    ) -> serde_json::Result<()> {
        let mut item_start = 0;
        for (at, &byte) in chunk.iter().enumerate() {
            if self.in_string {
                self.in_string = self.escaped || byte != b'"';
                self.escaped = !self.escaped && byte == b'\\';
            } else if byte == b'"' {
                self.in_string = true;
            } else if matches!(byte, b'{' | b'[') {
                self.depth += 1;
                if self.depth == 2 && byte == b'[' {
                    let name = self.envelope.rsplit(|byte| *byte == b'"').nth(1).unwrap_or_default();
                    self.array = Some(String::from_utf8_lossy(name).into_owned());
                    self.envelope.push(byte);
                } else if self.depth == 3 {
                    item_start = at;
                }
            } else if matches!(byte, b'}' | b']') {
                self.depth = self.depth.saturating_sub(1);
                match &self.array {
                    Some(array) if self.depth == 2 => {
                        self.item.extend_from_slice(&chunk[item_start..=at]);
                        on_item(array, &self.item)?;
                        self.item.clear();
                    }
                    Some(_) if self.depth == 1 => self.array = None,
                    _ => {}
                }
            }
            if self.array.is_none() {
                self.envelope.push(byte);
            }
        }
        if self.array.is_some() && self.depth > 2 {
            self.item.extend_from_slice(&chunk[item_start..]);
        }
        if self.item.len().max(self.envelope.len()) > MAX_OBJECT_BYTES {
            return Err(serde::de::Error::custom("an object is too long"));
        }
        Ok(())
    }

    /// The JSON around the items. It is valid only if the whole list has arrived.
    pub fn envelope(&self) -> &[u8] {
        &self.envelope
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn items_are_the_same_wherever_chunks_end() {
        let list = r#"{"kind":"L","items" : [ {"a":"}\"]\\"}, {"b":[{}]} ],"metadata":{"c":{"d":[1]}}}"#;
        for size in 1..=list.len() {
            let (mut splitter, mut items) = (Splitter::default(), Vec::new());
            for chunk in list.as_bytes().chunks(size) {
                let mut on_item = |array: &str, item: &[u8]| {
                    items.push(format!("{array} {}", str::from_utf8(item).unwrap()));
                    Ok(())
                };
                splitter.feed(chunk, &mut on_item).unwrap();
            }
            assert_eq!(items, [r#"items {"a":"}\"]\\"}"#, r#"items {"b":[{}]}"#]);
            assert_eq!(splitter.envelope(), br#"{"kind":"L","items" : [],"metadata":{"c":{"d":[1]}}}"#);
        }
    }
}
