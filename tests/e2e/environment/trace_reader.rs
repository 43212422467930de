//! Reads kOps' trace files from the format alone, with no code or library of the writer's.

use std::{collections::BTreeMap, fs, path::Path};

#[derive(Debug)]
pub struct Span {
    pub trace: Vec<u8>,
    pub id: Vec<u8>,
    pub parent: Vec<u8>,
    pub name: String,
    pub start: u64,
    pub end: u64,
    pub attributes: BTreeMap<String, String>,
    pub error: Option<String>,
}

fn crc32c(bytes: &[u8]) -> u32 {
    let shift = |crc: u32, _| (crc >> 1) ^ ((crc & 1) * 0x82f6_3b78);
    !bytes.iter().fold(!0, |crc, byte| (0..8).fold(crc ^ u32::from(*byte), shift))
}

fn varint(bytes: &mut &[u8]) -> usize {
    let byte = usize::from(*bytes.split_off_first().unwrap());
    if byte < 0x80 { byte } else { byte - 0x80 + (varint(bytes) << 7) }
}

/// The bytes of each field with this number.
fn all(mut message: &[u8], number: usize) -> Vec<&[u8]> {
    let mut found = Vec::new();
    while !message.is_empty() {
        let key = varint(&mut message);
        let length = match key & 7 {
            0 => message.iter().position(|byte| *byte < 0x80).unwrap() + 1,
            1 => 8,
            2 => varint(&mut message),
            other => panic!("wire type {other}"),
        };
        let value = message.split_off(..length).unwrap();
        found.extend((key >> 3 == number).then_some(value));
    }
    found
}

fn one(message: &[u8], number: usize) -> &[u8] {
    all(message, number).pop().unwrap_or_default()
}

fn text(message: &[u8], number: usize) -> String {
    String::from_utf8(one(message, number).into()).unwrap()
}

fn attributes(message: &[u8], number: usize) -> BTreeMap<String, String> {
    all(message, number).into_iter().map(|pair| (text(pair, 1), text(one(pair, 2), 1))).collect()
}

fn span(message: &[u8]) -> Span {
    let time = |number| u64::from_le_bytes(one(message, number).try_into().unwrap());
    let status = one(message, 15);
    Span {
        trace: one(message, 1).into(),
        id: one(message, 2).into(),
        parent: one(message, 4).into(),
        name: text(message, 5),
        start: time(7),
        end: time(8),
        attributes: attributes(message, 9),
        error: (one(status, 3) == [2]).then(|| text(status, 2)),
    }
}

/// The spans of a whole file, the root last. Panics unless each record is valid and they form one tree.
pub fn read(path: &Path) -> Vec<Span> {
    let file = fs::read(path).unwrap();
    let (mut rest, mut records) = (&file[..], Vec::new());
    while !rest.is_empty() {
        let [length, crc, flags, code] =
            [(); 4].map(|()| u32::from_be_bytes(rest.split_off(..4).unwrap().try_into().unwrap()));
        let body = rest.split_off(..length as usize).unwrap();
        assert_eq!((crc, flags), (crc32c(body), 0));
        records.push((code, body));
    }
    let (code, declaration) = records.remove(0);
    assert_eq!((code, varint(&mut one(declaration, 1))), (1, 32));
    assert_eq!(text(declaration, 2), "opentelemetry.proto.collector.trace.v1.ExportTraceServiceRequest");
    let mut spans = Vec::new();
    for (code, export) in records {
        assert_eq!(code, 32);
        assert_eq!(attributes(one(one(export, 1), 1), 1)["service.name"], "kops-plugins");
        spans.extend(all(one(one(export, 1), 2), 2).into_iter().map(span));
    }
    let (root, others) = spans.split_last().unwrap();
    assert_eq!((root.trace.len(), root.id.len(), root.parent.len()), (16, 8, 0));
    for span in others {
        let parent = spans.iter().find(|other| other.id == span.parent).unwrap();
        assert_eq!(span.trace, root.trace);
        assert!(parent.start <= span.start && span.start <= span.end && span.end <= root.end, "{span:?}");
    }
    spans
}

#[test]
fn the_checksum_is_castagnolis() {
    assert_eq!(crc32c(b"123456789"), 0xe306_9283);
}
