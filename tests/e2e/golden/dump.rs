//! `kops-toolbox dump`.

use std::{fs, time::Duration};

use kops_lab::{Lab, Role};

use super::transcript::Transcript;
use crate::{plugin::kubectl, roll::support::add_classic_balancer};

#[test]
fn a_dump_prints_and_saves_its_golden_output() {
    let builder =
        Lab::builder().workers("nodes", 2).group("bastions", Role::Bastion, 1).never_joined("nodes");
    let lab = &builder.target_group("nodes", Duration::ZERO).frozen(1).start();
    add_classic_balancer(lab, "bastions");
    let asg = lab.asg("nodes");
    lab.aws().with(|world| {
        world.add_warm(&asg);
        world.add_api_balancer(Lab::CLUSTER, "127.0.0.1");
        for balancer in world.balancers.values_mut() {
            balancer.tags.insert("KubernetesCluster".into(), Lab::CLUSTER.into());
        }
    });
    let dump = |args: &str| kubectl(lab, &format!("kops-toolbox dump {args}"));
    let mut transcript = Transcript::new();
    transcript.mask_path(&lab.home(), "<HOME>");
    transcript.mask(concat!("kops-plugins ", env!("CARGO_PKG_VERSION")), "kops-plugins <VERSION>");
    transcript.mask(r#"(could not log in to [\d.]+): [^"\n]*"#, "$1: <WHAT SSH SAID>");
    transcript.mask(r"<TIME> Visited [0-4] of 5 .*\n", "");

    transcript.heading("The listing");
    transcript.run_formats(&["yaml", "json"], || dump(""));

    transcript.heading("A bundle, with one call denied and no node reachable");
    lab.aws().with(|world| world.faults.denied.insert("ec2:DescribeRouteTables".into()));
    let folder = lab.home().join("bundle");
    transcript.run(dump(&format!(
        "--dir {} --ssh-config {} --parallel 1",
        folder.display(),
        lab.no_ssh().display()
    )));
    for name in ["index.json", "summary.md"] {
        transcript.file(&folder, name);
    }
    let mut saved: Vec<_> =
        fs::read_dir(folder.join("cloud")).unwrap().map(|file| file.unwrap().file_name()).collect();
    saved.sort();
    for name in saved.iter().filter(|name| *name != "listing.yaml") {
        transcript.file(&folder, &format!("cloud/{}", name.display()));
    }
    transcript.assert_matches("dump");
}
