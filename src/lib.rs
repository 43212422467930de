//! kubectl plugins for clusters run with kOps. The binaries are thin; each plugin is a crate of its own.

/// The command line of every plugin, from which the reference and the man pages are generated.
pub fn commands() -> [clap::Command; 4] {
    [
        kops_cli::command::<kops_validate::Cli>(),
        kops_cli::command::<kops_rolling_update::Cli>(),
        kops_cli::command::<kops_toolbox::Cli>(),
        kops_cli::command::<kops_etcd_manager::Cli>(),
    ]
}

#[cfg(test)]
mod tests {
    use std::{env, fs};

    const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/commands.md");
    const SHARED: [&str; 2] = ["Cluster", "As in kubectl"];

    fn is_shared(arg: &clap::Arg) -> bool {
        arg.get_help_heading().is_some_and(|heading| SHARED.contains(&heading))
    }

    fn table<'a>(args: impl Iterator<Item = &'a clap::Arg>) -> String {
        let row = |arg: &clap::Arg| {
            let short = arg.get_short().map(|short| format!("`-{short}`, ")).unwrap_or_default();
            let aliases: String =
                arg.get_all_aliases().into_iter().flatten().map(|alias| format!(", `--{alias}`")).collect();
            let mut about = arg.get_help().map(ToString::to_string).unwrap_or_default();
            if arg.get_action().takes_values() {
                let possible = arg.get_possible_values();
                let values: Vec<_> = possible.iter().map(|value| value.get_name()).collect();
                if !values.is_empty() && !arg.is_hide_possible_values_set() {
                    about += &format!(": {}", values.join(", "));
                }
                if let Some(default) = arg.get_default_values().first() {
                    about += &format!(" [default: {}]", default.display());
                }
            }
            if arg.is_required_set() {
                about += " [required]";
            }
            format!("| {short}`{}`{aliases} | {about} |\n", arg.to_string().replace('|', "\\|"))
        };
        let rows: String = args.filter(|arg| !arg.is_hide_set() && arg.get_id() != "help").map(row).collect();
        if rows.is_empty() { rows } else { format!("\n| Flag | Meaning |\n|---|---|\n{rows}") }
    }

    fn page() -> String {
        let mut commands = super::commands();
        commands.iter_mut().for_each(clap::Command::build);
        let mut page = "# Command reference\n\n<!-- Generated: UPDATE_DOCS=1 cargo test --workspace --lib -->\n\n\
            Durations are written as in Go: `90s`, `1h30m`. A switch also takes `=true` or `=false`. Every plugin has \
            [`completion`](install.md#tab-completion) too.\n"
            .to_owned();
        for command in commands
            .iter()
            .flat_map(clap::Command::get_subcommands)
            .filter(|command| !command.has_subcommands())
        {
            let about = command.get_about().map(ToString::to_string).unwrap_or_default();
            page += &format!("\n## {}\n\n{about}.\n", command.get_bin_name().unwrap_or_default());
            page += &table(command.get_arguments().filter(|arg| !is_shared(arg)));
        }
        page + "\n## Flags of every command\n"
            + &table(commands[0].get_arguments().filter(|arg| is_shared(arg)))
    }

    #[test]
    fn each_command_s_help_ends_with_examples_and_exit_codes() {
        let plugins = super::commands();
        let subcommands = plugins.iter().flat_map(clap::Command::get_subcommands);
        for command in plugins.iter().chain(subcommands.filter(|command| !command.has_subcommands())) {
            let text = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            assert!(
                text.contains("  kubectl kops-") && text.contains("Exit codes"),
                "{}",
                command.get_name()
            );
        }
    }

    #[test]
    fn the_command_reference_is_current() {
        if env::var_os("UPDATE_DOCS").is_some() {
            fs::write(PAGE, page()).unwrap();
        }
        assert!(
            fs::read_to_string(PAGE).unwrap() == page(),
            "run UPDATE_DOCS=1 cargo test --workspace --lib"
        );
    }
}
