//! Reads a list of pods from protobuf, which the API server writes several times faster than JSON.
//!
//! Each pod is turned into JSON that has only the fields of [`WirePod`], so there is one reader for both.
//! The field numbers are those of `generated.proto` in Kubernetes' `core/v1` and `meta/v1`.

use std::io::Write;

use jiff::Timestamp;

use super::WirePod;
use crate::request::MAX_OBJECT_BYTES;

const MAGIC: &[u8] = b"k8s\0";

/// A message's fields: number, name in JSON, and type.
type Fields = &'static [(u64, &'static str, Type)];

enum Type {
    Text,
    Number,
    Bool,
    Time,
    Quantity,
    Message(Fields),
    /// A message whose fields belong to its parent in JSON.
    Inline(Fields),
    List(&'static Type),
    Map(&'static Type),
}

use Type::{Bool, Inline, List, Map, Message, Number, Quantity, Text, Time};

const POD: Fields =
    &[(1, "metadata", Message(METADATA)), (2, "spec", Message(SPEC)), (3, "status", Message(STATUS))];
const METADATA: Fields = &[
    (1, "name", Text),
    (3, "namespace", Text),
    (5, "uid", Text),
    (6, "resourceVersion", Text),
    (8, "creationTimestamp", Time),
    (9, "deletionTimestamp", Time),
    (11, "labels", Map(&Text)),
    (12, "annotations", Map(&Text)),
    (13, "ownerReferences", List(&Message(OWNER))),
];
const OWNER: Fields =
    &[(1, "kind", Text), (3, "name", Text), (5, "apiVersion", Text), (6, "controller", Bool)];
const SPEC: Fields = &[
    (1, "volumes", List(&Message(&[(1, "name", Text), (2, "", Inline(VOLUME_SOURCE))]))),
    (2, "containers", List(&Message(CONTAINER))),
    (7, "nodeSelector", Map(&Text)),
    (10, "nodeName", Text),
    (18, "affinity", Message(&[(1, "nodeAffinity", Message(&[(1, "required", Message(NODE_SELECTOR))]))])),
    (20, "initContainers", List(&Message(CONTAINER))),
    (22, "tolerations", List(&Message(TOLERATION))),
    (24, "priorityClassName", Text),
    (32, "overhead", Map(&Quantity)),
    (40, "resources", Message(RESOURCES)),
];
const VOLUME_SOURCE: Fields = &[
    (2, "emptyDir", Message(&[(1, "medium", Text)])),
    (10, "persistentVolumeClaim", Message(&[(1, "claimName", Text)])),
    (29, "ephemeral", Message(&[])),
];
const CONTAINER: Fields =
    &[(2, "image", Text), (8, "resources", Message(RESOURCES)), (24, "restartPolicy", Text)];
const RESOURCES: Fields = &[(2, "requests", Map(&Quantity))];
const NODE_SELECTOR: Fields = &[(1, "nodeSelectorTerms", List(&Message(TERM)))];
const TERM: Fields =
    &[(1, "matchExpressions", List(&Message(RULE))), (2, "matchFields", List(&Message(RULE)))];
const RULE: Fields = &[(1, "key", Text), (2, "operator", Text), (3, "values", List(&Text))];
const TOLERATION: Fields =
    &[(1, "key", Text), (2, "operator", Text), (3, "value", Text), (4, "effect", Text)];
const STATUS: Fields = &[
    (1, "phase", Text),
    (2, "conditions", List(&Message(CONDITION))),
    (3, "message", Text),
    (4, "reason", Text),
    (8, "containerStatuses", List(&Message(CONTAINER_STATUS))),
    (10, "initContainerStatuses", List(&Message(CONTAINER_STATUS))),
];
const CONDITION: Fields =
    &[(1, "type", Text), (2, "status", Text), (5, "reason", Text), (6, "message", Text)];
const CONTAINER_STATUS: Fields = &[(1, "name", Text), (2, "state", Message(STATE)), (4, "ready", Bool)];
const STATE: Fields = &[
    (1, "waiting", Message(&[(1, "reason", Text), (2, "message", Text)])),
    (3, "terminated", Message(&[(1, "exitCode", Number), (3, "reason", Text), (4, "message", Text)])),
];

/// A field's value. Kubernetes' objects have only integers and values with a length.
#[derive(Clone, Copy, Default)]
struct Raw<'a> {
    number: u64,
    bytes: &'a [u8],
}

fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let (mut value, mut shift) = (0, 0);
    while let ([byte, rest @ ..], ..64) = (*bytes, shift) {
        *bytes = rest;
        value |= u64::from(byte & 0x7f) << shift;
        if byte & 0x80 == 0 {
            return Some(value);
        }
        shift += 7;
    }
    None
}

