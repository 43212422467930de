//! Hides what follows a credential's name within one line, however a configuration language or a log writes it.

use std::{ops::Range, sync::LazyLock};

use regex::bytes::Regex;

use super::{
    HIDDEN, ascii,
    names::{self, Hide},
    values::{MAX_HARMLESS_BYTES, is_harmless, looks_random},
};

/// No real name is longer.
const MAX_NAME_BYTES: usize = 200;
/// How much of what comes before a name is looked at.
const MAX_LEAD_BYTES: usize = 80;

static NAME: LazyLock<Regex> = LazyLock::new(|| ascii(&format!(r"[\w.-]*(?i:{})[\w.-]*", names::HINTS)));
/// What may stand between a name and its value. Each group is a [`Link`], in the same order.
static LINK: LazyLock<Regex> = LazyLock::new(|| {
    let pair = r#"\\*"?, ?\\*"?(?i:value)\\*"?: ?|["'] +value *= *|</name>\s*<value>"#;
    let assignment = r#"\\*["']?\]?[ \t]*(?:=>|:=|::[ \t]|[=:])[ \t]*"#;
    ascii(&format!(r#"^(?:({pair})|({assignment})|("?>(?:<!\[CDATA\[)?)|(["'][ \t]*,[ \t]*|\()|([ \t]+))"#))
});
/// In quotes, also escaped ones as in JSON within JSON; in brackets; or else up to the next space.
static VALUE: LazyLock<Regex> = LazyLock::new(|| {
    let quoted = r#"\\+"(?:[^\\]|\\[^"])*|\\+'(?:[^\\]|\\[^'])*|"(?:[^"\\]|\\.)*|'(?:[^']|'')*"#;
    let bracketed = r#"(?:\$?\{\{.*?(?:\}\}|$)|\$?\([^)]*\)?|\[[^\]]*\]?|\{[^}]*\}?|[a-z.]+[(\[]["']\w+["'][)\]])[^\s"']*"#;
    ascii(&format!(r#"^(?:{quoted}|{bracketed}|[^\s"']+(?:["']\w[^\s"']*)*)"#))
});
/// What may come before the name of a setting that has a line of its own.
static LINE_START: LazyLock<Regex> = LazyLock::new(|| ascii(r"^[\s#;/-]*(?:[\w.-]+/)?$"));
/// Directives that take a name and then its value, and the words before a password in `.netrc` and HAProxy.
static DIRECTIVE: LazyLock<Regex> = LazyLock::new(|| {
    ascii(r"(?i)(?:header(?:_up|_down| set| add)?|_param|setenv|\benv|\bset|\b(?:login|user) \S+)[ \t]+\$?$")
});
/// A word of an error message, or an HTTP status.
static PROSE: LazyLock<Regex> =
    LazyLock::new(|| ascii(r"^(?:[A-Za-z][a-z]{0,14}|EOF|[1-5]\d\d|x509|oauth2)[:,.)\]]?$"));
static PORT_OR_TAG: LazyLock<Regex> =
    LazyLock::new(|| ascii(r"^(?:\d{2,5}(?:[/,;)\]].*)?|latest|v?\d+\.\d[\w.+@:-]*)$"));
/// The start of a map that describes a credential. The names within it are judged by themselves.
static REFERS: LazyLock<Regex> = LazyLock::new(|| {
    ascii(r#"^[\[{][{ ]*\\*"?(?:secretName|name|defaultMode|expirationSeconds|audience|enabled|type)\b"#)
});

/// How a name is joined to what follows it.
#[derive(Clone, Copy, PartialEq)]
enum Link {
    /// `Name:X_TOKEN,Value:y`, as the kubelet logs a variable, and the same in XML.
    Pair,
    /// `name = value`, `name: value`, `name => value`.
    Assignment,
    /// `<name>value</name>`.
    Element,
    /// `define('name', 'value')`, `name("value")`.
    Argument,
    /// `name value`.
    Space,
}

/// A name in a line, and the text around it.
struct Setting<'a> {
    lead: &'a [u8],
    name: &'a str,
    link: Link,
    link_text: &'a [u8],
    rest: &'a [u8],
}

/// What follows a credential's name. The positions count from there.
enum Value {
    Secret(Range<usize>),
    Harmless { end: usize },
}

/// `line` with those values hidden.
pub(super) fn hide_values(line: &[u8]) -> Vec<u8> {
    let (mut out, mut copied, mut from) = (Vec::with_capacity(line.len()), 0, 0);
    while let Some(name) = NAME.find_at(line, from) {
        from = name.end();
        let Some(setting) = Setting::at(line, name.range()) else { continue };
        let start = line.len() - setting.rest.len();
        match setting.judge() {
            Some(Value::Secret(secret)) => {
                out.extend_from_slice(&line[copied..start + secret.start]);
                out.extend_from_slice(HIDDEN.as_bytes());
                (copied, from) = (start + secret.end, start + secret.end);
            }
            Some(Value::Harmless { end }) => from = start + end,
            None => {}
        }
    }
    out.extend_from_slice(&line[copied..]);
    out
}

/// The length of the quote that opens `value`, with its escapes.
pub(super) fn opening_quote(value: &[u8]) -> usize {
    let escapes = value.iter().take_while(|byte| **byte == b'\\').count();
    if value.get(escapes).is_some_and(|byte| b"\"'".contains(byte)) { escapes + 1 } else { 0 }
}

fn begins_with_credential(value: &[u8]) -> bool {
    let name =
        value.iter().position(|byte| b"=:".contains(byte)).and_then(|end| str::from_utf8(&value[..end]).ok());
    name.is_some_and(|name| !looks_random(name.as_bytes()) && names::judge(name) == Hide::Always)
}

impl<'a> Setting<'a> {
    fn at(line: &'a [u8], name: Range<usize>) -> Option<Self> {
        let found = LINK.captures(&line[name.end..])?;
        let links = [Link::Pair, Link::Assignment, Link::Element, Link::Argument, Link::Space];
        let link = links.into_iter().zip(1..).find(|(_, group)| found.get(*group).is_some())?.0;
        let (link_text, rest) = line[name.end..].split_at(found[0].len());
        let start = name.start.max(name.end.saturating_sub(MAX_NAME_BYTES));
        Some(Self {
            lead: &line[..start],
            name: str::from_utf8(&line[start..name.end]).ok()?,
            link,
            link_text,
            rest,
        })
    }

    fn near_lead(&self) -> &[u8] {
        &self.lead[self.lead.len().saturating_sub(MAX_LEAD_BYTES)..]
    }

    fn begins_line(&self) -> bool {
        self.lead.len() <= MAX_LEAD_BYTES && LINE_START.is_match(self.lead)
    }

    /// `None` if what follows is no value, or may hold further settings.
    fn judge(&self) -> Option<Value> {
        let of_ingress = self.lead.ends_with(b"ingress.kubernetes.io/");
        let by_name = names::judge(self.name).min(if of_ingress { Hide::IfRandom } else { Hide::Always });
        if by_name == Hide::Never {
            return None;
        }
        // A short look decides, so that a line of names costs no more than its length.
        let near = &self.rest[..self.rest.len().min(MAX_HARMLESS_BYTES + 8)];
        let (range, hide) = self.value(near)?;
        if is_harmless(&near[range.clone()]) {
            return Some(Value::Harmless { end: range.end });
        }
        if !hide.min(by_name).applies_to(&near[range]) {
            return None;
        }
        Some(Value::Secret(self.value(self.rest)?.0))
    }

    /// Where the value is in `rest`, and how surely its place makes it one.
    fn value(&self, rest: &[u8]) -> Option<(Range<usize>, Hide)> {
        if self.link_text.contains(&b'>') && !self.link_text.contains(&b'=') {
            let is_tag = self.link == Link::Pair
                || self.link_text[0] == b'"'
                || self.lead.ends_with(b"<")
                || self.lead.ends_with(b":");
            let end = rest.windows(2).position(|part| part == b"</" || part == b"]]").unwrap_or(rest.len());
            let has_children = rest.starts_with(b"<");
            return (is_tag && !has_children).then_some((0..end, Hide::Always));
        }
        let (quote, word) = (opening_quote(rest), VALUE.find(rest)?.end());
        let (value, is_quoted) = (rest.get(quote..word)?, quote > 0);
        let is_password = names::is_password(self.name);
        let surely_if = |is_sure| Some((quote..word, if is_sure { Hide::Always } else { Hide::IfRandom }));
        match self.link {
            Link::Pair | Link::Element => surely_if(true),
            Link::Argument if self.link_text == b"(" && is_quoted => surely_if(is_password),
            Link::Argument => {
                let is_first_argument = self
                    .near_lead()
                    .strip_suffix(&self.link_text[..1])
                    .is_some_and(|lead| lead.trim_ascii_end().ends_with(b"("));
                if is_quoted && is_first_argument { surely_if(true) } else { None }
            }
            Link::Space if value.starts_with(b"-") && !is_quoted || value.starts_with(b"{") => None,
            Link::Space => {
                let is_last_word = rest[word..].iter().all(|byte| b"\"'; \t".contains(byte));
                let is_directive = self.begins_line() && is_last_word || DIRECTIVE.is_match(self.near_lead());
                let is_flag = self.name.starts_with('-');
                // Before a space, `secret` is mostly followed by the name of one.
                let is_compound = self.name.contains(['_', '.']);
                let is_sure = is_directive || is_flag || is_quoted && is_password;
                if is_sure || is_password || is_compound { surely_if(is_sure) } else { None }
            }
            Link::Assignment if is_quoted => surely_if(true),
            Link::Assignment if REFERS.is_match(value) => None,
            // An image, a host with its port, or the name of a service account.
            Link::Assignment if self.link_text == b":" => {
                let is_part_of_a_name = self.lead.last().is_some_and(|byte| b"/:@".contains(byte))
                    || self.lead.ends_with(b"${") && self.name == "secrets";
                if (is_part_of_a_name || PORT_OR_TAG.is_match(value)) && !is_password {
                    None
                } else {
                    surely_if(true)
                }
            }
            // On a line of its own, a value may have spaces.
            Link::Assignment if self.begins_line() && self.link_text.contains(&b' ') => {
                let end = if is_harmless(value) && rest[word..].trim_ascii().starts_with(b"#") {
                    word
                } else {
                    rest.len()
                };
                Some((0..end, Hide::Always))
            }
            Link::Assignment => {
                // In an error, a colon follows a plain word, and a sentence or another setting follows that.
                let is_sentence = PROSE.is_match(value)
                    && rest[word..].starts_with(b" ")
                    && PROSE.is_match(self.name.trim_start_matches("v1.").as_bytes());
                let is_error =
                    self.link_text == b": " && (is_sentence && !is_password || begins_with_credential(value));
                if is_error { None } else { surely_if(true) }
            }
        }
    }
}
