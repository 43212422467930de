//! What would stop a roll part of the way through, found before it starts.

use std::{collections::BTreeMap, fmt::Display};

use kops_etcd::{member, needs};
use kops_model::{
    Group, GroupName, Role, Snapshot, Standing, duration,
    fleet::TargetState,
    marks::{self, Mark},
    pod::Phase,
};

use super::{GroupPlan, Plan, is_lone_api_server, losses::moving_pods};
use crate::{
    blocker::{Blocker, Kind},
    lock::TAKEOVER,
    usable,
};

pub(super) fn find(plan: &Plan, snapshot: &Snapshot, refreshes: &[(GroupName, String)]) -> Vec<Blocker> {
    let mut found = other_rolls(plan, snapshot);
    found.extend(refreshes.iter().map(|(group, refresh)| {
        let message =
            format!("instance refresh {refresh} is replacing its instances; let it end, or cancel it");
        Blocker::new(Kind::InstanceRefresh, group, message)
    }));
    found.extend(queued_restores(plan));
    found.extend(plan.restores_unreadable.iter().map(|fault| {
        let message = format!(
            "a restore may be queued, since we {fault}; try again, or pass --ignore-blocker queued-restore"
        );
        Blocker::new(Kind::QueuedRestore, "etcd", message)
    }));
    found.extend(protected_instances(plan));
    for own in plan.groups.iter().filter(|group| group.to_replace() > 0) {
        let Some(group) = snapshot.group(&own.name) else { continue };
        found.extend(suspended(plan, group, own));
        let stored =
            plan.etcd.iter().flat_map(|stored| &stored.groups).find(|stored| stored.name == own.name);
        let unfit = stored.and_then(|stored| needs::why_next_cannot_start(group, stored));
        found.extend(unfit.map(|why| Blocker::new(Kind::EtcdManifest, &own.name, why)));
        if !plan.policy.cloud_only && group.role() != Role::Bastion {
            found.extend(cordoned(plan, snapshot, group, own));
            found.extend(last_targets(plan, snapshot, group));
        }
    }
    if !plan.policy.cloud_only {
        found.extend(budgets(plan, snapshot));
        found.extend(etcd(plan, snapshot));
    }
    found.sort();
    found.dedup();
    found
}

fn other_rolls(plan: &Plan, snapshot: &Snapshot) -> Vec<Blocker> {
    let unreadable = |name: &dyn Display, annotation| {
        let message =
            format!("its annotation {annotation} is damaged or from a later release; upgrade, or remove it");
        Blocker::new(Kind::LaterRelease, name, message)
    };
    let nodes = snapshot.instances().filter_map(|(_, instance)| instance.node.as_ref());
    let mut found: Vec<_> = nodes
        .filter(|node| node.has_unreadable_marks())
        .map(|node| unreadable(&node.name, marks::RECORD))
        .collect();
    let Some(lease) = &plan.lease else { return found };
    if lease.record.is_some() && plan.earlier().is_none() {
        found.push(unreadable(&format!("Lease {}", kops_model::lease::NAME), kops_model::lease::RECORD));
    }
    if let (Some(holder), Some(renewed)) = (&lease.holder, lease.renewed)
        && duration::since(renewed, snapshot.taken) < TAKEOVER
    {
        let message = "it has the lock, and renewed it just now; wait for it to end".to_owned();
        found.push(Blocker::new(Kind::Running, holder, message));
    }
    found
}

fn queued_restores(plan: &Plan) -> impl Iterator<Item = Blocker> {
    plan.queued_restores.iter().map(|restore| {
        let message = format!(
            "a restore of backup {} is queued, and the next etcd leader would rewind the cluster to it; \
             to cancel it delete {}, or to carry it out pass --ignore-blocker queued-restore",
            restore.backup, restore.url
        );
        Blocker::new(Kind::QueuedRestore, format!("etcd {}", restore.etcd), message)
    })
}

