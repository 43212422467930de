//! A machine's console output, without blank lines and the control codes that a terminal would act on.

const TAIL_LINES: usize = 15;

pub(crate) fn printable(output: &str) -> String {
    last_lines(output, usize::MAX)
}

pub(crate) fn tail(output: &str) -> String {
    last_lines(output, TAIL_LINES)
}

fn last_lines(output: &str, count: usize) -> String {
    let printable = |line| console::strip_ansi_codes(line).replace('\t', " ").replace(char::is_control, "");
    let lines = output.lines().rev().map(printable).filter(|line| !line.trim().is_empty());
    let mut lines: Vec<_> = lines.take(count).collect();
    lines.reverse();
    lines.join("\n")
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_tail_is_short_and_plain() {
        let text = super::tail(&format!("{}\r\n\x1b[0;31mFAILED\x1b[0m boot\x07\r\n\n", "old\n".repeat(30)));
        assert_eq!(text, format!("{}FAILED boot", "old\n".repeat(14)));
    }
}
