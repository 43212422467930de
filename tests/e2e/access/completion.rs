//! Tab completion, through the real kubectl and in real shells.

use std::{
    env,
    fs::{self, File},
    os::unix::fs::symlink,
    path::PathBuf,
    process::Command,
};

use kops_lab::{Lab, aws::Reachability, tools};

use super::account::{Account, CLUSTER};
use crate::plugin::{self, Launch};

/// An account with the further groups `alpha-1`, `alpha-2` and `bravo`, and the plugins linked into a folder as
/// krew links them, with completion installed there.
struct Installation {
    account: Account,
    bin: PathBuf,
}

impl Installation {
    fn new() -> Self {
        let account = Account::new();
        ["alpha-1", "alpha-2", "bravo"].iter().for_each(|group| account.store_group(group, "role: Node"));
        let bin = account.write("bin/.keep", "").with_file_name("");
        for name in ["validate", "rolling_update", "toolbox", "etcd_manager"]
            .map(|name| format!("kubectl-kops_{name}"))
        {
            symlink(plugin::folder().join(&name), bin.join(&name)).unwrap();
        }
        let installed = Self { account, bin };
        installed
            .command("kubectl", &["kops-validate", "completion", "install"])
            .run()
            .exits(0)
            .says("kubectl_complete-kops_toolbox");
        installed
    }

    fn command(&self, program: &str, args: &[&str]) -> Command {
        let folders = [
            self.bin.clone(),
            tools::kubernetes().unwrap(),
            tools::shells().unwrap(),
            "/usr/bin".into(),
            "/bin".into(),
        ];
        let mut command = Command::new(program);
        command
            .env_clear()
            .envs(self.account.kubectl("").get_envs().filter_map(|(name, value)| Some((name, value?))));
        command.env("PATH", env::join_paths(folders).unwrap()).env("TERM", "xterm").args(args);
        command
    }

    /// What kubectl offers for `line`, without descriptions and with the directive last.
    fn offers(&self, line: &str) -> Vec<String> {
        let args: Vec<_> = ["__complete"].into_iter().chain(line.split(' ')).collect();
        let ended = self.command("kubectl", &args).run().exits(0);
        let is_kubectls = |line: &str| line.starts_with("[Debug]") || line.starts_with("Completion ended");
        assert!(ended.stderr.lines().all(is_kubectls), "{}", ended.stderr);
        ended.stdout.lines().map(|line| line.split('\t').next().unwrap().to_owned()).collect()
    }

    /// Types each line and Tab into `shell` on a terminal, and returns what the lines then were.
    fn press_tab(&self, shell: &str, setup: &str, lines: &[&str]) -> Vec<String> {
        let result = self.account.write("completed", "");
        let typed: String =
            lines.iter().map(|line| format!("{line}\t\x01echo >>{} \n", result.display())).collect();
        let keys = self.account.write("keys", &format!("{setup}\n{typed}exit\n"));
        let mut terminal = self.command("script", &["--quiet", "--return", "--command", shell, "/dev/null"]);
        terminal.stdin(File::open(keys).unwrap());
        terminal.run().exits(0);
        fs::read_to_string(result).unwrap().lines().map(str::to_owned).collect()
    }
}

#[test]
fn kubectl_completes_subcommands_flags_values_and_names() {
    let installed = Installation::new();
    assert_eq!(
        installed.offers("kops-rolling-update --instance-group "),
        ["alpha-1", "alpha-2", "bravo", "nodes", ":4"]
    );
    assert_eq!(installed.offers("kops-rolling-update cluster --ig alpha-1,al"), ["alpha-1,alpha-2", ":4"]);
    assert_eq!(installed.offers("kops-rolling-update --max-s"), ["--max-surge", ":4"]);
    assert_eq!(installed.offers("kops-rolling-update --yes --wait-for-workloads=r"), ["ready", ":4"]);
    assert_eq!(installed.offers("kops-validate "), ["cluster", "upgrade", "completion", CLUSTER, ":4"]);
    assert_eq!(installed.offers("kops-validate upgrade -o m"), ["markdown", ":4"]);
    assert_eq!(installed.offers("kops-validate upgrade --ignore kubelet-sk"), ["kubelet-skew", ":4"]);
    assert_eq!(installed.offers("kops-etcd-manager migrate -f "), [":0"]);
    let config = installed.account.write("config", "contexts:\n- {name: prod, context: {cluster: a}}\n");
    assert_eq!(
        installed.offers(&format!("kops-toolbox dump --kubeconfig {} --context ", config.display())),
        ["prod", ":4"]
    );
    let listed = installed.command("kubectl", &["plugin", "list"]).run().exits(0);
    assert_eq!((listed.stdout.matches("kubectl-kops_").count(), &*listed.stderr), (4, ""));
}

#[test]
fn a_store_that_never_answers_gives_no_names_and_no_error() {
    let installed = Installation::new();
    installed.account.aws.set_reachability(Reachability::Hang);
    assert_eq!(installed.offers("kops-rolling-update --instance-group "), [":4"]);
}

#[test]
fn tab_completes_a_group_in_bash_zsh_and_fish() {
    let installed = Installation::new();
    let direct = ["kubectl-kops_rolling_update --ig br", "kubectl-kops_rolling_update --ig=br"];
    let completed = ["kubectl-kops_rolling_update --ig bravo", "kubectl-kops_rolling_update --ig=bravo"];
    assert_eq!(
        installed.press_tab("bash --norc -i", "source <(kubectl kops-validate completion bash)", &direct),
        completed
    );

    let setup = "bindkey -e; autoload compinit; compinit -u -D; source <(kubectl completion zsh); source <(kubectl kops-validate completion zsh)";
    let in_zsh = installed.press_tab(
        "zsh -f -i",
        setup,
        &[direct[0], direct[1], "kubectl kops-rolling-update --ig br"],
    );
    assert_eq!(in_zsh, [completed[0], completed[1], "kubectl kops-rolling-update --ig bravo"]);

    let script = format!(
        "kubectl kops-validate completion fish | source; complete -C '{}'; complete -C '{}'",
        direct[0], direct[1]
    );
    assert_eq!(
        installed.command("fish", &["--no-config", "-c", &script]).run().exits(0).stdout,
        "bravo\n--ig=bravo\n"
    );
}

#[test]
fn node_names_come_from_the_cluster() {
    let lab = Lab::builder().control_plane(1).workers("nodes", 1).frozen(1).start();
    let mut complete = Command::new(plugin::folder().join("kubectl-kops_rolling_update"));
    complete.env_clear().envs(lab.env()).args(["__complete", "--instance", "i-"]);
    complete.run().exits(0).prints(&lab.instances("nodes")[0]);
}
