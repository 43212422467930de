//! Secrets that span lines, such as a private key, a YAML block, or all that is below a credential's name.

use std::sync::LazyLock;

use regex::bytes::Regex;

use super::{
    HIDDEN, ascii,
    names::{self, Hide},
    settings::opening_quote,
};

/// The most lines that a key or a quoted value can have. One that never ends must not hide a whole log.
const MAX_SPAN_LINES: u16 = 256;
/// In XML, a description may stand between a name and its value.
const MAX_LINES_TO_VALUE: u8 = 4;
/// Deeper groups are judged as the last one that is remembered.
const MAX_GROUP_DEPTH: usize = 32;

static KEY_MARKER: LazyLock<Regex> =
    LazyLock::new(|| ascii("-----(BEGIN|END) [A-Z0-9 ]*PRIVATE KEY(?: BLOCK)?-----"));
static KEY_LINE: LazyLock<Regex> = LazyLock::new(|| ascii("[A-Za-z0-9+/]{40}"));
/// What may directly follow a line of a key: its headers, a blank line or its short end.
static KEY_REST: LazyLock<Regex> =
    LazyLock::new(|| ascii("^.{0,27}$|Proc-Type:|DEK-Info:|[=:]$|[A-Za-z0-9+/=]{16}"));
static OPENS_BLOCK: LazyLock<Regex> = LazyLock::new(|| ascii(r#"([\w.-]+)["']?: +[|>][-+0-9]*$"#));
static OPENS_QUOTES: LazyLock<Regex> = LazyLock::new(|| ascii(r#"([\w.-]+)["']? *[=:] *(?:"""|''')"#));
static QUOTES: LazyLock<Regex> = LazyLock::new(|| ascii(r#""""|'''"#));
/// A line that has only the name of a map, a list or a block.
static OPENS_GROUP: LazyLock<Regex> =
    LazyLock::new(|| ascii(r#"^[\s-]*(?:variable )?["']?([\w./-]+)["']?(?::|\s*(?:=>|[:=])?\s*[\[{(])$"#));
/// A line within one: a name unless it is an item of a list, and then a value.
static ENTRY: LazyLock<Regex> = LazyLock::new(|| {
    ascii(r#"^[\s-]*(?:["']?([\w./@-]+)["']?(?::\s+|\s*=>?\s*|\s+))?([^\s#})\]].*?)["']?[,;]?$"#)
});
/// A line that names a setting whose value is on a later line.
static NAME: LazyLock<Regex> = LazyLock::new(|| {
    ascii(r#"(?i)\b(?:name|key)"?: +["']?([\w.-]+)["']?,?$|<(?:name|key)>([\w.-]+)</\w+>$"#)
});
static VALUE: LazyLock<Regex> =
    LazyLock::new(|| ascii(r#"(?i)(?:^|\s)"?value"?: +["']?(.*?)["']?,?$|<value>(.*?)(?:</value>|$)"#));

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
    /// A credential was named, and its value may come within this many lines.
    awaited_value: Option<(Hide, u8)>,
    /// The groups that the line is in, from the first that has a credential's name, each with its indent.
    groups: Vec<(usize, Hide)>,
}

/// The first group of `pattern` that matches in `line`.
fn capture<'a>(pattern: &Regex, line: &'a [u8]) -> Option<regex::bytes::Match<'a>> {
    if pattern.is_match(line) { pattern.captures(line)?.iter().skip(1).flatten().next() } else { None }
}

fn text(found: regex::bytes::Match<'_>) -> &str {
    str::from_utf8(found.as_bytes()).unwrap_or_default()
}

impl OpenSpans {
    pub(super) fn is_any_open(&self) -> bool {
        self.key_lines_left > 0
            || self.quoted_lines_left > 0
            || self.block_indent.is_some()
            || self.awaited_value.is_some()
            || !self.groups.is_empty()
    }

    /// For when part of a line was dropped, in which a private key may have begun.
    pub(super) fn assume_key_began(&mut self) {
        self.key_lines_left = MAX_SPAN_LINES;
    }

    /// Redacts a line, given without its line break, and notes what it leaves open.
    pub(super) fn line(&mut self, line: &[u8]) -> Vec<u8> {
        let hidden_from = |at: usize| [&line[..at], HIDDEN.as_bytes()].concat();
        let indent = line.iter().take_while(|byte| b" \t".contains(byte)).count();
        // The dash of a YAML list may stand directly below its name.
        let depth = line.iter().take_while(|byte| b" \t-".contains(byte)).count();
        self.block_indent = self.block_indent.filter(|outer| line.is_empty() || indent > *outer);
        if self.block_indent.is_some() {
            return if line.is_empty() { Vec::new() } else { hidden_from(indent) };
        }
        if self.quoted_lines_left > 0 {
            self.quoted_lines_left = if QUOTES.is_match(line) { 0 } else { self.quoted_lines_left - 1 };
            return hidden_from(indent);
        }
        let without_keys = self.without_keys(line);
        self.groups.retain(|(outer, _)| line.is_empty() || depth > *outer);
        let group = self.groups.last().map_or(Hide::Never, |(_, hide)| *hide);
        if let Some(hide) = self.take_awaited(line)
            && let Some(value) = capture(&VALUE, line)
        {
            self.awaited_value = None;
            if hide == Hide::Always {
                self.block_indent = Some(depth);
            }
            if hide.applies_to(value.as_bytes()) {
                return [&hidden_from(value.start()), &line[value.end()..]].concat();
            }
        }
        if let Some(name) = capture(&OPENS_QUOTES, line)
            && names::judge_within(group, text(name)) == Hide::Always
            && let Some(quotes) = QUOTES.find_at(line, name.end())
        {
            self.quoted_lines_left = if QUOTES.is_match(&line[quotes.end()..]) { 0 } else { MAX_SPAN_LINES };
            return Self::default().without_keys(&hidden_from(quotes.end()));
        }
        if capture(&OPENS_BLOCK, line)
            .is_some_and(|name| names::judge_within(group, text(name)) == Hide::Always)
        {
            self.block_indent = Some(depth);
        } else if let Some(name) = capture(&OPENS_GROUP, line) {
            let hide = names::judge_group_within(group, text(name));
            if (hide != Hide::Never || !self.groups.is_empty()) && self.groups.len() < MAX_GROUP_DEPTH {
                self.groups.push((depth, hide));
            }
        } else if group != Hide::Never {
            return hide_entry(&without_keys, group);
        }
        without_keys
    }

    /// How to hide a value on this line, if an earlier one has named a credential. Notes if this one does.
    fn take_awaited(&mut self, line: &[u8]) -> Option<Hide> {
        let awaited = self.awaited_value.take();
        self.awaited_value = match capture(&NAME, line).map(|name| names::judge(text(name))) {
            Some(Hide::Never) => None,
            Some(hide) => Some((hide, if line.ends_with(b">") { MAX_LINES_TO_VALUE } else { 1 })),
            None => awaited.filter(|(_, lines)| *lines > 1).map(|(hide, lines)| (hide, lines - 1)),
        };
        Some(awaited?.0)
    }

    fn without_keys(&mut self, line: &[u8]) -> Vec<u8> {
        let mut inside =
            self.key_lines_left > 0 && (KEY_LINE.is_match(line) || self.after_key && KEY_REST.is_match(line));
        self.key_lines_left = self.key_lines_left.saturating_sub(1);
        let (mut kept, mut from) = (Vec::with_capacity(line.len()), 0);
        for marker in KEY_MARKER.captures_iter(line) {
            let (span, begins) = (marker.get_match().range(), &marker[1] == b"BEGIN");
            let before = &line[from..span.start];
            let stays = begins && !inside || before.trim_ascii().is_empty();
            kept.extend_from_slice(if stays { before } else { HIDDEN.as_bytes() });
            kept.extend_from_slice(&line[span.clone()]);
            (inside, from, self.key_lines_left) = (begins, span.end, if begins { MAX_SPAN_LINES } else { 0 });
        }
        let rest = &line[from..];
        if inside && !rest.is_empty() {
            kept.extend(rest.iter().take_while(|byte| **byte == b' ').chain(HIDDEN.as_bytes()));
        } else {
            kept.extend_from_slice(rest);
        }
        self.after_key = inside;
        kept
    }
}

/// Hides the value of a line within a group.
fn hide_entry(line: &[u8], group: Hide) -> Vec<u8> {
    let Some(entry) = ENTRY.captures(line) else { return line.to_vec() };
    let hide = entry.get(1).map_or(group, |name| names::judge_within(group, text(name)));
    let Some(value) = entry.get(2).map(|value| value.start() + opening_quote(value.as_bytes())..value.end())
    else {
        return line.to_vec();
    };
    if hide.applies_to(&line[value.clone()]) {
        [&line[..value.start], HIDDEN.as_bytes(), &line[value.end..]].concat()
    } else {
        line.to_vec()
    }
}
