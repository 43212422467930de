//! Edits block-style YAML line by line, since a YAML library would reflow the text and drop its comments.
//!
//! Each edit is also made to the parsed tree, and the result is parsed again and compared with that.
//! If this simple handling of lines gets a text wrong, the edit is refused and nothing is damaged.

use std::ops::Range;

use kops_model::yaml;
use serde_json::Value;

use super::{Refusal, refuse};

const UNEDITABLE: &str = "it is not laid out as block-style YAML, so it cannot be edited in place";

pub(super) struct Editor {
    lines: Vec<String>,
    newline: &'static str,
    /// Whether the text lacked a final line break. One is added while editing, so that all lines are alike.
    unterminated: bool,
    tree: Value,
}

fn indent(line: &str) -> usize {
    line.len() - line.trim_start_matches(' ').len()
}

fn is_content(line: &str) -> bool {
    let text = line.trim_start_matches('\u{feff}').trim();
    !text.is_empty() && !text.starts_with('#') && text != "---" && text != "..."
}

fn is_item(line: &str) -> bool {
    line.trim_start().starts_with("- ")
}

/// The column at which a line's key starts, past any list dash, and the key.
fn key_of(line: &str) -> (usize, &str) {
    let line = line.trim_start_matches('\u{feff}');
    let rest = line.trim_start_matches([' ', '-']);
    (line.len() - rest.len(), rest.split(':').next().unwrap_or(rest))
}

impl Editor {
    pub(super) fn new(text: &str, tree: &Value) -> Self {
        let newline = if text.contains("\r\n") { "\r\n" } else { "\n" };
        let unterminated = !text.ends_with('\n');
        let text = format!("{text}{}", if unterminated { newline } else { "" });
        Self {
            lines: text.split_inclusive('\n').map(str::to_owned).collect(),
            newline,
            unterminated,
            tree: tree.clone(),
        }
    }

    /// Splits `range` into parts. `starts` gets the index of the current part's first line and a later line,
    /// and says whether that line starts a new part. Comments and blank lines after a part stay outside it.
    fn parts(&self, range: Range<usize>, starts: impl Fn(usize, &str) -> bool) -> Vec<Range<usize>> {
        let mut parts: Vec<Range<usize>> = Vec::new();
        for at in range.filter(|at| is_content(&self.lines[*at])) {
            match parts.last_mut() {
                Some(part) if !starts(part.start, &self.lines[at]) => part.end = at + 1,
                _ => parts.push(at..at + 1),
            }
        }
        parts
    }

    /// The entries of the mapping in `range`.
    fn entries(&self, range: Range<usize>) -> Vec<Range<usize>> {
        self.parts(range, |first, line| indent(line) == key_of(&self.lines[first]).0 && !is_item(line))
    }

    /// The items of the list under the key on the first line of `entry`.
    fn items(&self, entry: Range<usize>) -> Vec<Range<usize>> {
        self.parts(entry.start + 1..entry.end, |first, line| {
            indent(line) == indent(&self.lines[first]) && is_item(line)
        })
    }

    /// The lines of the entry or item at `path`.
    fn find(&self, path: &[&str]) -> Result<Range<usize>, Refusal> {
        let (mut found, mut inside) = (0..0, 0..self.lines.len());
        for step in path {
            let (next, skip) = match step.parse::<usize>() {
                Ok(index) => (self.items(found).into_iter().nth(index), 0),
                Err(_) => (
                    self.entries(inside)
                        .into_iter()
                        .find(|entry| key_of(&self.lines[entry.start]).1 == *step),
                    1,
                ),
            };
            found = next.ok_or_else(|| Refusal(UNEDITABLE.into()))?;
            inside = found.start + skip..found.end;
        }
        Ok(found)
    }

    fn node(&mut self, path: &[&str]) -> Result<&mut Value, Refusal> {
        let pointer: String = path.iter().map(|step| format!("/{step}")).collect();
        self.tree.pointer_mut(&pointer).ok_or_else(|| Refusal(UNEDITABLE.into()))
    }

    fn render(&self, items: &[Value], column: usize) -> Result<Vec<String>, Refusal> {
        if items.is_empty() {
            return Ok(Vec::new());
        }
        let text = yaml::to_string(&items).or_else(|error| refuse(error.to_string()))?;
        Ok(text.lines().map(|line| format!("{:column$}{line}{}", "", self.newline)).collect())
    }

    pub(super) fn remove_key(&mut self, path: &[&str]) -> Result<(), Refusal> {
        self.lines.drain(self.find(path)?);
        if let Some((key, parent)) = path.split_last() {
            self.node(parent)?.as_object_mut().map(|map| map.remove(*key));
        }
        Ok(())
    }

    /// Removes the items of a list that match `is_replaced`, and puts `new` in place of the first.
    pub(super) fn replace_items(
        &mut self,
        list: &[&str],
        is_replaced: impl Fn(&Value) -> bool,
        new: Vec<Value>,
    ) -> Result<(), Refusal> {
        let ranges = self.items(self.find(list)?);
        let Some(values) = self.node(list)?.as_array_mut().filter(|values| values.len() == ranges.len())
        else {
            return refuse(UNEDITABLE);
        };
        let indices: Vec<_> = (0..values.len()).filter(|index| is_replaced(&values[*index])).collect();
        let Some(&first) = indices.first() else { return Ok(()) };
        values.retain(|value| !is_replaced(value));
        values.splice(first..first, new.iter().cloned());
        let start = ranges[first].start;
        let rendered = self.render(&new, indent(&self.lines[start]))?;
        indices.iter().rev().for_each(|index| drop(self.lines.drain(ranges[*index].clone())));
        self.lines.splice(start..start, rendered);
        Ok(())
    }

    /// Adds a list under `key`, in the same mapping as the list `sibling` and indented like it. Sorted keys
    /// stay sorted.
    pub(super) fn insert_list(
        &mut self,
        sibling: &[&str],
        key: &str,
        items: Vec<Value>,
    ) -> Result<(), Refusal> {
        let (sibling_lines, parent) = (self.find(sibling)?, &sibling[..sibling.len().saturating_sub(1)]);
        let Some(first_item) = self.items(sibling_lines.clone()).into_iter().next() else {
            return refuse(UNEDITABLE);
        };
        let mut rendered =
            vec![format!("{:1$}{key}:{2}", "", indent(&self.lines[sibling_lines.start]), self.newline)];
        rendered.extend(self.render(&items, indent(&self.lines[first_item.start]))?);
        let parent_lines = self.find(parent)?;
        let later = self
            .entries(parent_lines.start + 1..parent_lines.end)
            .into_iter()
            .find(|entry| key_of(&self.lines[entry.start]).1 > key);
        let at = later.map_or(parent_lines.end, |entry| entry.start);
        self.lines.splice(at..at, rendered);
        self.node(parent)?.as_object_mut().map(|map| map.insert(key.to_owned(), items.into()));
        Ok(())
    }

    /// The edited text. Fails unless it parses to the edited tree.
    pub(super) fn finish(self) -> Result<String, Refusal> {
        let mut text = self.lines.concat();
        if self.unterminated {
            text.truncate(text.trim_end_matches(['\r', '\n']).len());
        }
        let mut documents = yaml::documents(text.as_bytes()).unwrap_or_default();
        documents.retain(|document| !document.is_null());
        if documents == [self.tree] { Ok(text) } else { refuse(UNEDITABLE) }
    }
}
