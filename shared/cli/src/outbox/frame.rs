//! One drawing of the progress bars.

/// All the bars at one moment. Each is padded to the terminal's width, and wraps to the next row.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Frame {
    pub(super) text: String,
    pub(super) rows: usize,
}

/// The escape codes that erase a frame of `rows` rows, when the cursor is on its last row.
pub(super) fn erase(rows: usize) -> String {
    match rows {
        0 => String::new(),
        1 => "\r\x1b[J".into(),
        _ => format!("\r\x1b[{}A\x1b[J", rows - 1),
    }
}
