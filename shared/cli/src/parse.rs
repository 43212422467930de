//! Parses a command line the way that kOps and kubectl do.

use std::ffi::OsString;

use clap::{Arg, ArgAction, ArgMatches, Command, Parser, error::ErrorKind};
use kops_model::closest;

use crate::{
    completion,
    flag_lookup::{flag_named, needs_value},
    help, output, terminal,
};

/// A plugin's whole command line: its own, and `completion`.
pub fn command<T: Parser>() -> Command {
    T::command().subcommand(completion::subcommand())
}

/// Parses the process' arguments. Exits once it has dealt with help, completion or a usage error.
pub fn parse<T: Parser>() -> T {
    let words: Vec<_> = std::env::args_os().collect();
    if words.get(1).is_some_and(|word| word == completion::REQUEST) {
        let typed: Vec<_> = words[2..].iter().map(|word| word.to_string_lossy().into_owned()).collect();
        _ = output::print(&completion::answer(&command::<T>(), &typed));
        std::process::exit(0);
    }
    let matches = try_parse::<T>(words).unwrap_or_else(|error| exit_with(&error));
    if let Some(matches) = matches.subcommand_matches(completion::SUBCOMMAND) {
        if let Err(error) = completion::run(matches) {
            terminal::say(&format!("Error: {}", error.message));
            std::process::exit(error.exit as i32);
        }
        std::process::exit(0);
    }
    if let Some(note) = mistyped_subcommand_note::<T>(&matches) {
        terminal::say(&note);
    }
    T::from_arg_matches(&matches).unwrap_or_else(|error| error.exit())
}

/// clap does not wrap its errors, and the reason why a value is refused can be long.
fn exit_with(error: &clap::Error) -> ! {
    if error.kind() == ErrorKind::ValueValidation && console::Term::stderr().is_term() {
        terminal::say(error.to_string().trim_end());
        std::process::exit(error.exit_code());
    }
    error.exit()
}

/// A note for a cluster name that looks like a mistyped subcommand, which can happen where the subcommand
/// is optional. It is not an error, because any word may be a cluster's name.
fn mistyped_subcommand_note<T: Parser>(matches: &ArgMatches) -> Option<String> {
    let word = matches.try_get_one::<String>("argument").ok()??;
    if word.contains('.') {
        return None;
    }
    let command = command::<T>();
    let meant = match word.as_str() {
        "version" | "yes" => format!("--{word}"),
        _ => closest(word, command.get_subcommands().map(Command::get_name).chain(["--help"]))?.into(),
    };
    Some(format!("Taking {word:?} as the cluster's name; did you mean `{meant}`?"))
}

fn try_parse<T: Parser>(mut words: Vec<OsString>) -> Result<ArgMatches, clap::Error> {
    move_subcommand_first(&command::<T>(), &mut words);
    let texts: Vec<_> = words.iter().filter_map(|word| word.to_str()).collect();
    match go_style(command::<T>()).try_get_matches_from(&words) {
        // Help reads better without `[=<BOOL>]` after every switch.
        Err(help) if help.kind() == ErrorKind::DisplayHelp => {
            let plain = if texts.contains(&"-h") { help::shorten(command::<T>()) } else { command::<T>() };
            match plain.try_get_matches_from(&words) {
                Err(plain_help) if plain_help.kind() == ErrorKind::DisplayHelp => Err(plain_help),
                _ => Err(help),
            }
        }
        other => other.map_err(|error| help::add_tip(error, &command::<T>(), &texts)),
    }
}

/// Lets every switch take `=true` or `=false`, and a repeated flag's last value win.
fn go_style(command: Command) -> Command {
    let switch = |arg: Arg| match arg.get_action() {
        ArgAction::SetTrue => arg
            .action(ArgAction::Set)
            .num_args(0..=1)
            .require_equals(true)
            .default_missing_value("true")
            .default_value("false")
            .value_name("BOOL")
            .value_parser(crate::flags::boolean),
        _ => arg,
    };
    command.args_override_self(true).mut_args(switch).mut_subcommands(go_style)
}

/// Moves the subcommand in front of the flags. kOps accepts flags before it, and clap does not.
fn move_subcommand_first(command: &Command, words: &mut [OsString]) {
    let commands = || [command].into_iter().chain(command.get_subcommands());
    let takes_value =
        |word: &str| commands().filter_map(|command| flag_named(command, word)).any(needs_value);
    let mut at = 1;
    while let Some(word) = words.get(at).and_then(|word| word.to_str()).filter(|word| *word != "--") {
        if !word.starts_with('-') {
            if command.find_subcommand(word).is_some() {
                words[1..=at].rotate_right(1);
            }
            return;
        }
        at += 1 + usize::from(takes_value(word));
    }
}

#[cfg(test)]
mod tests {
    use clap::FromArgMatches;

    use super::*;

    #[derive(Debug, Parser, PartialEq)]
    enum Tool {
        Cluster {
            #[arg(short, long)]
            yes: bool,
            #[arg(long)]
            name: Option<String>,
            argument: Option<String>,
        },
    }

    fn parsed(line: &str) -> Result<(bool, Option<String>, Option<String>), ErrorKind> {
        let words = ["tool"].into_iter().chain(line.split(' ')).map(Into::into).collect();
        try_parse::<Tool>(words)
            .and_then(|matches| Tool::from_arg_matches(&matches))
            .map(|Tool::Cluster { yes, name, argument }| (yes, name, argument))
            .map_err(|error| error.kind())
    }

    #[test]
    fn a_switch_takes_a_value_only_after_an_equals_sign() {
        assert_eq!(parsed("cluster --yes=false"), Ok((false, None, None)));
        assert_eq!(parsed("cluster --yes=false -y"), Ok((true, None, None)));
        assert_eq!(parsed("cluster --yes false"), Ok((true, None, Some("false".into()))));
        assert_eq!(parsed("cluster --yes=no"), Err(ErrorKind::ValueValidation));
    }

    #[test]
    fn flags_may_come_before_the_subcommand() {
        assert_eq!(
            parsed("--name cluster -y cluster a.io"),
            Ok((true, Some("cluster".into()), Some("a.io".into())))
        );
    }
}
