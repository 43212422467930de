//! Picks the telling lines from a machine's console output.

/// How many lines that report an error are shown, and how many from the very end.
const ERROR_LINES: usize = 5;
const LAST_LINES: usize = 3;
const MAX_LINE_CHARS: usize = 300;

/// The kernel, systemd, cloud-init and kOps' boot script say these when a machine will not get further.
const FATAL: [&str; 7] = [
    "kernel panic",
    "unable to mount root",
    "emergency mode",
    "exec format error",
    "all downloads failed",
    "failed to start kops-configuration",
    "failed to start run kops bootstrap",
];
const ERROR_WORDS: [&str; 4] = ["error", "fail", "fatal", "mismatch"];

fn is_fatal(line: &str) -> bool {
    let line = line.to_lowercase();
    FATAL.iter().any(|sign| line.contains(sign))
        || line.contains("nodeup") && ERROR_WORDS.iter().any(|word| line.contains(word))
}

/// The boot script and nodeup both try again after an error. These lines show that they got past it.
fn is_success(line: &str) -> bool {
    let line = line.to_lowercase();
    line.contains("== running nodeup")
        || line.contains("nodeup") && line.ends_with("success")
        || line.contains("finished")
            && (line.contains("kops-configuration") || line.contains("kops bootstrap"))
}

/// What a console shows.
#[derive(Default)]
pub(super) struct Console {
    pub(super) has_failed_to_boot: bool,
    /// The last errors that stopped the boot, then the last lines. cloud-init ends with pages of SSH keys,
    /// so the end alone would often show nothing.
    pub(super) lines: Vec<String>,
}

impl Console {
    pub(super) fn read(output: &str) -> Self {
        let all: Vec<_> = output.lines().map(str::trim_end).filter(|line| !line.is_empty()).collect();
        let since_success = all.iter().rposition(|line| is_success(line)).unwrap_or(0);
        let errors: Vec<_> =
            (since_success..all.len()).rev().filter(|at| is_fatal(all[*at])).take(ERROR_LINES).collect();
        let is_shown = |at: &usize| errors.contains(at) || at + LAST_LINES >= all.len();
        let lines = (0..all.len()).filter(is_shown).map(|at| all[at].chars().take(MAX_LINE_CHARS).collect());
        Self { has_failed_to_boot: !errors.is_empty(), lines: lines.collect() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_counts_wherever_it_stands_unless_nodeup_succeeded_later() {
        let error = "nodeup[912]: got error running nodeup (will retry in 30s): hash mismatch";
        let failed =
            Console::read(&format!("== Running nodeup ==\n{error}\n{}login:", "ssh-rsa AAAA\n".repeat(40)));
        assert!(failed.has_failed_to_boot);
        assert_eq!(failed.lines, [error, "ssh-rsa AAAA", "ssh-rsa AAAA", "login:"]);

        let mended =
            format!("{error}\n[  OK  ] Finished kops-configuration.service - Run kOps bootstrap (nodeup).");
        for output in [
            mended.as_str(),
            "== Failed to download nodeup ==\n== Running nodeup ==\nACPI: failed to evaluate _OSC",
            "",
        ] {
            assert!(!Console::read(output).has_failed_to_boot, "{output}");
        }
    }
}
