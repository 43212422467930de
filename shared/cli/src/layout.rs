//! Fits text to the width of a terminal. Text for a pipe never comes here, since scripts cut it at its tabs.

use std::collections::BTreeSet;

use console::Term;

const TAB_WIDTH: usize = 8;
/// Between two columns.
const GAP: usize = 2;
/// Prose in a narrower column is harder to read than a row that is written as a list.
const MIN_PROSE_WIDTH: usize = 28;
const MAX_LABEL_WIDTH: usize = 14;
/// A line that begins so is a command to copy, a line of a diff, or a quote from a console.
const VERBATIM: [&str; 6] = ["kubectl ", "kops ", "sudo ", "+", "-", "|"];

/// The number of columns, if `stream` is a terminal that knows it.
pub(crate) fn columns(stream: &Term) -> Option<usize> {
    let (_, columns) = stream.size_checked().filter(|_| stream.is_term())?;
    Some(columns.into())
}

fn width(text: &str) -> usize {
    text.chars().count()
}

/// `text` with its tables and its sentences fitted to `columns`. No word is broken, so names can be copied.
pub(crate) fn fit(text: &str, columns: usize) -> String {
    let (mut lines, mut fitted) = (text.split('\n').peekable(), Vec::new());
    while let Some(line) = lines.next() {
        if line.contains('\t') && line.starts_with(char::is_uppercase) && !line.contains(char::is_lowercase) {
            let rows = Vec::from_iter(std::iter::from_fn(|| lines.next_if(|row| row.contains('\t'))));
            fitted.extend(Table::read(line, &rows).lines(columns));
        } else {
            fitted.extend(fit_line(line, columns));
        }
    }
    fitted.join("\n")
}

fn fit_line(line: &str, columns: usize) -> Vec<String> {
    let text = line.trim_start_matches(' ');
    if width(line) <= columns || line.contains('\t') || VERBATIM.iter().any(|start| text.starts_with(start)) {
        return vec![line.into()];
    }
    let indent = line.len() - after_label(text).len();
    hang(&line[..indent], &line[indent..], columns)
}

/// `text` without a step's number, a time of day or a padded label. Its further lines begin below the rest.
fn after_label(text: &str) -> &str {
    let is_number =
        |word: &str| word.contains(['.', ':']) && word.chars().all(|c| matches!(c, '0'..='9' | '.' | ':'));
    let padded = text.split_once("  ").filter(|(label, _)| width(label) <= MAX_LABEL_WIDTH);
    let split = text.split_once(' ').filter(|(word, _)| is_number(word)).or(padded);
    split.map_or(text, |(_, rest)| rest.trim_start_matches(' '))
}

/// `text` after `label`, with its further lines indented as far.
fn hang(label: &str, text: &str, columns: usize) -> Vec<String> {
    let lines = wrap(text, columns.saturating_sub(width(label))).into_iter().enumerate();
    lines
        .map(|(index, line)| format!("{:1$}{line}", if index == 0 { label } else { "" }, width(label)))
        .collect()
}

/// A command in backticks counts as one word, and so does one of ours that ends the text.
fn words(text: &str) -> impl Iterator<Item = &str> {
    let command = text.find("kubectl kops-").filter(|_| !text.contains('`'));
    let (text, command) = text.split_at(command.unwrap_or(text.len()));
    let mut is_quoted = false;
    let is_break = move |c: char| {
        is_quoted ^= c == '`';
        c == ' ' && !is_quoted
    };
    text.split(is_break).chain([command]).filter(|word| !word.is_empty())
}

fn wrap(text: &str, columns: usize) -> Vec<String> {
    let mut lines = Vec::<String>::new();
    for word in words(text) {
        match lines.last_mut() {
            Some(line) if width(line) + 1 + width(word) <= columns => line.extend([" ", word]),
            _ => lines.push(word.into()),
        }
    }
    lines
}

/// A table as [`crate::table::render`] writes it. The first row is the header.
struct Table<'a>(Vec<Vec<&'a str>>);

/// The cells of a line that are not empty, each with the position at which a terminal shows it.
fn cells(line: &str) -> impl Iterator<Item = (usize, &str)> {
    let positions = line.split('\t').scan(0, |next, cell| {
        let position = *next;
        *next = (position + width(cell) + 1).next_multiple_of(TAB_WIDTH);
        Some((position, cell))
    });
    positions.filter(|(_, cell)| !cell.is_empty())
}

