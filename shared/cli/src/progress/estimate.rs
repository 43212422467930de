//! Estimates the time left from the replacements seen so far.

use std::{collections::BTreeMap, time::Duration};

use kops_model::GroupName;
use kops_roll::Plan;

/// Times are measured from the start of the run.
#[derive(Debug, Default)]
pub(crate) struct Estimate {
    waves: Vec<Vec<GroupName>>,
    left: BTreeMap<GroupName, usize>,
    /// When each group began, or last had an instance replaced.
    last_progress: BTreeMap<GroupName, Duration>,
    spent: Duration,
    replaced: u32,
}

impl Estimate {
    pub(crate) fn new(plan: &Plan) -> Self {
        let left = plan.groups.iter().map(|group| (group.name.clone(), group.to_replace())).collect();
        Self { waves: plan.shape.waves.clone(), left, ..Self::default() }
    }

    pub(crate) fn begin(&mut self, group: &GroupName, now: Duration) {
        self.last_progress.insert(group.clone(), now);
    }

    /// The gap since the group's last replacement already reflects how many it does at once.
    pub(crate) fn replaced(&mut self, group: &GroupName, now: Duration) {
        self.spent += now.saturating_sub(self.last_progress.insert(group.clone(), now).unwrap_or(now));
        self.replaced += 1;
        self.left.entry(group.clone()).and_modify(|left| *left = left.saturating_sub(1));
    }

    pub(crate) fn finish(&mut self, group: &GroupName) {
        self.left.remove(group);
    }

    /// `None` before the first replacement and after the last.
    pub(crate) fn time_left(&self) -> Option<Duration> {
        let longest =
            |wave: &Vec<GroupName>| wave.iter().filter_map(|group| self.left.get(group)).max().copied();
        let rounds = self.waves.iter().filter_map(longest).sum::<usize>();
        Some(self.spent.checked_div(self.replaced)? * rounds as u32).filter(|left| !left.is_zero())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_that_roll_together_count_once() {
        let [cp, a, b] = ["cp", "a", "b"].map(GroupName::from);
        let left = [(cp.clone(), 1), (a.clone(), 3), (b.clone(), 2)].into();
        let mut estimate =
            Estimate { waves: vec![vec![cp.clone()], vec![a, b]], left, ..Estimate::default() };
        estimate.begin(&cp, Duration::from_secs(5));
        assert_eq!(estimate.time_left(), None);
        estimate.replaced(&cp, Duration::from_secs(45));
        assert_eq!(estimate.time_left(), Some(Duration::from_secs(120)));
    }
}
