//! Tab completion, and the `completion` subcommand that sets it up.
//!
//! Every shell asks the program itself, through `__complete`, and gets kubectl's protocol back: one
//! candidate a line, then a directive. So kubectl and the direct scripts share one implementation.

mod candidates;
mod names;
mod source;

use std::{
    env, fs,
    path::{Path, PathBuf},
};

pub(crate) use candidates::answer;
use clap::{ArgMatches, Command, FromArgMatches, Subcommand};
pub use source::Complete;

use crate::{Error, Exit, output, terminal};

/// The hidden first argument with which a shell asks for candidates.
pub(crate) const REQUEST: &str = "__complete";
pub(crate) const SUBCOMMAND: &str = "completion";

macro_rules! completion_file {
    ($($name:literal),+) => {
        include_str!(concat!("../../../../completions/", $($name),+))
    };
}

/// Each plugin, with the executable that kubectl looks for on `PATH` to complete it.
const EXECUTABLES: [(&str, &str); 4] = [
    ("kops_etcd_manager", completion_file!("kubectl_complete-", "kops_etcd_manager")),
    ("kops_rolling_update", completion_file!("kubectl_complete-", "kops_rolling_update")),
    ("kops_toolbox", completion_file!("kubectl_complete-", "kops_toolbox")),
    ("kops_validate", completion_file!("kubectl_complete-", "kops_validate")),
];

#[derive(Subcommand)]
enum Action {
    /// Let kubectl complete the plugins, by putting its helper executables beside them
    Install,
    /// Print a script that completes the programs when bash runs them directly
    Bash,
    /// The same for zsh
    Zsh,
    /// The same for fish
    Fish,
}

pub(crate) fn subcommand() -> Command {
    let command = Command::new(SUBCOMMAND).subcommand_required(true).arg_required_else_help(true);
    Action::augment_subcommands(command).about("Set up tab completion").disable_help_subcommand(true)
}

pub(crate) fn run(matches: &ArgMatches) -> Result<(), Error> {
    match Action::from_arg_matches(matches)? {
        Action::Install => install(),
        Action::Bash => output::print(completion_file!("kops-plugins.bash")),
        Action::Zsh => output::print(completion_file!("kops-plugins.zsh")),
        Action::Fish => output::print(completion_file!("kops-plugins.fish")),
    }
}

/// The folder that this program was started from. krew links it into a folder on `PATH`, so the link's
/// folder counts and not its target's.
fn own_folder() -> Option<PathBuf> {
    let program = PathBuf::from(env::args_os().next()?);
    match program.parent().filter(|folder| *folder != Path::new("")) {
        Some(folder) => Some(folder.to_owned()),
        None => env::split_paths(&env::var_os("PATH")?).find(|folder| folder.join(&program).is_file()),
    }
}

fn install() -> Result<(), Error> {
    let folder = own_folder()
        .ok_or_else(|| Error::new(Exit::Unknown, "could not tell which folder this program is in"))?;
    let present = EXECUTABLES.iter().filter(|(plugin, _)| folder.join(format!("kubectl-{plugin}")).is_file());
    let mut installed = 0;
    for (plugin, script) in present {
        let path = folder.join(format!("kubectl_complete-{plugin}"));
        write_executable(&path, script).map_err(|error| {
            Error::new(Exit::Unknown, format!("could not write {}: {error}", path.display()))
        })?;
        terminal::say(&format!("Wrote {}", path.display()));
        installed += 1;
    }
    if installed == 0 {
        return Err(Error::new(
            Exit::Unknown,
            format!("{} has no kubectl-kops_* program under its usual name", folder.display()),
        ));
    }
    terminal::say(
        "Tab now completes the plugins wherever it completes kubectl; see `kubectl completion --help`.",
    );
    Ok(())
}

fn write_executable(path: &Path, script: &str) -> std::io::Result<()> {
    fs::write(path, script)?;
    #[cfg(unix)]
    fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o755))?;
    Ok(())
}
