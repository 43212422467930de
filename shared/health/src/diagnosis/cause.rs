//! Chooses the likely cause of an outage, and the commands to run next.

use std::time::Duration;

use kops_etcd::member_health;
use kops_model::{Contact, GroupName, duration, shell, snapshot::Snapshot};
use serde::Serialize;

use super::{Evidence, HEALTHY, Machine, NONE, NOT_ATTACHED, RUNNING, STARTING, STOPPED};
use crate::certificates::{LONGEST_LIFETIME, date};

/// How long a control-plane machine may take from its launch until its API server listens.
const BOOT_TIME: Duration = Duration::from_mins(10);

/// The likely reason why the API is down or out of reach. Of two that are as common, the earlier is named.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Cause {
    /// The image cannot be launched, or machines fail while they boot.
    BadImage,
    /// The cloud has no machine of this type to give, or a quota is used up.
    NoCapacity,
    /// Launches fail for another reason.
    LaunchFailed,
    /// A group has no machine, and no launch has failed.
    NoMachine,
    /// Machines are stopped.
    Stopped,
    /// Machines run without their etcd volumes.
    VolumeNotAttached,
    /// The API's certificate has expired.
    CertificateExpired,
    /// The API's name does not resolve to it.
    Dns,
    /// The machines are too new to serve yet.
    Starting,
    /// The control plane looks sound, and we cannot reach it.
    ClosedRoute,
    /// The machines run, and no API server listens on them.
    NotListening,
    /// An API server takes connections, and does not serve.
    NotServing,
}

pub(super) struct Finding {
    pub(super) cause: Cause,
    pub(super) explanation: String,
    pub(super) next: Vec<String>,
}

pub(super) fn find(snapshot: &Snapshot, machines: &[Machine], evidence: &Evidence) -> Finding {
    let commands = Commands::new(snapshot);
    let mut faults = Vec::new();
    let mut members = 0_usize;
    for group in member_health::groups(snapshot) {
        members += 1;
        let own: Vec<_> = machines.iter().filter(|machine| machine.group == *group.name()).collect();
        faults.extend(fault_of_group(&own).map(|cause| (cause, group.name())));
    }
    // Fewer faults leave etcd its quorum, and so cannot explain the outage.
    let has_lost_quorum = faults.len() >= members.div_ceil(2);
    let count = |cause: &Cause| faults.iter().filter(|(other, _)| other == cause).count();
    let commonest =
        faults.iter().map(|(cause, _)| *cause).max_by_key(|cause| (count(cause), std::cmp::Reverse(*cause)));
    match commonest {
        Some(cause) if has_lost_quorum => {
            let groups: Vec<_> = faults.iter().filter(|it| it.0 == cause).map(|it| it.1).collect();
            in_the_cloud(cause, &groups, is_starting(snapshot, machines), &commands)
        }
        _ => on_the_way(snapshot, machines, evidence, &commands),
    }
}

/// What keeps a group's etcd member from running, as far as the cloud shows it.
fn fault_of_group(machines: &[&Machine]) -> Option<Cause> {
    let up: Vec<_> = machines.iter().filter(|it| [RUNNING, STARTING].contains(&it.state)).collect();
    if up.is_empty() {
        return Some(match machines.iter().find_map(|machine| machine.launch_error.as_deref()) {
            Some(error) => cause_of_launch_error(error),
            None if machines.iter().any(|machine| machine.state == STOPPED) => Cause::Stopped,
            None => Cause::NoMachine,
        });
    }
    let fault = |machine: &Machine| {
        let has_volumes = machine.etcd_volumes != Some(NOT_ATTACHED);
        // A machine that serves has got past whatever its console says.
        let serves = has_volumes && machine.load_balancer == Some(HEALTHY);
        if machine.has_failed_to_boot && !serves {
            Some(Cause::BadImage)
        } else if machine.state == STARTING {
            Some(Cause::Starting)
        } else if has_volumes {
            None
        } else {
            Some(Cause::VolumeNotAttached)
        }
    };
    // `None` is the least, so one sound machine is enough.
    up.into_iter().map(|machine| fault(machine)).min()?
}

