//! Judges a value by its looks.

use std::sync::LazyLock;

use regex::bytes::Regex;

use super::{HIDDEN, ascii, names::Hide};

/// A longer value is never called harmless, which also bounds the work for each.
pub(super) const MAX_HARMLESS_BYTES: usize = 512;

/// What fetches a credential from elsewhere. A default value, as in `${NAME:default}`, is not among them.
const REFERENCE: &str = r#"(?x:
    \$\{(?:(?i:env|file|secrets?|vault|sm|aws\w*):[^}]*|[\w.-]+(?::?[-?])?)\} | \$\{\{[^}]*\}\}
    | \$[A-Z_][A-Z0-9_]* | \$[a-z]+(?:[._-][A-Za-z]+)* | \$\((?:\w+|(?:cat\x20|<)[^)]*)\) | \$__\w+\{[^}]*\}
    | \{\{-?\x20*(?:[\w.$|\x20-]|\('[A-Z_]+'\))*\}\} | <%=?\x20*ENV[^|%]*%> | \#\{ENV[^|}]*\} | \{(?:env\.|\$)\w+\}
    | (?:os\.)?(?:env|getenv|environ(?:\.get)?)[(\[]["']\w+["'][)\]] | (?:var|local|process\.env)\.\w+
    | (?:vault:|ref\+|arn:aws)[\w:/\#.+-]+
)"#;
/// Words that say whether or how a client logs in.
const SWITCHES: &str = "true|false|null|nil|none|<nil>|<none>|yes|no|on|off|enabled|disabled|required|optional|read|write\
    |basic|bearer|digest|ldap|oidc|oauth2?|jwt|kerberos|m?tls|debug|info|warn|prod";
const STRUCTURE: &str = r"|\{|\[|\{\}|\[\]|[|>][-+]?|-\}|\?\}|\*+";
/// A digit, a duration, a version, or a path in lower case.
const PLAIN: &str = r"\d|\d{1,4}(?:ms|[smhd])|[\^~]?v?\d{1,3}\.\d{1,3}\.\d{1,3}|/(?:etc|var|srv|run)/[\w./-]*|(?:/[a-z0-9._-]+){2,}";

static HARMLESS: LazyLock<Regex> = LazyLock::new(|| {
    let references = format!("(?:(?i:bearer|basic|token) |[a-z]+:)?{REFERENCE}(?::{REFERENCE})?");
    ascii(&format!("^(?:{STRUCTURE}|{HIDDEN}|(?i:{SWITCHES})|{PLAIN}|{references})[,;)\\]]*$"))
});
static UUID: LazyLock<Regex> =
    LazyLock::new(|| ascii("^[[:xdigit:]]{8}(?:-[[:xdigit:]]{4}){3}-[[:xdigit:]]{12}"));

/// Whether a value under a credential's name is plainly none.
pub(super) fn is_harmless(value: &[u8]) -> bool {
    value.len() <= MAX_HARMLESS_BYTES && HARMLESS.is_match(value)
}

/// Whether it looks made by a generator or made up as a password, and not like a name or a word.
pub(super) fn looks_random(value: &[u8]) -> bool {
    let has = |bytes: &[u8], is_so: fn(&u8) -> bool| bytes.iter().any(is_so);
    let is_mixed = |run: &[u8]| has(run, u8::is_ascii_digit) && has(run, u8::is_ascii_alphabetic);
    // A word such as `ec2launchtemplate` changes between letters and digits only twice.
    let changes = |run: &[u8]| {
        run.windows(2).filter(|pair| pair[0].is_ascii_digit() != pair[1].is_ascii_digit()).count()
    };
    let is_jumbled = |run: &[u8]| changes(run) > 2 || is_mixed(run) && has(run, u8::is_ascii_uppercase);
    let has_both_cases = has(value, u8::is_ascii_uppercase) && has(value, u8::is_ascii_lowercase);
    if value.starts_with(b"/") && !has_both_cases || value.windows(3).any(|part| part == b"://") {
        return false;
    }
    let is_one_word = !value.iter().any(|byte| b" /.:".contains(byte));
    value.split(|byte| !byte.is_ascii_alphanumeric()).any(|run| run.len() >= 14 && is_jumbled(run))
        || value.len() >= 8 && is_one_word && has_both_cases && is_mixed(value)
        || UUID.is_match(value)
}

impl Hide {
    pub(super) fn applies_to(self, value: &[u8]) -> bool {
        match self {
            Self::Never => false,
            Self::IfRandom => looks_random(value) && !is_harmless(value),
            Self::Always => !is_harmless(value),
        }
    }
}
