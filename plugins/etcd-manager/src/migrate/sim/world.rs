//! The simulated store and control plane. It is the truth that runs read from and the judge checks.

use std::{collections::BTreeMap, ops::Range, rc::Rc, sync::LazyLock, time::Duration};

use kops_etcd::manifest::Manifest;
use kops_model::{GroupName, InstanceId, lease::Lease};
use tokio::time::Instant;

use crate::migrate::saved::ManifestRecord;

pub(super) const ETCD_CLUSTERS: [&str; 2] = ["events", "main"];
pub(super) const ETCD_IMAGE: &str = "example/etcd:3.6.5";
const LAUNCH_DELAY: Duration = Duration::from_secs(10);

const WITH_IMAGE_VOLUMES: &str = "\
kind: Pod
spec:
  containers:
  - image: example/etcd-manager-slim:v3.0.20250803
    name: etcd-manager
    volumeMounts:
    - mountPath: /opt/etcd-v3.6.5
      name: etcd-v3-6-5
  volumes:
  - image:
      pullPolicy: IfNotPresent
      reference: example/etcd:3.6.5
    name: etcd-v3-6-5
";
static WITH_INIT_CONTAINERS: LazyLock<String> =
    LazyLock::new(|| Manifest::parse(WITH_IMAGE_VOLUMES).unwrap().to_init_containers("utils").unwrap());

/// One version of a manifest.
pub(super) struct File {
    pub(super) text: String,
    pub(super) parsed: Manifest,
    /// For a migration's write, the file that it replaced.
    pub(super) replaced: Option<Rc<File>>,
}

impl File {
    pub(super) fn new(text: String, replaced: Option<Rc<Self>>) -> Rc<Self> {
        Rc::new(Self { parsed: Manifest::parse(&text).unwrap(), text, replaced })
    }

    pub(super) fn has_image_volumes(&self) -> bool {
        !self.text.contains("initContainers")
    }

    pub(super) fn is_written_by_migration(&self) -> bool {
        self.replaced.is_some()
    }
}

/// What `kops update cluster` writes.
#[derive(Debug, Clone, Copy)]
pub(super) enum KopsUpdate {
    /// The manifests that it wrote last time.
    Same,
    Edited,
    ImageVolumes,
}

/// Something that happens whatever the runs do.
#[derive(Debug, Clone, Copy)]
pub(super) enum Incident {
    KopsUpdate(KopsUpdate),
    /// The cloud replaces the instance of this member.
    InstanceLost(usize),
}

pub(super) struct Machine {
    pub(super) id: InstanceId,
    pub(super) launched: Instant,
    /// The manifests that it loaded. Empty until it has booted.
    pub(super) loaded: Vec<Rc<File>>,
}

pub(super) struct Member {
    pub(super) group: GroupName,
    /// Its launch time is in the future while the group has no instance.
    pub(super) machine: Machine,
    pub(super) boot_time: Duration,
    /// etcd never starts here from image volumes.
    pub(super) is_broken: bool,
    /// When it is down for a reason that has nothing to do with its manifests.
    pub(super) outage: Option<Range<Instant>>,
    /// Its manifests in the store, in the order of [`ETCD_CLUSTERS`].
    pub(super) stored: Vec<Rc<File>>,
    pub(super) has_served_from_image_volumes: bool,
}

impl Member {
    pub(super) fn url(&self, etcd: usize) -> String {
        format!("store/{}-{}.yaml", ETCD_CLUSTERS[etcd], self.group)
    }

    pub(super) fn is_launched(&self) -> bool {
        self.machine.launched <= Instant::now()
    }

    pub(super) fn has_booted(&self) -> bool {
        !self.machine.loaded.is_empty()
    }

    /// Whether etcd cannot start from the manifests that the node loaded.
    pub(super) fn has_failed(&self) -> bool {
        self.is_broken && self.machine.loaded.iter().any(|file| file.has_image_volumes())
    }

    pub(super) fn serves(&self) -> bool {
        let in_outage = self.outage.as_ref().is_some_and(|outage| outage.contains(&Instant::now()));
        self.has_booted() && !self.has_failed() && !in_outage
    }