fn protected_instances(plan: &Plan) -> impl Iterator<Item = Blocker> {
    plan.termination_protection.iter().filter(|(_, protected)| **protected).map(|(id, _)| {
        let message = format!(
            "it is protected from termination; select other instances, or run \
             `aws ec2 modify-instance-attribute --instance-id {id} --no-disable-api-termination`"
        );
        Blocker::new(Kind::TerminationProtection, id, message)
    })
}

fn suspended(plan: &Plan, group: &Group, own: &GroupPlan) -> Option<Blocker> {
    let pool = group.pool.as_ref()?;
    let attached = own.selected().any(|instance| instance.standing.is_attached());
    let ends_attached = attached && own.limits.max_unavailable > 0;
    // The group must notice by itself that an instance was terminated through the compute service.
    let through_compute =
        group.role() == Role::ControlPlane || ends_attached && plan.protection_is_unreadable;
    let needed = [
        ("Launch", attached),
        ("AddToLoadBalancer", attached && !pool.balancers.is_empty()),
        ("HealthCheck", through_compute),
        ("ReplaceUnhealthy", through_compute),
        ("Terminate", ends_attached),
    ];
    let names: Vec<_> =
        needed.iter().filter(|(name, needed)| *needed && group.suspends(name)).map(|p| p.0).collect();
    let message = format!(
        "replacements need the suspended process {}; run `aws autoscaling resume-processes \
         --auto-scaling-group-name {} --scaling-processes {}`",
        names.join(" and "),
        pool.name,
        names.join(" ")
    );
    (!names.is_empty()).then(|| Blocker::new(Kind::Suspended, group.name(), message))
}

fn cordoned(plan: &Plan, snapshot: &Snapshot, group: &Group, own: &GroupPlan) -> Option<Blocker> {
    let (mut states, mut has_bad_replacement) = (Vec::new(), false);
    for instance in group.attached().filter(|instance| !plan.targets.contains(&instance.id)) {
        let Some(node) = instance.node.as_ref().filter(|node| node.removed_by().is_none()) else { continue };
        if node.unschedulable && !node.marks().contains(&Mark::Cordon) {
            states.push(format!("{} cordoned", node.name));
        } else if let Some(taint) = usable::blocking_taint(snapshot, plan, group, instance)
            // Such taints usually clear by themselves, so the roll waits for them.
            && !taint.key.starts_with("node.kubernetes.io/")
            && !is_booting(plan, snapshot, instance.launched)
        {
            states.push(format!("{} tainted {taint}", node.name));
        } else {
            continue;
        }
        has_bad_replacement |= plan.launched(instance);
    }
    let needed = states.len() + usize::from(own.limits.max_surge == 0);
    let remedy = match has_bad_replacement {
        true => "mend the change that the roll brought in, or that node".to_owned(),
        false => format!("uncordon or untaint, or pass --max-unavailable {needed}"),
    };
    let message = format!("with {}, the group cannot spare another node; {remedy}", states.join(", "));
    let drains = own.selected().any(|instance| instance.standing != Standing::Warm);
    let short = drains && !states.is_empty() && group.pool.is_some() && needed > own.limits.max_unavailable;
    short.then(|| Blocker::new(Kind::Cordoned, group.name(), message))
}

fn last_targets(plan: &Plan, snapshot: &Snapshot, group: &Group) -> Vec<Blocker> {
    let lone = |balancer| {
        let targets = snapshot.targets_of(balancer).ok()?;
        let mut healthy = targets.iter().filter(|target| target.state == TargetState::Healthy).map(|t| &t.id);
        let id = healthy.next().filter(|first| healthy.all(|other| other == *first))?;
        // A replacement that an earlier run launched may be about to become the second healthy target.
        let arriving =
            group.attached().any(|other| &other.id != id && is_booting(plan, snapshot, other.launched));
        let resuming = plan.resumes().is_some() && (arriving || group.attached().count() < group.target());
        // So will the replacement of an instance that is no healthy target, and so can go first.
        let second = group.attached().any(|other| &other.id != id && plan.targets.contains(&other.id));
        let going = plan.targets.contains(id) && group.instances.iter().any(|instance| &instance.id == id);
        let message =
            format!("it is the last healthy target of {balancer}, which would serve nothing; add another");
        (going && !resuming && !second).then(|| Blocker::new(Kind::LastTarget, id, message))
    };
    group.balancers().iter().filter(|_| !is_lone_api_server(snapshot, group)).filter_map(lone).collect()
}

