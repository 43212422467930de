//! `cargo demo`: starts the lab with an outdated cluster, validates it, rolls it and checks it again.
//! With `--keep` it leaves the cluster outdated and running, for trying the commands by hand. `--cloud`
//! chooses another cloud than AWS.

#![allow(clippy::print_stdout, reason = "the demo talks to a terminal")]

#[path = "../../tools/dist/cargo.rs"]
mod cargo;

use std::{
    env,
    error::Error,
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use clap::Parser;
use kops_lab::{Budget, Builder, Lab, Timing, clouds::CloudKind};

const SHORT_DELAYS: &str = "--min-ready 1s --post-drain-delay 500ms";

/// Try the plugins on a throwaway cluster
#[derive(Parser)]
#[command(name = "cargo demo")]
struct Flags {
    /// Leave the cluster outdated and running
    #[arg(long)]
    keep: bool,
    /// The cloud to simulate
    #[arg(long, default_value = "aws", value_parser = ["aws", "gce", "openstack", "hetzner"])]
    cloud: String,
}

fn main() -> Result<(), Box<dyn Error>> {
    let Flags { keep, cloud } = Flags::parse();
    let profile = if cfg!(debug_assertions) { "dev" } else { "release" };
    let plugins = cargo::build(&["--profile", profile, "--bins", "--example", "demo"])?;
    println!("Starting a Kubernetes control plane on loopback, with simulated {cloud} and kubelets...");
    let timing =
        Timing { boot: Duration::from_secs(2), pod_start: Duration::from_millis(500), ..Timing::default() };
    let other_cloud = CloudKind::ALL.into_iter().find(|kind| kind.name() == cloud);
    let lab = (other_cloud.into_iter().fold(Lab::builder(), Builder::cloud))
        .control_plane(3)
        .workers("nodes-a", 3)
        .workers("nodes-b", 3)
        .outdated()
        .etcd_manifests()
        .timing(timing)
        .start();
    lab.deploy("web", 6, Budget::MaxUnavailable(1));
    lab.front().play_kubelets(|_| (200, "This pod is simulated.\n".into()));
    if keep { keep_running(&lab, &plugins) } else { tour(&lab, &plugins) }
}

fn tour(lab: &Lab, plugins: &Path) -> Result<(), Box<dyn Error>> {
    let roll = format!("kops-rolling-update --yes {SHORT_DELAYS}");
    for args in ["kops-validate", "kops-rolling-update", &roll, "kops-validate", "kops-etcd-manager status"] {
        println!("\n$ kubectl {args}");
        let mut kubectl = lab.kubectl(plugins);
        kubectl
            .args(args.split(' '))
            .envs(env::vars().filter(|(name, _)| name == "TERM" || name == "NO_COLOR"));
        if !kubectl.status()?.success() {
            return Err(format!("kubectl {args} failed").into());
        }
    }
    let harm = [lab.recorder().violations(), lab.recorder().leftovers()].concat();
    if !harm.is_empty() {
        return Err(format!("the recorder saw harm: {}", harm.join("; ")).into());
    }
    println!("\nThe recorder saw no broken budget, no undrained node, and no marks left.");
    Ok(())
}

fn keep_running(lab: &Lab, plugins: &Path) -> Result<(), Box<dyn Error>> {
    let kubectl = PathBuf::from(lab.kubectl(plugins).get_program());
    let tools = kubectl.parent().ok_or("kubectl is in no folder")?;
    // Anything that could point a command at a real account is cleared first.
    let mut script = String::from(
        "unset $(env | sed -nE 's/^((AWS|S3|KOPS|GOOGLE|GCE|CLOUDSDK|STORAGE|OS|HCLOUD)_[A-Z0-9_]*)=.*/\\1/p')\n",
    );
    for (name, value) in lab.env().into_iter().filter(|(name, _)| *name != "HOME") {
        script += &format!("export {name}='{value}'\n");
    }
    script += "export AWS_CONFIG_FILE=/dev/null AWS_SHARED_CREDENTIALS_FILE=/dev/null\n";
    // A dump would otherwise try to log in to this machine, which has the instances' addresses.
    let ssh = lab.home().join("ssh");
    fs::write(
        &ssh,
        "#!/bin/sh\necho \"ssh is off in the demo's shell: its machines are simulated\" >&2\nexit 255\n",
    )?;
    fs::set_permissions(ssh, fs::Permissions::from_mode(0o755))?;
    let [home, plugins, tools] = [&*lab.home(), plugins, tools].map(|path| path.display().to_string());
    script += &format!("export PATH='{home}':'{plugins}':\"$PATH\":'{tools}'\n");
    let file = lab.home().join("env.sh");
    fs::write(&file, &script)?;
    println!(
        "\n{script}\nIn another terminal, paste that or run:\n\n  . {}\n  kubectl kops-validate",
        file.display()
    );
    println!("  kubectl kops-rolling-update --yes {SHORT_DELAYS}\n  kubectl kops-etcd-manager migrate");
    println!(
        "  kubectl kops-toolbox dump --dir dump --k8s-resources\n\nPress Enter to take the cluster down."
    );
    if std::io::stdin().read_line(&mut String::new())? == 0 {
        // With no terminal it runs until it is killed, and its servers die with it.
        loop {
            std::thread::park();
        }
    }
    Ok(())
}
