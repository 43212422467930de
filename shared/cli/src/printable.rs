//! Makes text safe to show on a terminal.

use std::borrow::Cow;

/// `text` with each control character but newline and tab made visible. Names and messages come from
/// the cluster, and must not be able to drive the terminal.
pub fn printable(text: &str) -> Cow<'_, str> {
    let is_bidi = |c: char| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let unsafe_char = |c: char| c.is_control() && c != '\n' && c != '\t' || is_bidi(c);
    if !text.contains(unsafe_char) {
        return text.into();
    }
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if unsafe_char(c) {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown.into()
}

/// [`printable`], on one line and with no tabs.
pub fn one_line(text: &str) -> String {
    printable(text.trim_end()).replace(['\n', '\t'], " ")
}

#[cfg(test)]
mod tests {
    #[test]
    fn control_characters_are_made_visible() {
        assert_eq!(super::one_line("a\x1b[2Jb\r\u{9b}\u{202e}\nc\n"), r"a\u{1b}[2Jb\r\u{9b}\u{202e} c");
    }
}
