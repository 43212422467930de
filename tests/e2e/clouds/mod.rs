//! GCE, OpenStack and Hetzner, each against its simulator.

mod gce;
mod reading;
mod refill;
mod rolls;
mod stores;

use kops_lab::{Builder, Lab, clouds::CloudKind};

const CONTROL_PLANE: &str = "control-plane-us-east-1a";

/// One control-plane node, and two workers in `nodes`.
fn small(kind: CloudKind) -> Builder {
    Lab::builder().cloud(kind).workers("nodes", 2)
}

/// How many calls have ended a machine.
fn removals(lab: &Lab) -> usize {
    lab.cloud().with(|world| {
        ["recreateInstances", "deleteInstances", "DELETE /"].map(|it| world.count(it)).iter().sum()
    })
}

/// Declares a module with one test for each cloud, which calls the function of the same name.
macro_rules! on_each_cloud {
    ($test:ident) => {
        crate::clouds::on_each_cloud!($test: gce Gce, openstack OpenStack, hetzner Hetzner);
    };
    ($test:ident: $($name:ident $kind:ident),*) => {
        mod $test {
            $(#[test]
            fn $name() {
                super::$test(kops_lab::clouds::CloudKind::$kind);
            })*
        }
    };
}
use on_each_cloud;