/// Clouds give the reason only as text.
fn cause_of_launch_error(error: &str) -> Cause {
    let error = error.to_lowercase();
    let has = |signs: &[&str]| signs.iter().any(|sign| error.contains(sign));
    if has(&[
        "capacity",
        "vcpu",
        "quota",
        "limitexceeded",
        "spot request price",
        "pool_exhausted",
        "no valid host",
    ]) {
        Cause::NoCapacity
    } else if has(&["image", "ami-", "invalidami"]) {
        Cause::BadImage
    } else {
        Cause::LaunchFailed
    }
}

fn age(snapshot: &Snapshot, machine: &Machine) -> Option<Duration> {
    Some(duration::since(machine.launched?, snapshot.taken))
}

/// Whether so many machines are new that the others have no quorum.
fn is_starting(snapshot: &Snapshot, machines: &[Machine]) -> bool {
    let new = machines.iter().filter(|machine| age(snapshot, machine).is_some_and(|age| age < BOOT_TIME));
    new.count() >= member_health::groups(snapshot).count().div_ceil(2).max(1)
}

struct Commands {
    name: String,
}

impl Commands {
    fn new(snapshot: &Snapshot) -> Self {
        Self { name: shell::name_flag(&snapshot.specs.cluster.name) }
    }

    fn edit(&self, group: &GroupName) -> String {
        format!("kops edit instancegroup {} {}", self.name, shell::quote(group.as_str()))
    }

    fn get(&self) -> String {
        format!("kops get cluster {} -o yaml", self.name)
    }

    fn update(&self) -> String {
        format!("kops update cluster {}", self.name)
    }

    fn replace(&self, flags: &str) -> String {
        format!("kubectl kops-rolling-update {} --cloudonly {flags}", self.name)
    }

    fn dump(&self) -> String {
        format!("kubectl kops-toolbox dump {} --dir dump", self.name)
    }

    fn validate(&self, flags: &str) -> String {
        format!("kubectl kops-validate {} {flags}", self.name)
    }
}

/// The finding for a fault that these `groups` have.
fn in_the_cloud(cause: Cause, groups: &[&GroupName], is_starting: bool, commands: &Commands) -> Finding {
    let names: Vec<_> = groups.iter().map(|group| group.as_str()).collect();
    let (listed, only_these) =
        (names.join(", "), format!("--instance-group={}", shell::quote(&names.join(","))));
    let mend =
        || groups.iter().map(|group| commands.edit(group)).chain([commands.update()]).collect::<Vec<_>>();
    let (explanation, next) = match cause {
        Cause::BadImage => (
            format!(
                "a bad image or node configuration. The machines of {listed} do not launch or do not boot. \
                 If the errors above bear that out, revert the last change, apply it, and replace them."
            ),
            [mend(), vec![commands.replace(&only_these)]].concat(),
        ),
        Cause::NoCapacity => (
            format!(
                "no capacity. The cloud cannot launch a machine for {listed}. Choose another machine type, or raise the quota."
            ),
            mend(),
        ),
        Cause::LaunchFailed => {
            (format!("the cloud fails to launch a machine for {listed}. Its error is above."), mend())
        }
        Cause::Stopped => (
            format!("the machines of {listed} are stopped. Start them in the cloud, or replace them."),
            vec![commands.replace(&format!("--force {only_these}"))],
        ),
        Cause::VolumeNotAttached => {
            let patience =
                if is_starting { " The machines are new, and that can take a few minutes." } else { "" };
            let explanation = format!(
                "an etcd volume is not attached in {listed}.{patience} See in the cloud whether an old machine \
                 still holds it, and in the dump what etcd-manager logs."
            );
            (explanation, vec![commands.dump()])
        }
        Cause::Starting => return starting(commands),
        _ => (
            format!(
                "there is no machine in {listed}, and no launch has failed. See whether the group is scaled to zero, suspended or deleted."
            ),
            vec![commands.update()],
        ),
    };
    Finding { cause, explanation, next }
}

