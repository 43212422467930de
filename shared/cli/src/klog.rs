//! kOps' logging flags. Our logs always go to stderr, as kOps' do by default. The flags are accepted so
//! that scripts keep running, and a warning says that they change nothing.

use clap::Args;

use crate::terminal;

/// The names of the logging flags on the command line.
#[derive(Debug, Clone)]
pub(crate) struct KlogFlags(Vec<&'static str>);

const SWITCHES: [&str; 7] = [
    "add_dir_header",
    "alsologtostderr",
    "legacy_stderr_threshold_behavior",
    "logtostderr",
    "one_output",
    "skip_headers",
    "skip_log_headers",
];
const OPTIONS: [&str; 7] = [
    "alsologtostderrthreshold",
    "log_backtrace_at",
    "log_dir",
    "log_file",
    "log_file_max_size",
    "stderrthreshold",
    "vmodule",
];

impl KlogFlags {
    pub(crate) fn warn(&self) {
        for flag in self.0.iter().filter(|flag| !flag.ends_with("logtostderr")) {
            terminal::say_once(&format!(
                "Warning: --{flag} changes nothing; logs go to stderr, and -v sets their level"
            ));
        }
    }
}

impl clap::FromArgMatches for KlogFlags {
    fn from_arg_matches(matches: &clap::ArgMatches) -> Result<Self, clap::Error> {
        let given = |name: &&str| matches.value_source(name) == Some(clap::parser::ValueSource::CommandLine);
        Ok(Self(SWITCHES.into_iter().chain(OPTIONS).filter(given).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &clap::ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}

impl Args for KlogFlags {
    fn augment_args(command: clap::Command) -> clap::Command {
        let flag = |name| clap::Arg::new(name).long(name).hide(true);
        command.args(SWITCHES.map(|name| flag(name).action(clap::ArgAction::SetTrue))).args(OPTIONS.map(flag))
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Self::augment_args(command)
    }
}
