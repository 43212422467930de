//! Names the mistakes that people make when they copy or generate YAML. For these, the parser's own message
//! points at another line or at nothing visible.

/// The slip that most likely caused an error at `error_line`, which counts from 1.
pub(super) fn find(text: &str, error_line: usize) -> Option<String> {
    let mut lines = (1..=error_line).zip(text.lines());
    lines.find_map(|(number, line)| {
        // Tabs and braces are at home in a script, so they count only where the parser stopped.
        let slip = anywhere(line).or_else(|| near_the_error(line, error_line - number))?;
        Some(format!("line {number} {slip}"))
    })
}

/// A slip that breaks the file even if the parser notices it only further down.
fn anywhere(line: &str) -> Option<&'static str> {
    let content = line.trim_start_matches([' ', '-']);
    if content.starts_with('\u{a0}') || (!content.starts_with('#') && content.contains(":\u{a0}")) {
        Some("has a no-break space in place of a space")
    } else if line.starts_with("```") {
        Some("is a Markdown fence; keep only the YAML inside it")
    } else if line.starts_with("<<<<<<< ") {
        Some("starts a merge conflict that is not resolved")
    } else {
        None
    }
}

fn near_the_error(line: &str, lines_before_error: usize) -> Option<&'static str> {
    let content = line.trim_start_matches([' ', '-']);
    let is_template = content.starts_with("{{") || content.starts_with("{%") || content.contains(": {{");
    if lines_before_error == 0 && line.trim_start_matches(' ').starts_with('\t') {
        Some("is indented with a tab; use spaces")
    } else if lines_before_error <= 1 && is_template {
        Some("is part of a template; render it first, for example with `kops toolbox template`")
    } else {
        None
    }
}
