//! Finds flags among the words of a command line that has not been parsed yet.

use clap::{Arg, Command};

/// The flag that `word` names, by any of its spellings.
pub(crate) fn flag_named<'a>(command: &'a Command, word: &str) -> Option<&'a Arg> {
    command.get_arguments().find(|arg| match word.strip_prefix("--") {
        Some(long) => {
            arg.get_long() == Some(long)
                || arg.get_all_aliases().is_some_and(|aliases| aliases.contains(&long))
        }
        None => arg.get_short().is_some_and(|short| word == format!("-{short}")),
    })
}

/// Whether the word after a flag is its value.
pub(crate) fn needs_value(flag: &Arg) -> bool {
    flag.get_action().takes_values() && !flag.is_require_equals_set()
}