/// Takes the next field off `message`. `None` if it is not all there.
fn next_field<'a>(message: &mut &'a [u8]) -> Option<(u64, Raw<'a>)> {
    let (key, number) = (varint(message)?, varint(message)?);
    let bytes = match key & 7 {
        0 => &[],
        2 => message.split_off(..usize::try_from(number).ok()?)?,
        _ => return None,
    };
    Some((key >> 3, Raw { number, bytes }))
}

fn field(mut message: &[u8], wanted: u64) -> Raw<'_> {
    std::iter::from_fn(|| next_field(&mut message))
        .find(|(number, _)| *number == wanted)
        .unwrap_or_default()
        .1
}

fn write_value(json: &mut Vec<u8>, kind: &Type, raw: Raw<'_>) -> Option<()> {
    match kind {
        Text if raw.bytes.iter().all(|byte| matches!(byte, b' '..=b'~') && !b"\"\\".contains(byte)) => {
            [b"\"", raw.bytes, b"\""].iter().try_for_each(|part| json.write_all(part)).ok()
        }
        Text => serde_json::to_writer(json, &String::from_utf8_lossy(raw.bytes)).ok(),
        Number => write!(json, "{}", raw.number.cast_signed()).ok(),
        Bool => write!(json, "{}", raw.number != 0).ok(),
        Time => {
            write!(json, "\"{}\"", Timestamp::from_second(field(raw.bytes, 1).number.cast_signed()).ok()?)
                .ok()
        }
        Quantity => write_value(json, &Text, field(raw.bytes, 1)),
        Message(fields) => {
            json.push(b'{');
            write_fields(json, fields, raw.bytes)?;
            json.write_all(b"}").ok()
        }
        Inline(fields) => write_fields(json, fields, raw.bytes),
        List(item) => write_value(json, item, raw),
        Map(value) => {
            write_value(json, &Text, field(raw.bytes, 1))?;
            json.push(b':');
            write_value(json, value, field(raw.bytes, 2))
        }
    }
}

/// Of the conditions that are true, only `Ready` is read. A healthy pod has four more.
fn is_routine_condition(condition: &[u8]) -> bool {
    field(condition, 2).bytes == b"True" && field(condition, 1).bytes != b"Ready"
}

/// The entries of a list or a map follow one another, each as a field of the same number.
fn write_fields(json: &mut Vec<u8>, fields: Fields, mut message: &[u8]) -> Option<()> {
    let (mut previous, mut closing) = (0, "");
    while !message.is_empty() {
        let (number, raw) = next_field(&mut message)?;
        let Some((_, name, kind)) = fields.iter().find(|(known, ..)| *known == number) else { continue };
        match kind {
            // JSON leaves out a text that is not set, where protobuf has an empty one.
            Text | Time if raw.bytes.is_empty() => continue,
            List(_) if *name == "conditions" && is_routine_condition(raw.bytes) => continue,
            Inline(_) => {}
            _ if number == previous => json.push(b','),
            _ => {
                json.extend(closing.as_bytes());
                let comma = if json.last() == Some(&b'{') { "" } else { "," };
                let opening;
                (opening, closing) = match kind {
                    List(_) => ("[", "]"),
                    Map(_) => ("{", "}"),
                    _ => ("", ""),
                };
                [comma, "\"", name, "\":", opening].iter().for_each(|part| json.extend(part.as_bytes()));
            }
        }
        previous = number;
        write_value(json, kind, raw)?;
    }
    json.write_all(closing.as_bytes()).ok()
}

