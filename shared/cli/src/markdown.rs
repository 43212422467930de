//! Makes text safe to put into Markdown.

use crate::terminal::one_line;

/// `text` on one line, with what Markdown would interpret escaped. `Code spans` are kept, but a `|` is escaped
/// even inside those, since it would end a table cell.
pub fn escape(text: &str) -> String {
    let text = one_line(text);
    // A span ends at the next backtick only if none is left over, and none stands beside another.
    let has_spans = text.matches('`').count().is_multiple_of(2) && !text.contains("``");
    let (mut escaped, mut in_code) = (String::new(), false);
    for (at, c) in text.char_indices() {
        in_code ^= c == '`' && has_spans;
        let (before, after) = (&text[..at], &text[at + c.len_utf8()..]);
        let is_special = match c {
            '|' => true,
            '`' => !has_spans,
            _ if in_code => false,
            '_' => !(before.ends_with(char::is_alphanumeric) && after.starts_with(char::is_alphanumeric)),
            _ => "\\*[]~".contains(c),
        };
        match c {
            // Not every renderer takes a backslash before these.
            '<' if !in_code => escaped += "&lt;",
            '&' if !in_code => escaped += "&amp;",
            _ => escaped.extend(is_special.then_some('\\').into_iter().chain([c])),
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::escape;

    #[test]
    fn only_whole_code_spans_are_left_to_markdown() {
        assert_eq!(escape("run `a_b | c` on\n<b>[x](y)"), r"run `a_b \| c` on &lt;b>\[x\](y)");
        assert_eq!(escape("a ` <img>"), r"a \` &lt;img>");
        assert_eq!(escape("`<b>`` <i>`"), r"\`&lt;b>\`\` &lt;i>\`");
        assert_eq!(escape("_a_b_ ~c~ &copy;"), r"\_a_b\_ \~c\~ &amp;copy;");
    }
}
