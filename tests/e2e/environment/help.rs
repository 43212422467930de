//! The short help, and the tips for a mistyped command line.

use crate::{
    access::{Environment, account::Account},
    plugin::Launch,
};

#[test]
fn the_short_help_fits_two_screens_and_the_long_one_has_every_flag() {
    let account = Account::new();
    let help = |args: &str| account.kubectl(args).with("COLUMNS", "80").run().exits(0);
    for command in
        ["validate", "rolling-update", "rolling-update reconcile", "toolbox dump", "etcd-manager migrate"]
    {
        let short = help(&format!("kops-{command} -h")).prints("--state").prints("  kubectl kops-").stdout;
        assert!(short.lines().count() <= 60 && short.lines().all(|line| line.len() <= 80), "{short}");
    }
    help("kops-rolling-update --help").prints("--bastion-interval").prints("Exit codes");
}

#[test]
fn a_slip_gets_the_tip_that_fits_it() {
    let account = Account::new();
    for (args, tip) in [
        ("kops-rolling-update --dry-run", "without --yes, the command only shows"),
        ("kops-etcd-manager defrag --dry-run=client", "without --yes, the command only shows"),
        ("kops-validate --dry-run", "does not change the cluster"),
        ("kops-rolling-update --yse", "pass --yes"),
        ("kops-rolling-update abort -yes", "pass --yes"),
        ("kops-rolling-update yes", "did you mean `--yes`"),
        ("kops-validate version", "did you mean `--version`"),
        ("kops-toolbox version", "`--version`, before any command"),
    ] {
        let run = account.kubectl(args).run().exits(2).says(tip);
        assert!(!run.stderr.contains("--user"), "{}", run.stderr);
    }
}