    fn boot_if_due(&mut self, now: Instant) {
        if !self.has_booted() && self.machine.launched + self.boot_time <= now {
            self.machine.loaded = self.stored.clone();
            self.has_served_from_image_volumes |=
                !self.is_broken && self.stored.iter().all(|file| file.has_image_volumes());
        }
    }
}

pub(super) struct World {
    pub(super) began: Instant,
    pub(super) members: Vec<Member>,
    pub(super) has_load_balancer: bool,
    pub(super) saved: BTreeMap<String, ManifestRecord>,
    pub(super) lease: Option<Lease>,
    /// When the runs cannot reach the API, although it may be up.
    pub(super) lost_route: Option<Range<Instant>>,
    /// The incidents to come, in the order of their times.
    pub(super) incidents: Vec<(Instant, Incident)>,
    kops_revision: usize,
    launches: usize,
}

impl World {
    /// A healthy control plane that runs init containers.
    pub(super) fn new(members: usize, has_load_balancer: bool) -> Self {
        let began = Instant::now();
        let original = File::new(format!("# revision 0\n{}", *WITH_INIT_CONTAINERS), None);
        let member = |index| {
            let stored = vec![original.clone(); ETCD_CLUSTERS.len()];
            Member {
                group: format!("cp{index}").as_str().into(),
                machine: Machine {
                    id: format!("first-{index}").as_str().into(),
                    launched: began,
                    loaded: stored.clone(),
                },
                boot_time: Duration::from_secs(20),
                is_broken: false,
                outage: None,
                stored,
                has_served_from_image_volumes: false,
            }
        };
        Self {
            began,
            members: (0..members).map(member).collect(),
            has_load_balancer,
            saved: BTreeMap::new(),
            lease: None,
            lost_route: None,
            incidents: Vec::new(),
            kops_revision: 0,
            launches: 0,
        }
    }

    /// Plays the boots and incidents that are due, in the order of their times.
    pub(super) fn catch_up(&mut self) {
        let now = Instant::now();
        while self.incidents.first().is_some_and(|(at, _)| *at <= now) {
            let (at, incident) = self.incidents.remove(0);
            self.members.iter_mut().for_each(|member| member.boot_if_due(at));
            match incident {
                Incident::KopsUpdate(update) => self.kops_update(update),
                Incident::InstanceLost(member) => self.replace_instance(member, at),
            }
        }
        self.members.iter_mut().for_each(|member| member.boot_if_due(now));
    }

    pub(super) fn kops_update(&mut self, update: KopsUpdate) {
        let (revisions, body) = match update {
            KopsUpdate::Same => (0, WITH_INIT_CONTAINERS.as_str()),
            KopsUpdate::Edited => (1, WITH_INIT_CONTAINERS.as_str()),
            KopsUpdate::ImageVolumes => (1, WITH_IMAGE_VOLUMES),
        };
        self.kops_revision += revisions;
        let file = File::new(format!("# revision {}\n{body}", self.kops_revision), None);
        self.members.iter_mut().for_each(|member| member.stored.fill(file.clone()));
    }

    pub(super) fn replace_instance(&mut self, member: usize, at: Instant) {
        self.launches += 1;
        let id = format!("launch-{}", self.launches).as_str().into();
        self.members[member].machine = Machine { id, launched: at + LAUNCH_DELAY, loaded: Vec::new() };
    }

    pub(super) fn api_answers(&self) -> bool {
        let has_quorum =
            self.members.iter().filter(|member| member.serves()).count() > self.members.len() / 2;
        has_quorum && !self.lost_route.as_ref().is_some_and(|lost| lost.contains(&Instant::now()))
    }

    pub(super) fn index_of(&self, group: &GroupName) -> usize {
        self.members.iter().position(|member| member.group == *group).unwrap()
    }

    /// The indexes of the member and the etcd cluster whose manifest is at `url`.
    pub(super) fn locate(&self, url: &str) -> (usize, usize) {
        let mut all = (0..self.members.len()).flat_map(|member| [(member, 0), (member, 1)]);
        all.find(|&(member, etcd)| self.members[member].url(etcd) == url).unwrap()
    }

    pub(super) fn manifest(&self, url: &str) -> Rc<File> {
        let (member, etcd) = self.locate(url);
        self.members[member].stored[etcd].clone()
    }
}