fn starting(commands: &Commands) -> Finding {
    let explanation = "the control plane is still starting. That takes up to 10 minutes.".into();
    Finding { cause: Cause::Starting, explanation, next: vec![commands.validate("--wait 10m")] }
}

/// The finding when the cloud shows enough sound machines. How far our connection got decides.
fn on_the_way(
    snapshot: &Snapshot,
    machines: &[Machine],
    evidence: &Evidence,
    commands: &Commands,
) -> Finding {
    let finding =
        |cause, explanation: &str, next| Finding { cause, explanation: explanation.into(), next: vec![next] };
    let running = || machines.iter().filter(|machine| machine.state == RUNNING);
    let has_healthy_target = running().any(|machine| machine.load_balancer == Some(HEALTHY));
    let has_only_bad_targets =
        !has_healthy_target && running().any(|it| it.load_balancer.is_some_and(|it| it != NONE));
    let is_starting = is_starting(snapshot, machines);
    let renew = || commands.replace("--force --instance-group-roles=control-plane");
    let balancer = snapshot.specs.cluster.spec.api.load_balancer.as_ref();
    let has_own_certificate =
        balancer.is_some_and(|it| it.ssl_certificate.as_ref().is_some_and(|it| !it.is_empty()));
    match evidence.contact {
        Some(Contact::Answered(Some(expires))) if expires <= snapshot.taken && has_own_certificate => {
            let explanation = format!(
                "a certificate expired on {}. See first to the load balancer's own, spec.api.loadBalancer.sslCertificate.",
                date(expires)
            );
            finding(Cause::CertificateExpired, &explanation, commands.get())
        }
        Some(Contact::Answered(Some(expires))) if expires <= snapshot.taken => {
            let explanation = format!(
                "the API's certificate expired on {}. A new or rebooted machine gets a new one.",
                date(expires)
            );
            finding(Cause::CertificateExpired, &explanation, renew())
        }
        _ if is_starting && (evidence.has_placeholder || !has_healthy_target) => starting(commands),
        _ if evidence.has_placeholder => finding(
            Cause::Dns,
            "the API's name still resolves to kOps' placeholder. The dump has the logs of the DNS controller.",
            commands.dump(),
        ),
        Some(Contact::NoAddress) => finding(
            Cause::Dns,
            "the API's name does not resolve here. Check your DNS and VPN, or give its address with --api-server.",
            commands.validate("-v 2"),
        ),
        Some(Contact::Answered(_)) => finding(
            Cause::NotServing,
            "an API server takes connections and does not serve, as when etcd has lost its quorum. The dump has etcd's logs.",
            commands.dump(),
        ),
        // A machine that runs refuses a connection to a closed port. Only the network drops it.
        contact if has_healthy_target || contact == Some(Contact::NoAnswer) && !has_only_bad_targets => {
            finding(
                Cause::ClosedRoute,
                "a closed route from here. The control plane looks sound in the cloud. Check your VPN, proxy and \
             kubeconfig, and that spec.kubernetesApiAccess has your address.",
                commands.get(),
            )
        }
        _ if running().any(|machine| age(snapshot, machine).is_some_and(|age| age >= LONGEST_LIFETIME)) => {
            finding(
                Cause::CertificateExpired,
                "the machines are older than their certificates last. A new or rebooted machine gets new ones.",
                renew(),
            )
        }
        _ => finding(
            Cause::NotListening,
            "the machines run, and we find no API server that listens. The dump has the logs of kube-apiserver and etcd.",
            commands.dump(),
        ),
    }
}
