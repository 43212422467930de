//! Takes secrets out of text and objects. It errs on the side of hiding too much.
//!
//! Text is redacted one whole line at a time, so the result cannot depend on where a read ends.

mod object;
mod patterns;
mod spans;
#[cfg(test)]
mod tests;

use std::borrow::Cow;

use base64::{Engine, prelude::BASE64_STANDARD_NO_PAD};
use regex::bytes::{Captures, Regex};

use self::{
    patterns::{CREDENTIAL, HINTS, REFERENCE, VARIABLE, is_harmless},
    spans::{OpenSpans, Spans},
};

pub(crate) const HIDDEN: &str = "REDACTED";
/// A line is held whole so that no pattern is split. Of a longer one, only the start is kept.
const MAX_LINE_BYTES: usize = 1 << 20;

/// The compiled patterns: the built-in ones and those of `--redact`.
pub(crate) struct Redactor {
    built_in: Vec<Regex>,
    custom: Vec<Regex>,
    spans: Spans,
    /// Matches any text that a built-in rule might change.
    hints: Regex,
    /// A run of base64 that is long enough to hold a secret.
    encoded: Regex,
    credential_name: Regex,
    reference_name: Regex,
}

fn ascii(pattern: &str) -> Result<Regex, regex::Error> {
    Regex::new(&format!("(?-u){pattern}"))
}

impl Redactor {
    pub(crate) fn new(custom: Vec<Regex>) -> Result<Self, regex::Error> {
        Ok(Self {
            built_in: patterns::rules().iter().map(|pattern| ascii(pattern)).collect::<Result<_, _>>()?,
            custom,
            spans: Spans::new()?,
            hints: ascii(HINTS)?,
            encoded: ascii("([A-Za-z0-9+/]{32,})=*")?,
            credential_name: ascii(&format!(r"(?i)(?:{CREDENTIAL}|{VARIABLE}|[_.]key)(?:\.txt)?$"))?,
            reference_name: ascii(REFERENCE)?,
        })
    }

    /// Redacts a whole text.
    pub(crate) fn text(&self, text: &str) -> String {
        let (mut out, mut open) = (Vec::with_capacity(text.len()), OpenSpans::default());
        text.split_inclusive('\n').for_each(|line| self.line(line.as_bytes(), &mut open, &mut out));
        String::from_utf8(out).unwrap_or_else(|cut| String::from_utf8_lossy(cut.as_bytes()).into_owned())
    }

    /// Redacts a text that arrives in pieces.
    pub(crate) fn lines(&self) -> LineRedactor<'_> {
        LineRedactor { redactor: self, partial: Vec::new(), open: OpenSpans::default(), overlong: false }
    }

    /// Adds one line to `out`, redacted.
    fn line(&self, line: &[u8], open: &mut OpenSpans, out: &mut Vec<u8>) {
        let (body, end) = line.split_at(line.trim_ascii_end().len());
        let (mut body, has_hint) = (Cow::Borrowed(body), self.hints.is_match(body));
        if has_hint || open.is_any_open() {
            body = self.spans.line(&body, open).into();
        }
        // The user's patterns come early, so that they match the text before the built-in rules change it.
        self.custom.iter().for_each(|pattern| replace(&mut body, pattern, |_| HIDDEN.into()));
        if has_hint {
            self.built_in.iter().for_each(|rule| replace(&mut body, rule, |found| self.hide_value(found)));
        }
        replace(&mut body, &self.encoded, |found| {
            if self.encodes_secret(&found[1]) { HIDDEN.into() } else { found[0].to_vec() }
        });
        out.extend_from_slice(&body);
        out.extend_from_slice(end);
    }

    /// Whether base64 holds text with a secret, or gzip, in which Helm releases and user data are stored.
    fn encodes_secret(&self, run: &[u8]) -> bool {
        let odd_end = || BASE64_STANDARD_NO_PAD.decode(&run[..run.len() / 4 * 4]);
        let bytes = BASE64_STANDARD_NO_PAD.decode(run).or_else(|_| odd_end()).unwrap_or_default();
        let text = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        bytes.starts_with(b"\x1f\x8b\x08") || text.len() >= 16 && self.text(text) != text
    }

    /// Keeps what surrounds the secret and its opening quote, so that the line still reads as it did.
    fn hide_value(&self, found: &Captures) -> Vec<u8> {
        let [lead, end] = [1, 2].map(|group| found.get(group).map_or(&[][..], |part| part.as_bytes()));
        let value = &found[0][lead.len()..found[0].len() - end.len()];
        let quote = value.iter().take_while(|byte| b"\\\"'".contains(byte)).count();
        // What looks like one value may run on into further settings.
        let is_single = !value.iter().any(|byte| b"=:".contains(byte));
        if is_harmless(&value[quote..]) || is_single && self.reference_name.is_match(lead) {
            return found[0].to_vec();
        }
        [lead, &value[..quote], HIDDEN.as_bytes(), end].concat()
    }
}

fn replace(text: &mut Cow<[u8]>, pattern: &Regex, with: impl Fn(&Captures) -> Vec<u8>) {
    // Most lines have no match, and finding that out needs no room for groups.
    if pattern.is_match(text) {
        *text = pattern.replace_all(text, |found: &Captures| with(found)).into_owned().into();
    }
}

/// The state of one text being redacted piece by piece.
pub(crate) struct LineRedactor<'a> {
    redactor: &'a Redactor,
    partial: Vec<u8>,
    open: OpenSpans,
    /// Whether the current line is too long, and its rest is being dropped.
    overlong: bool,
}

impl LineRedactor<'_> {
    /// Takes a piece, and returns the lines that it completes.
    pub(crate) fn feed(&mut self, piece: &[u8]) -> Vec<u8> {
        let mut out = Vec::with_capacity(piece.len());
        for part in piece.split_inclusive(|byte| *byte == b'\n') {
            let ends = part.ends_with(b"\n");
            if !self.overlong {
                let room = MAX_LINE_BYTES - self.partial.len();
                self.partial.extend_from_slice(&part[..part.len().min(room)]);
                self.overlong = part.len() > room;
                if !ends && !self.overlong {
                    continue;
                }
                let start = out.len();
                self.redactor.line(&self.partial, &mut self.open, &mut out);
                self.partial.clear();
                if self.overlong {
                    // The cut comes after redaction, and far enough back to drop a secret that was split.
                    out.truncate(out.len().saturating_sub(MAX_LINE_BYTES / 2).max(start));
                    out.extend_from_slice(b" [line cut]\n");
                    self.open.assume_key_began();
                }
            }
            if ends {
                self.overlong = false;
            }
        }
        out
    }

    /// The last line, if it had no line break.
    pub(crate) fn finish(mut self) -> Vec<u8> {
        let mut out = Vec::new();
        self.redactor.line(&self.partial, &mut self.open, &mut out);
        out
    }
}
