//! Checks each change of a run just before it is applied. It uses none of the migration's logic.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::Instant;

use super::world::{File, World};
use crate::migrate::saved::ManifestRecord;

pub(super) const VALIDATION_TIMEOUT: Duration = Duration::from_mins(1);

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Command {
    Migrate,
    Rollback,
}

/// The judge of one run.
pub(super) struct Judge {
    command: Command,
    holder: String,
    /// Whether the run has found the API down. Only then may it write without the lock.
    pub(super) api_was_down: bool,
    /// When the run terminated each member's instance.
    terminated: BTreeMap<usize, Vec<Instant>>,
    has_changed_something: bool,
}

impl Judge {
    pub(super) fn new(command: Command, holder: String) -> Self {
        Self {
            command,
            holder,
            api_was_down: false,
            terminated: BTreeMap::new(),
            has_changed_something: false,
        }
    }

    fn check_change(&mut self, world: &World) {
        self.has_changed_something = true;
        let holds_lock =
            world.lease.as_ref().is_some_and(|lease| lease.holder.as_ref() == Some(&self.holder));
        let needs_no_lock =
            self.api_was_down && (self.command == Command::Rollback || world.members.len() < 3);
        assert!(holds_lock || needs_no_lock, "a change was made without the lock");
    }

    pub(super) fn check_save(&mut self, world: &World, saved: &ManifestRecord) {
        self.check_change(world);
        let member = &world.members[world.locate(&saved.url).0];
        assert!(
            !saved.verified || member.has_served_from_image_volumes,
            "a member that never served is verified"
        );
        if let Some(replaced) = &world.manifest(&saved.url).replaced {
            assert_eq!(saved.original, replaced.text, "the saved original was lost");
        }
    }

    pub(super) fn check_manifest_write(&mut self, world: &World, url: &str, new: &File) {
        self.check_change(world);
        if new.has_image_volumes() {
            self.check_migration(world, url, new);
        } else {
            self.check_restore(world, url, new);
        }
    }

    fn check_migration(&self, world: &World, url: &str, new: &File) {
        let current = world.manifest(url);
        let revision = |file: &File| file.text.lines().next().map(str::to_owned);
        assert_eq!(revision(new), revision(&current), "someone else's edit was overwritten");
        let saved = world.saved.get(url).map(|saved| &saved.original);
        assert_eq!(saved, Some(&current.text), "a manifest was overwritten before its original was saved");
        let own = world.locate(url).0;
        for (index, other) in world.members.iter().enumerate() {
            let is_written = other.stored.iter().any(|file| file.is_written_by_migration());
            let is_untested = is_written && !other.has_served_from_image_volumes;
            assert!(index == own || !is_untested, "two groups have manifests that no node has served from");
        }
    }

    fn check_restore(&self, world: &World, url: &str, new: &File) {
        let current = world.manifest(url);
        let replaced = current.replaced.as_ref().expect("someone else's edit was overwritten");
        assert_eq!(new.text, replaced.text, "what was restored is not the original");
        if let Some(times) = self.terminated.get(&world.locate(url).0) {
            assert!(times[0].elapsed() >= VALIDATION_TIMEOUT, "a node was reverted before its time was up");
        }
    }

    pub(super) fn check_termination(&mut self, world: &World, member: usize) {
        self.check_change(world);
        for (index, other) in world.members.iter().enumerate() {
            let runs_ours = other.machine.loaded.iter().any(|file| file.is_written_by_migration());
            let is_booting_after_us = !other.has_booted() && self.terminated.contains_key(&index);
            let is_down_by_us = is_booting_after_us || (other.has_failed() && runs_ours);
            assert!(index == member || !is_down_by_us, "two members are down by our doing");
        }
        let times = self.terminated.entry(member).or_default();
        times.push(Instant::now());
        assert!(times.len() <= 2, "one run replaced a member three times");
        if times.len() == 2 {
            let has_ours = world.members[member].stored.iter().any(|file| file.is_written_by_migration());
            assert!(!has_ours, "a failed node was replaced before its originals were back");
        }
    }

    pub(super) fn check_claim_that_nothing_changed(&self) {
        assert!(!self.has_changed_something, "the run said that nothing was changed");
    }
}
