//! Makes text safe to put into Markdown.

use crate::terminal::one_line;

/// `text` on one line, with what Markdown would interpret escaped. `Code spans` are kept, but a `|` is escaped
/// even inside those, since it would end a table cell.
pub fn escape(text: &str) -> String {
    let text = one_line(text);
    // A span ends at the next backtick only if none is left over, and none stands beside another.
    let has_spans = text.matches('`').count().is_multiple_of(2) && !text.contains("``");
    let (mut escaped, mut in_code) = (String::new(), false);
    for c in text.chars() {
        in_code ^= c == '`' && has_spans;
        if c == '|' || !in_code && "\\*_<>[]".contains(c) || c == '`' && !has_spans {
            escaped.push('\\');
        }
        escaped.push(c);
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::escape;

    #[test]
    fn only_whole_code_spans_are_left_to_markdown() {
        assert_eq!(escape("run `a_b | c` on\n<b>[x](y)"), r"run `a_b \| c` on \<b\>\[x\](y)");
        assert_eq!(escape("a ` <img>"), r"a \` \<img\>");
        assert_eq!(escape("`<b>`` <i>`"), r"\`\<b\>\`\` \<i\>\`");
    }
}
