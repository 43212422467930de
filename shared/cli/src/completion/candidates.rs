//! Works out from the flag definitions what can come next on a command line.

use clap::{Arg, Command, builder::StyledStr};

use super::{
    names::{self, Given},
    source::Complete,
};
use crate::{
    flag_lookup::{flag_named, needs_value},
    terminal::one_line,
};

/// kubectl's directives: fall back to file names, or do not.
const FILES: &str = ":0\n";
const NO_FILES: &str = ":4\n";

/// A word that may come next, with its description.
struct Candidate {
    word: String,
    about: Option<String>,
}

impl Candidate {
    fn new(word: impl Into<String>, about: Option<&StyledStr>) -> Self {
        Self { word: word.into(), about: about.map(ToString::to_string) }
    }
}

/// The answer to `words`, of which the last is the one being typed.
pub(crate) fn answer(root: &Command, words: &[String]) -> String {
    let (current, before) = words.split_last().map_or(("", words), |(last, before)| (last.as_str(), before));
    let line = Line::read(root, before);
    if let Some(flag) = line.pending {
        return answer_for_value(&line, flag, current);
    }
    if !current.starts_with('-') {
        return render(line.arguments(), "", current);
    }
    let Some((name, value)) = current.split_once('=') else {
        return render(flags(line.command), "", current);
    };
    match flag_named(line.command, name) {
        Some(flag) => answer_for_value(&line, flag, value),
        None => NO_FILES.into(),
    }
}

fn answer_for_value(line: &Line<'_>, flag: &Arg, typed: &str) -> String {
    if matches!(flag.get(), Some(Complete::Paths)) {
        return FILES.into();
    }
    // In a comma list, only the last item is being typed.
    let last_comma = flag.get_value_delimiter().and_then(|comma| typed.rfind(comma));
    let (earlier_items, last_item) = typed.split_at(last_comma.map_or(0, |at| at + 1));
    render(line.values(flag), earlier_items, last_item)
}

/// A line for each candidate that begins with `typed` and is not among `earlier_items`, then the directive.
fn render(candidates: Vec<Candidate>, earlier_items: &str, typed: &str) -> String {
    let mut text = String::new();
    for Candidate { word, about } in candidates {
        if !word.starts_with(typed) || earlier_items.split(',').any(|item| item == word) {
            continue;
        }
        text += &match about {
            Some(about) => format!("{earlier_items}{}\t{}\n", one_line(&word), one_line(&about)),
            None => format!("{earlier_items}{}\n", one_line(&word)),
        };
    }
    text + NO_FILES
}

/// The words before the one being typed.
struct Line<'a> {
    command: &'a Command,
    given: Given<'a>,
    /// A flag that still lacks its value.
    pending: Option<&'a Arg>,
}

impl<'a> Line<'a> {
    fn read(root: &'a Command, words: &'a [String]) -> Self {
        let mut line = Self { command: root, given: Given::default(), pending: None };
        for word in words {
            if let Some(flag) = line.pending.take() {
                line.given.flags.insert(flag.get_id().as_str(), word);
            } else if word.starts_with('-') {
                line.read_flag(word);
            } else if line.given.argument.is_none()
                && let Some(subcommand) = line.command.find_subcommand(word)
            {
                line.command = subcommand;
            } else {
                line.given.argument = Some(word);
            }
        }
        line
    }

    fn read_flag(&mut self, word: &'a str) {
        let (name, value) = word.split_once('=').map_or((word, None), |(name, value)| (name, Some(value)));
        // A flag may come before its subcommand.
        let mut commands = [self.command].into_iter().chain(self.command.get_subcommands());
        let Some(flag) = commands.find_map(|command| flag_named(command, name)) else { return };
        if let Some(value) = value {
            self.given.flags.insert(flag.get_id().as_str(), value);
        } else if needs_value(flag) {
            self.pending = Some(flag);
        }
    }

    fn arguments(&self) -> Vec<Candidate> {
        if self.given.argument.is_some() {
            return Vec::new();
        }
        let visible = self.command.get_subcommands().filter(|command| !command.is_hide_set());
        let subcommands = visible.map(|command| Candidate::new(command.get_name(), command.get_about()));
        let names = self.command.get_positionals().flat_map(|argument| self.values(argument));
        subcommands.chain(names).collect()
    }

    fn values(&self, flag: &Arg) -> Vec<Candidate> {
        let source = match flag.get::<Complete>() {
            Some(source) => *source,
            None if !needs_value(flag) => Complete::Words(&["false", "true"]),
            None => {
                let visible = flag.get_possible_values().into_iter().filter(|value| !value.is_hide_set());
                return visible.map(|value| Candidate::new(value.get_name(), value.get_help())).collect();
            }
        };
        names::look_up(source, &self.given).into_iter().map(|name| Candidate::new(name, None)).collect()
    }
}

fn flags(command: &Command) -> Vec<Candidate> {
    let visible = command.get_arguments().filter(|arg| !arg.is_hide_set());
    let mut flags: Vec<_> = visible
        .filter_map(|arg| Some(Candidate::new(format!("--{}", arg.get_long()?), arg.get_help())))
        .collect();
    flags.push(Candidate::new("--help", Some(&"Print help".into())));
    flags.sort_by(|a, b| a.word.cmp(&b.word));
    flags
}

#[cfg(test)]
mod tests {
    use super::*;

    fn offers(line: &str) -> String {
        let command = Command::new("tool").args([
            Arg::new("size").long("size").value_delimiter(',').add(Complete::Words(&["large", "small"])),
            Arg::new("input").long("input").add(Complete::Paths),
            Arg::new("name").long("name"),
        ]);
        answer(&command, &line.split(' ').map(String::from).collect::<Vec<_>>())
    }

    #[test]
    fn a_value_completes_from_the_source_that_its_flag_registers() {
        assert_eq!(offers("--size "), "large\nsmall\n:4\n");
        assert_eq!(offers("--size=large,"), "large,small\n:4\n");
        assert_eq!(offers("--input a"), FILES);
        assert_eq!(offers("--name "), NO_FILES);
    }
}