impl<'a> Table<'a> {
    fn read(header: &'a str, rows: &[&'a str]) -> Self {
        let starts: Vec<_> = cells(header).map(|(position, _)| position).collect();
        let row = |line: &&'a str| {
            let mut row = vec![""; starts.len()];
            for (position, cell) in cells(line) {
                row[starts.partition_point(|start| *start <= position) - 1] = cell;
            }
            row
        };
        Self([header].iter().chain(rows).map(row).collect())
    }

    /// The last column takes what the others leave. If that is too little, a table of short cells is cut
    /// in two, and in any other each row becomes a list.
    fn lines(&self, columns: usize) -> Vec<String> {
        let widest = |column: usize| self.0.iter().map(|row| width(row[column])).max().unwrap_or(0);
        let last = self.0[0].len() - 1;
        let padded = |gap: usize| (0..last).map(move |column| widest(column) + gap);
        let fits = |gap: &usize| padded(*gap).sum::<usize>() + widest(last).min(MIN_PROSE_WIDTH) <= columns;
        let Some(gap) = [GAP, 1].into_iter().find(fits) else {
            let widths: Vec<_> = (0..=last).map(widest).collect();
            return self.in_parts(&widths, columns).unwrap_or_else(|| self.lists(columns));
        };
        let widths: Vec<_> = padded(gap).collect();
        let row = |row: &Vec<&str>| {
            let start: String =
                row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}")).collect();
            if row[last].is_empty() {
                vec![start.trim_end().into()]
            } else {
                hang(&start, row[last], columns)
            }
        };
        self.0.iter().flat_map(row).collect()
    }

    /// The columns that fit, and below them the rest. Both parts begin with those that tell the rows apart.
    fn in_parts(&self, widths: &[usize], columns: usize) -> Option<Vec<String>> {
        let is_key = |count: &usize| {
            BTreeSet::from_iter(self.0.iter().map(|row| &row[..*count])).len() == self.0.len()
        };
        let fits = |count: &usize| widths[..*count].iter().map(|it| it + GAP).sum::<usize>() <= columns + GAP;
        let (key, cut) = ((1..widths.len()).find(is_key)?, (1..widths.len()).rfind(fits)?);
        if cut <= key || widths[key..].iter().any(|width| *width > MIN_PROSE_WIDTH) {
            return None;
        }
        let first = Self(self.0.iter().map(|row| row[..cut].to_vec()).collect());
        let rest = Self(self.0.iter().map(|row| [&row[..key], &row[cut..]].concat()).collect());
        Some([first.lines(columns), rest.lines(columns)].join(&String::new()))
    }

    fn lists(&self, columns: usize) -> Vec<String> {
        let header = &self.0[0];
        let label_width = header.iter().map(|title| width(title)).max().unwrap_or(0) + GAP;
        let list = |row: &Vec<&str>| -> Vec<String> {
            let fields = header.iter().zip(row);
            fields.flat_map(|(title, cell)| hang(&format!("{title:label_width$}"), cell, columns)).collect()
        };
        Vec::from_iter(self.0[1..].iter().map(list)).join(&String::new())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::table;

    fn warnings() -> String {
        let rows = [
            ["bare-pod", "", "it has no controller, so nothing will start it again"],
            ["x", "default/web", ""],
        ];
        table::render(&["KIND", "NAME", "MESSAGE"], rows.map(|row| row.map(String::from).to_vec()))
    }

    #[test]
    fn the_last_column_wraps_and_an_empty_cell_keeps_its_place() {
        let expected = "KIND      NAME         MESSAGE\n\
                        bare-pod               it has no controller, so nothing\n                       \
                        will start it again\n\
                        x         default/web\n";
        assert_eq!(fit(&warnings(), 56), expected);
    }

    #[test]
    fn a_table_that_cannot_fit_becomes_lists() {
        let expected = "KIND     bare-pod\nMESSAGE  it has no controller, so\n         nothing will start it again\n\n\
                        KIND     x\nNAME     default/web\n";
        assert_eq!(fit(&warnings(), 40), expected);
    }

    #[test]
    fn sentences_wrap_and_commands_do_not() {
        assert_eq!(
            fit("  1. Run `kops update cluster` and wait", 20),
            "  1. Run\n     `kops update cluster`\n     and wait"
        );
        let command = "  kubectl kops-validate --wait 10m\n";
        assert_eq!(fit(command, 20), command);
    }

    #[test]
    fn a_table_of_short_cells_is_narrowed_and_then_cut_in_two() {
        let rows = [["main", "1a", "yes", "v3.0"], ["main", "1b", "no", "v3.0"]];
        let header = ["ETCD", "MEMBER", "SERVING", "MANAGER"];
        let text = table::render(&header, rows.map(|row| row.map(String::from).to_vec()));
        assert!(fit(&text, 27).starts_with("ETCD MEMBER SERVING MANAGER\n"));
        let expected = "ETCD  MEMBER  SERVING\nmain  1a      yes\nmain  1b      no\n\n\
                        ETCD  MEMBER  MANAGER\nmain  1a      v3.0\nmain  1b      v3.0\n";
        assert_eq!(fit(&text, 26), expected);
    }

    #[test]
    fn text_hangs_below_a_time_or_a_label_and_a_closing_command_stays_whole() {
        assert_eq!(fit("06:40:37 nodes: i-1 replaced", 20), "06:40:37 nodes: i-1\n         replaced");
        assert_eq!(fit("  Kept    i-1, i-2, i-3", 20), "  Kept    i-1, i-2,\n          i-3");
        assert_eq!(fit("To look: kubectl kops-validate a.io", 20), "To look:\nkubectl kops-validate a.io");
    }

    #[test]
    fn no_word_is_lost_at_any_width() {
        let text = format!("WARNINGS\n{}\nA last sentence, with \u{e9} in it.\n", warnings());
        for columns in 0..100 {
            let fitted = fit(&text, columns);
            assert!(text.split_whitespace().all(|word| fitted.contains(word)), "{fitted}");
        }
    }
}
