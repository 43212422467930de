//! Secrets that span lines, such as a private key or a YAML block.

use regex::bytes::Regex;

use super::{
    HIDDEN, ascii,
    patterns::{CREDENTIAL, VARIABLE},
};

/// The most lines that a key or a quoted value can have. One that never ends must not hide a whole log.
const MAX_SPAN_LINES: u16 = 256;

/// The multi-line secrets that earlier lines have begun and not ended.
#[derive(Default)]
pub(super) struct OpenSpans {
    /// For how many more lines a private key may go on. Another writer's lines may come in between.
    key_lines_left: u16,
    /// The last line was part of a key.
    after_key: bool,
    /// For how many more lines a value in triple quotes may go on.
    quoted_lines_left: u16,
    /// The indent of the name whose value is a YAML block.
    block_indent: Option<usize>,
    /// The last line named a credential, and this one may give its value.
    after_credential_name: bool,
}

impl OpenSpans {
    pub(super) fn is_any_open(&self) -> bool {
        self.key_lines_left > 0
            || self.quoted_lines_left > 0
            || self.block_indent.is_some()
            || self.after_credential_name
    }

    /// For when part of a line was dropped, in which a private key may have begun.
    pub(super) fn assume_key_began(&mut self) {
        self.key_lines_left = MAX_SPAN_LINES;
    }
}

pub(super) struct Spans {
    key_marker: Regex,
    key_line: Regex,
    /// What may directly follow a line of a key: its headers, a blank line or its short end.
    key_rest: Regex,
    opens_block: Regex,
    opens_quotes: Regex,
    quotes: Regex,
    name: Regex,
    value: Regex,
}

impl Spans {
    pub(super) fn new() -> Result<Self, regex::Error> {
        let name = format!("(?i)(?:{CREDENTIAL}|{VARIABLE})");
        Ok(Self {
            key_marker: ascii("-----(BEGIN|END) [A-Z0-9 ]*PRIVATE KEY(?: BLOCK)?-----")?,
            key_line: ascii("[A-Za-z0-9+/]{40}")?,
            key_rest: ascii("^.{0,27}$|Proc-Type:|DEK-Info:|[=:]$|[A-Za-z0-9+/=]{16}")?,
            opens_block: ascii(&format!(r#"{name}["']?: +[|>][-+0-9]*$"#))?,
            opens_quotes: ascii(&format!(r#"{name}["']? *[=:] *(?:"""|''')"#))?,
            quotes: ascii(r#""""|'''"#)?,
            name: ascii(&format!(r#"(?i)\bname"?: +["']?[\w.-]*{name}["']?,?$"#))?,
            value: ascii(r#"(?i)(?:^|\s)"?value"?: +"#)?,
        })
    }

    /// Redacts a line, given without its line break, and notes what it leaves open.
    pub(super) fn line(&self, line: &[u8], open: &mut OpenSpans) -> Vec<u8> {
        let hidden_from = |at: usize| [&line[..at], HIDDEN.as_bytes()].concat();
        let indent = line.iter().take_while(|byte| b" \t".contains(byte)).count();
        open.block_indent = open.block_indent.filter(|outer| line.is_empty() || indent > *outer);
        if open.block_indent.is_some() {
            return if line.is_empty() { Vec::new() } else { hidden_from(indent) };
        }
        if open.quoted_lines_left > 0 {
            open.quoted_lines_left = if self.quotes.is_match(line) { 0 } else { open.quoted_lines_left - 1 };
            return hidden_from(indent);
        }
        let without_keys = self.without_keys(line, open);
        let follows_name = std::mem::replace(&mut open.after_credential_name, self.name.is_match(line));
        if follows_name && let Some(lead) = self.value.find(line) {
            open.block_indent = Some(indent);
            return hidden_from(lead.end());
        }
        if let Some(lead) = self.opens_quotes.find(line) {
            open.quoted_lines_left =
                if self.quotes.is_match(&line[lead.end()..]) { 0 } else { MAX_SPAN_LINES };
            return self.without_keys(&hidden_from(lead.end()), &mut OpenSpans::default());
        }
        if self.opens_block.is_match(line) {
            open.block_indent = Some(line.iter().take_while(|byte| b" \t-".contains(byte)).count());
        }
        without_keys
    }

    fn without_keys(&self, line: &[u8], open: &mut OpenSpans) -> Vec<u8> {
        let mut inside = open.key_lines_left > 0
            && (self.key_line.is_match(line) || open.after_key && self.key_rest.is_match(line));
        open.key_lines_left = open.key_lines_left.saturating_sub(1);
        let (mut kept, mut from) = (Vec::with_capacity(line.len()), 0);
        for marker in self.key_marker.captures_iter(line) {
            let (span, begins) = (marker.get_match().range(), &marker[1] == b"BEGIN");
            let before = &line[from..span.start];
            let stays = begins && !inside || before.trim_ascii().is_empty();
            kept.extend_from_slice(if stays { before } else { HIDDEN.as_bytes() });
            kept.extend_from_slice(&line[span.clone()]);
            (inside, from, open.key_lines_left) = (begins, span.end, if begins { MAX_SPAN_LINES } else { 0 });
        }
        let rest = &line[from..];
        if inside && !rest.is_empty() {
            kept.extend(rest.iter().take_while(|byte| **byte == b' ').chain(HIDDEN.as_bytes()));
        } else {
            kept.extend_from_slice(rest);
        }
        open.after_key = inside;
        kept
    }
}