fn is_booting(plan: &Plan, snapshot: &Snapshot, launched: Option<jiff::Timestamp>) -> bool {
    launched.is_some_and(|at| duration::since(at, snapshot.taken) < plan.policy.validation_timeout)
}

fn budgets(plan: &Plan, snapshot: &Snapshot) -> Vec<Blocker> {
    let mut held = BTreeMap::<_, Vec<_>>::new();
    // Pending pods skip budgets, and a silent node's pods are not awaited.
    let guarded = moving_pods(plan, snapshot)
        .filter(|(node, pod)| pod.phase != Phase::Pending && node.ready_status() != "Unknown");
    for (_, pod) in guarded {
        // The plan lists unseen budgets as a skipped check, and each eviction still honours them.
        let Ok(budgets) = snapshot.budgets_covering(pod) else { continue };
        let kind = match budgets[..] {
            [budget] if budget.never_releases(pod) && !pod.has_custom_controller() => Kind::Budget,
            [_, _, ..] => Kind::TwoBudgets,
            _ => continue,
        };
        let names: Vec<_> = budgets.iter().map(ToString::to_string).collect();
        held.entry((kind, names.join(" and "))).or_default().push(pod);
    }
    held.into_iter()
        .map(|((kind, budgets), pods)| {
            let more = if pods.len() > 1 { format!(" and {} more", pods.len() - 1) } else { String::new() };
            let message = match kind {
                Kind::Budget => format!(
                    "budget {budgets} can never allow the eviction of pod {}{more}; add a replica or relax the budget",
                    pods[0]
                ),
                _ => format!(
                    "budgets {budgets} both cover pod {}{more}, which Kubernetes then refuses to evict; narrow one",
                    pods[0]
                ),
            };
            Blocker::new(kind, pods[0], message)
        })
        .collect()
}

/// A member's own failure never blocks its replacement, and one that is being replaced is awaited.
fn etcd(plan: &Plan, snapshot: &Snapshot) -> Vec<Blocker> {
    if plan.going(snapshot).all(|(group, _)| group.role() == Role::Bastion) {
        return Vec::new();
    }
    let arriving = |group: &Group| {
        let mut staying = group.attached().filter(|instance| !plan.targets.contains(&instance.id));
        let replaced = plan.group(group.name()).is_none_or(|own| own.to_replace() == 0);
        let resumed = plan.resumes().is_some() && plan.record.groups.contains(group.name());
        replaced
            && group.target() > 0
            && (resumed || staying.all(|instance| is_booting(plan, snapshot, instance.launched)))
    };
    let down: Vec<_> = member::groups(snapshot)
        .filter(|group| !arriving(group))
        .filter_map(|group| Some((group, member::why_group_down(snapshot, group)?)))
        .collect();
    match down[..] {
        [(group, _)] if plan.group(group.name()).is_some_and(|own| own.to_replace() > 0) => Vec::new(),
        _ => down
            .iter()
            .map(|(group, why)| {
                let node = group.instances.iter().find_map(|instance| instance.node.as_ref());
                let place = node.map(|node| format!(" on {}", node.name)).unwrap_or_default();
                let message =
                    format!("the etcd member{place} is not serving: {why}; mend or replace it first");
                Blocker::new(Kind::Etcd, group.name(), message)
            })
            .collect(),
    }
}