/// Cuts a `PodList` into its pods as the bytes arrive.
#[derive(Default)]
pub struct PodListReader {
    buffer: Vec<u8>,
    /// How many bytes of the list are still to come. Absent until its envelope has been read.
    left: Option<usize>,
    resource_version: String,
    has_more_pages: bool,
    json: Vec<u8>,
}

impl PodListReader {
    /// Calls `on_pod` for each pod that ends in `chunk`. `None` if this is no list of pods in protobuf.
    pub fn feed(&mut self, chunk: &[u8], on_pod: &mut dyn FnMut(WirePod)) -> Option<()> {
        self.buffer.extend_from_slice(chunk);
        let mut rest = &self.buffer[..];
        if self.left.is_none() {
            if !rest.starts_with(&MAGIC[..MAGIC.len().min(rest.len())]) {
                return None;
            }
            self.left = list_length(&mut rest);
        }
        while let Some(left @ 1..) = self.left {
            let mut after = rest;
            let Some((number, raw)) = next_field(&mut after) else { break };
            self.left = Some(left.checked_sub(rest.len() - after.len())?);
            rest = after;
            if number == 1 {
                self.resource_version = String::from_utf8_lossy(field(raw.bytes, 2).bytes).into();
                self.has_more_pages = !field(raw.bytes, 3).bytes.is_empty();
            } else {
                self.json.clear();
                write_value(&mut self.json, &Message(POD), raw)?;
                on_pod(serde_json::from_str(str::from_utf8(&self.json).ok()?).ok()?);
            }
        }
        self.buffer.drain(..self.buffer.len() - rest.len());
        (self.buffer.len() <= MAX_OBJECT_BYTES).then_some(())
    }

    /// The list's resource version, if all its pods have been read.
    pub fn finish(self) -> Option<String> {
        (self.left == Some(0) && !self.has_more_pages).then_some(self.resource_version)
    }
}

/// Takes the envelope off `bytes` if it is all there: the magic, the kind, and the length of the list.
fn list_length(bytes: &mut &[u8]) -> Option<usize> {
    let mut rest = bytes.strip_prefix(MAGIC)?;
    let (_, type_meta) = next_field(&mut rest)?;
    let (_, length) = (varint(&mut rest)?, varint(&mut rest)?);
    if field(type_meta.bytes, 2).bytes != b"PodList" {
        return None;
    }
    *bytes = rest;
    length.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::Resource;

    fn message(fields: &[(u8, &[u8])]) -> Vec<u8> {
        fields
            .iter()
            .flat_map(|(number, bytes)| [&[number << 3 | 2, bytes.len() as u8], *bytes].concat())
            .collect()
    }

    fn read(bytes: &[u8], chunk_size: usize) -> Option<(Vec<String>, String)> {
        let (mut reader, mut keys) = (PodListReader::default(), Vec::new());
        bytes.chunks(chunk_size).try_for_each(|chunk| reader.feed(chunk, &mut |pod| keys.push(pod.key())))?;
        Some((keys, reader.finish()?))
    }

    #[test]
    fn a_list_is_read_whole_or_not_at_all_wherever_its_chunks_end() {
        let label = message(&[(1, b"app"), (2, b"\"")]);
        let pod = |name: &[u8]| {
            message(&[(1, &message(&[(1, name), (2, b""), (3, b"ns"), (11, &label), (11, &label)]))])
        };
        let list = message(&[(1, &message(&[(2, b"7")])), (2, &pod(b"a")), (2, &pod(b"b"))]);
        let bytes = [MAGIC, &message(&[(1, &message(&[(1, b"v1"), (2, b"PodList")])), (2, &list)])].concat();
        for size in 1..=bytes.len() {
            assert_eq!(read(&bytes, size), Some((vec!["ns/a".into(), "ns/b".into()], "7".into())));
            assert_eq!(read(&bytes[..size - 1], 5), None);
        }
        assert_eq!(read(br#"{"kind":"PodList","items":[]}"#, 5), None);
    }
}
