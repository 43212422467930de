//! Takes secrets out of text and objects. It errs on the side of hiding too much.
//!
//! Text is redacted one whole line at a time, so the result cannot depend on where a read ends.

#[cfg(test)]
mod corpus;
mod names;
mod object;
mod patterns;
mod settings;
mod spans;
#[cfg(test)]
mod tests;
mod values;

use std::borrow::Cow;

use base64::{Engine, prelude::BASE64_STANDARD_NO_PAD};
use regex::bytes::{Captures, Regex};

use self::spans::OpenSpans;

pub(crate) const HIDDEN: &str = "REDACTED";
/// A line is held whole so that no pattern is split. Of a longer one, only the start is kept.
const MAX_LINE_BYTES: usize = 1 << 20;

/// The compiled patterns: the built-in ones and those of `--redact`.
pub(crate) struct Redactor {
    built_in: Vec<Regex>,
    custom: Vec<Regex>,
    /// Matches where one of `built_in` does. It spares most lines a pass for each.
    any_built_in: Regex,
    /// Matches any text that a name or a built-in rule might change.
    hints: Regex,
    /// A run of base64 that is long enough to hold a secret.
    encoded: Regex,
}

fn ascii(pattern: &str) -> Regex {
    Regex::new(&format!("(?-u){pattern}")).expect("a built-in pattern is valid")
}

impl Redactor {
    pub(crate) fn new(custom: Vec<Regex>) -> Self {
        Self {
            built_in: patterns::rules().iter().map(|pattern| ascii(pattern)).collect(),
            any_built_in: ascii(
                &patterns::rules().iter().map(|rule| format!("(?:{rule})")).collect::<Vec<_>>().join("|"),
            ),
            custom,
            hints: ascii(&format!("(?i:{})|{}", names::HINTS, patterns::HINTS)),
            encoded: ascii("([A-Za-z0-9+/]{32,})=*"),
        }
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
            body = open.line(&body).into();
        }
        // The user's patterns come early, so that they match the text before the built-in rules change it.
        self.custom.iter().for_each(|pattern| replace(&mut body, pattern, |_| HIDDEN.into()));
        if has_hint && self.any_built_in.is_match(&body) {
            self.built_in.iter().for_each(|rule| replace(&mut body, rule, hide_match));
        }
        if has_hint {
            body = settings::hide_values(&body).into();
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
}

/// Keeps what surrounds the secret and its opening quote, so that the line still reads as it did.
fn hide_match(found: &Captures) -> Vec<u8> {
    let [lead, end] = [1, 2].map(|group| found.get(group).map_or(&[][..], |part| part.as_bytes()));
    let value = &found[0][lead.len()..found[0].len() - end.len()];
    let quote = settings::opening_quote(value);
    if values::is_harmless(&value[quote..]) || end == b"@sha256:" {
        return found[0].to_vec();
    }
    [lead, &value[..quote], HIDDEN.as_bytes(), end].concat()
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
