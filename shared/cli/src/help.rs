//! The short help, and the tips for a command line that is refused.

use clap::{
    Arg, Command,
    error::{ContextKind, ContextValue, ErrorKind},
};
use kops_model::closest;

/// `-h` shows these besides the flags that have no heading. `--help` shows all.
const COMMON_FLAGS: [&str; 13] = [
    "force",
    "instance-group",
    "instance",
    "max-surge",
    "max-draining",
    "until",
    "cloudonly",
    "filename",
    "private-key",
    "ssh-user",
    "name",
    "state",
    "context",
];
const EXAMPLES_IN_SHORT_HELP: usize = 2;

/// `command` as `-h` shows it: the common flags in one list, and the first examples.
pub(crate) fn shorten(command: Command) -> Command {
    let shorten_flag = |flag: Arg| {
        let is_common = flag.get_long().is_some_and(|long| COMMON_FLAGS.contains(&long));
        let is_hidden = flag.is_hide_short_help_set() || flag.get_help_heading().is_some() && !is_common;
        let flag = if flag.get_long() == Some("yes") { flag.display_order(0) } else { flag };
        flag.hide_short_help(is_hidden).help_heading(None)
    };
    let text = command.get_after_help().map(ToString::to_string).unwrap_or_default();
    let examples = text.lines().take_while(|line| !line.is_empty()).take(1 + 2 * EXAMPLES_IN_SHORT_HELP);
    let examples: String = examples.map(|line| format!("{line}\n")).collect();
    let ending = format!("{examples}\n--help has every flag, more examples and the exit codes.");
    command.after_help(ending.trim_start().to_owned()).mut_args(shorten_flag).mut_subcommands(shorten)
}

/// Replaces clap's tip where that would mislead. `words` are the whole command line.
pub(crate) fn add_tip(mut error: clap::Error, command: &Command, words: &[&str]) -> clap::Error {
    let refused = [ContextKind::InvalidArg, ContextKind::InvalidSubcommand].map(|kind| error.get(kind));
    let (Some(refused), ErrorKind::UnknownArgument | ErrorKind::InvalidSubcommand) =
        (refused.into_iter().flatten().next().map(ToString::to_string), error.kind())
    else {
        return error;
    };
    let command = words.get(1).and_then(|word| command.find_subcommand(word)).unwrap_or(command);
    let has_yes = command.get_arguments().any(|flag| flag.get_long() == Some("yes"));
    // clap reads `-yes` as three flags, and refuses the second.
    let means_yes = words.contains(&"-yes")
        || refused.strip_prefix("--").is_some_and(|name| closest(&name.to_lowercase(), ["yes"]).is_some());
    let tip = match refused.as_str() {
        "version" | "--version" => "`--version`, before any command, prints the version",
        "--dry-run" | "--dryrun" if has_yes => {
            "leave it out: without --yes, the command only shows what it would do"
        }
        "--dry-run" | "--dryrun" => "leave it out: this command does not change the cluster",
        _ if means_yes && has_yes => "to make the changes, pass --yes",
        _ => return error,
    };
    for kind in [ContextKind::SuggestedArg, ContextKind::SuggestedSubcommand, ContextKind::Usage] {
        error.remove(kind);
    }
    error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
    error
}
