//! A roll against moto alone, an AWS that we did not write, with its checks of signatures and rights on.

use std::sync::Arc;

use kops_lab::{Budget, Lab, Machine, Moto, Power, Role};
use serde_json::json;

use super::support::*;
use crate::plugin::{Launch, roll};

const ZONE: &str = "us-east-1a";
const GROUPS: [(&str, Role, usize); 2] =
    [(CONTROL_PLANE[0], Role::ControlPlane, 1), ("nodes", Role::Node, 2)];

/// Creates an IAM user who may do `actions`, and returns the id and secret of a key.
fn add_user(moto: &Moto, name: &str, actions: &[&str]) -> (String, String) {
    let statement = json!({"Effect": "Allow", "Action": actions, "Resource": "*"});
    let policy = json!({"Version": "2012-10-17", "Statement": [statement]}).to_string();
    let user = ("UserName", name);
    moto.call("iam:CreateUser", &[user]);
    moto.call("iam:PutUserPolicy", &[user, ("PolicyName", name), ("PolicyDocument", &policy)]);
    let key = moto.call("iam:CreateAccessKey", &[user]);
    (Moto::element(&key, "AccessKeyId").into(), Moto::element(&key, "SecretAccessKey").into())
}

fn add_group(moto: &Moto, image: &str, (name, role, size): (&str, Role, usize)) {
    let infix = if role == Role::ControlPlane { "masters." } else { "" };
    let (asg, size) = (&*format!("{name}.{infix}{}", Lab::CLUSTER), &*size.to_string());
    let template = [
        ("LaunchTemplateName", asg),
        ("LaunchTemplateData.ImageId", image),
        ("LaunchTemplateData.InstanceType", "t3.medium"),
    ];
    moto.call("ec2:CreateLaunchTemplate", &template);
    let group = [
        ("AutoScalingGroupName", asg),
        ("LaunchTemplate.LaunchTemplateName", asg),
        ("LaunchTemplate.Version", "$Latest"),
        ("AvailabilityZones.member.1", ZONE),
        ("MinSize", size),
        ("MaxSize", size),
        ("Tags.member.1.Key", "KubernetesCluster"),
        ("Tags.member.1.Value", Lab::CLUSTER),
        ("Tags.member.1.PropagateAtLaunch", "true"),
        ("Tags.member.2.Key", "kops.k8s.io/instancegroup"),
        ("Tags.member.2.Value", name),
        ("Tags.member.2.PropagateAtLaunch", "true"),
    ];
    moto.call("autoscaling:CreateAutoScalingGroup", &group);
}

/// The instances that moto runs. It launches at once, so they join at once too.
fn machines(moto: &Moto) -> Vec<Machine> {
    let running = [("Filter.1.Name", "instance-state-name"), ("Filter.1.Value.1", "running")];
    let listing = moto.call("ec2:DescribeInstances", &running);
    let machine = |xml: &str| {
        let (group, role, _) = GROUPS.into_iter().find(|group| xml.contains(&format!(">{}<", group.0)))?;
        let (id, address) = (xml.rsplit_once("<instanceId>")?.1.into(), "127.20.0.10".into());
        let power = Power::Running;
        Some(Machine { id, group: group.into(), role, zone: ZONE.into(), address, power, seeded: true })
    };
    // An instance's tags come before its id.
    listing.split("</instanceId>").filter_map(machine).collect()
}

#[test]
fn moto_accepts_our_signatures_through_a_whole_roll_and_refuses_a_wrong_secret() {
    let mut moto = Moto::start(&[]);
    let images = moto.call("ec2:DescribeImages", &[]);
    GROUPS.into_iter().for_each(|group| add_group(&moto, Moto::element(&images, "imageId"), group));
    let (key, secret) = add_user(&moto, "operator", &KOPS_ACTIONS);
    moto.check_signatures(add_user(&moto, "lab", &["ec2:DescribeInstances"]));
    let moto = Arc::new(moto);
    let listed = moto.clone();
    let lab = Lab::builder().workers("nodes", 2).machines(move || machines(&listed)).start();
    lab.deploy("web", 2, Budget::MaxUnavailable(1));
    let running = || sorted(machines(&moto).into_iter().map(|machine| machine.id));
    let old = running();
    // moto reports one template version for all of a group's instances, so no template can outdate some.
    for node in &old {
        lab.patch(&node_path(node), json!({"metadata": {"annotations": {"kops.k8s.io/needs-update": ""}}}));
    }
    let roll_with = |secret: &str| {
        let mut command = roll(&lab, "");
        command.env("AWS_ENDPOINT_URL", moto.url());
        command.env("AWS_ACCESS_KEY_ID", &key).env("AWS_SECRET_ACCESS_KEY", secret);
        command
    };

    // Auto Scaling would refuse too, so the lab answers for it here, and the refusal is EC2's.
    lab.aws().with(|world| world.secrets.insert(key.clone(), "wrong".into()));
    let mut forged = roll_with("wrong");
    forged.env("AWS_ENDPOINT_URL_AUTO_SCALING", lab.aws().url());
    forged.run().exits(2).says("AuthFailure");
    lab.aws().with(|world| world.calls.clear());

    roll_with(&secret).run().exits(0);

    lab.wait_until("the lab has seen them end", Lab::TIMEOUT, || terminated(&lab) == old);
    lab.recorder().assert_no_violations();
    assert_eq!(lab.recorder().leftovers(), [""; 0]);
    let new = running();
    assert!(new.len() == 3 && new.iter().all(|id| !old.contains(id)), "{old:?} became {new:?}");
    roll_with(&secret).run().exits(0).prints("No rolling-update required.");
    assert!(lab.aws().with(|world| world.calls.is_empty()));
}
