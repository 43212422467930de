//! Estimates the time left from the replacements seen so far.

use std::{collections::BTreeMap, time::Duration};

use kops_model::GroupName;

use crate::Plan;

/// How long a run still needs. Every time that it takes is measured from the start of the run.
#[derive(Debug, Default)]
pub struct Estimate {
    waves: Vec<Vec<GroupName>>,
    /// For each unfinished group, how many instances it has left.
    left: BTreeMap<GroupName, usize>,
    /// When each group began, or last had an instance replaced.
    last_progress: BTreeMap<GroupName, Duration>,
    spent: Duration,
    replaced: u32,
    soak: Duration,
    soaking_since: BTreeMap<GroupName, Duration>,
}

impl Estimate {
    /// The estimate for a run of `plan` that has not begun.
    pub fn new(plan: &Plan) -> Self {
        let mut allowed = plan.steering().limit.unwrap_or(usize::MAX);
        let mut left = BTreeMap::new();
        for group in plan.shape.waves.iter().flatten().filter_map(|name| plan.group(name)) {
            let count = group.to_replace().min(allowed);
            allowed -= count;
            if count > 0 {
                left.insert(group.name.clone(), count);
            }
        }
        Self {
            waves: plan.shape.waves.clone(),
            left,
            soak: plan.soak().unwrap_or_default(),
            ..Self::default()
        }
    }

    /// Notes that work on `group` began.
    pub fn begin(&mut self, group: &GroupName, now: Duration) {
        self.last_progress.insert(group.clone(), now);
    }

    /// Notes that an instance of `group` was replaced, or drained and kept. The gap since the group's last
    /// one already reflects how many it does at once.
    pub fn replaced(&mut self, group: &GroupName, now: Duration) {
        if self.soaking_since.contains_key(group) {
            return;
        }
        self.spent += now.saturating_sub(self.last_progress.insert(group.clone(), now).unwrap_or(now));
        self.replaced += 1;
        self.left.entry(group.clone()).and_modify(|left| *left = left.saturating_sub(1));
    }

    /// Notes that the soak of `group` counts from `since`.
    pub fn soaking(&mut self, group: &GroupName, since: Duration) {
        self.left.insert(group.clone(), 0);
        self.soaking_since.insert(group.clone(), since);
    }

    /// Notes that `group` is done.
    pub fn finish(&mut self, group: &GroupName) {
        self.left.remove(group);
    }

    /// `None` before the first replacement, and when nothing is left.
    pub fn time_left(&self, now: Duration) -> Option<Duration> {
        let pace = self.spent.checked_div(self.replaced)?;
        let of_group = |group: &GroupName| {
            let soaked = self.soaking_since.get(group).map_or(Duration::ZERO, |at| now.saturating_sub(*at));
            Some(pace * *self.left.get(group)? as u32 + self.soak.saturating_sub(soaked))
        };
        let of_waves = self.waves.iter().filter_map(|wave| wave.iter().filter_map(of_group).max());
        Some(of_waves.sum::<Duration>()).filter(|left| !left.is_zero())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seconds(count: u64) -> Duration {
        Duration::from_secs(count)
    }

    #[test]
    fn groups_that_roll_together_count_once() {
        let [cp, a, b] = ["cp", "a", "b"].map(GroupName::from);
        let left = [(cp.clone(), 1), (a.clone(), 3), (b.clone(), 2)].into();
        let mut estimate =
            Estimate { waves: vec![vec![cp.clone()], vec![a, b]], left, ..Estimate::default() };
        estimate.begin(&cp, seconds(5));
        assert_eq!(estimate.time_left(seconds(5)), None);
        estimate.replaced(&cp, seconds(45));
        assert_eq!(estimate.time_left(seconds(45)), Some(seconds(120)));
    }

    #[test]
    fn a_soak_counts_until_it_is_over() {
        let group = GroupName::from("a");
        let (waves, left) = (vec![vec![group.clone()]], [(group.clone(), 2)].into());
        let mut estimate = Estimate { waves, left, soak: seconds(600), ..Estimate::default() };
        estimate.begin(&group, seconds(0));
        estimate.replaced(&group, seconds(60));
        assert_eq!(estimate.time_left(seconds(60)), Some(seconds(660)));
        estimate.soaking(&group, seconds(120));
        assert_eq!(estimate.time_left(seconds(220)), Some(seconds(500)));
    }
}
