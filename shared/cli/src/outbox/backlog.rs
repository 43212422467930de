//! Text that is waiting to be written. Each kind of text has a limit of its own, so that a flood of one
//! kind cannot push out another. At the limit the oldest text goes, because the last lines matter most.

use std::collections::{BTreeMap, VecDeque};

const MIB: usize = 1 << 20;
/// Roughly what a piece takes in memory besides its text.
const PIECE_OVERHEAD: usize = 64;

/// The kind of a piece of text, which decides its stream and how much of it is kept.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    /// The result of a command, on stdout. It is never dropped.
    Result,
    /// An event of a roll, on stdout.
    Event,
    /// A note, an error or a summary, on stderr.
    Message,
    /// A line of progress, on stderr.
    Progress,
    /// The output of a hook or a line of `-v`, on stderr.
    Detail,
}

impl Kind {
    fn limit(self) -> usize {
        match self {
            Self::Result => usize::MAX,
            Self::Event => 8 * MIB,
            Self::Detail => 4 * MIB,
            Self::Message | Self::Progress => 2 * MIB,
        }
    }
}

/// Text that is written or dropped as a whole.
#[derive(Debug, PartialEq)]
pub(super) struct Piece {
    pub(super) kind: Kind,
    pub(super) text: String,
    /// How many lines of its kind were dropped just before it.
    pub(super) dropped_before: usize,
}

#[derive(Default)]
struct Queue {
    /// Each text with its sequence number, which orders it among those of all kinds.
    texts: VecDeque<(u64, String)>,
    bytes: usize,
    dropped_lines: usize,
}

impl Queue {
    fn pop(&mut self) -> Option<String> {
        let (_, text) = self.texts.pop_front()?;
        self.bytes -= text.len() + PIECE_OVERHEAD;
        Some(text)
    }
}

#[derive(Default)]
pub(super) struct Backlog {
    queues: BTreeMap<Kind, Queue>,
    pushed: u64,
}

impl Backlog {
    pub(super) fn push(&mut self, kind: Kind, mut text: String) {
        text.shrink_to_fit();
        self.pushed += 1;
        let queue = self.queues.entry(kind).or_default();
        queue.bytes += text.len() + PIECE_OVERHEAD;
        queue.texts.push_back((self.pushed, text));
        self.trim(kind, kind.limit());
    }

    /// Drops the oldest pieces of one kind until the rest fit in `bytes`. The newest always stays.
    pub(super) fn trim(&mut self, kind: Kind, bytes: usize) {
        let Some(queue) = self.queues.get_mut(&kind) else { return };
        while queue.bytes > bytes && queue.texts.len() > 1 {
            queue.dropped_lines += queue.pop().map_or(0, |text| text.lines().count());
        }
    }

    /// Takes the oldest piece.
    pub(super) fn pop(&mut self) -> Option<Piece> {
        let waiting = self.queues.iter_mut().filter(|(_, queue)| !queue.texts.is_empty());
        let (&kind, queue) =
            waiting.min_by_key(|(_, queue)| queue.texts.front().map(|(number, _)| *number))?;
        Some(Piece { kind, text: queue.pop()?, dropped_before: std::mem::take(&mut queue.dropped_lines) })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.queues.values().all(|queue| queue.texts.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn all(mut backlog: Backlog) -> Vec<Piece> {
        std::iter::from_fn(|| backlog.pop()).collect()
    }

    #[test]
    fn pieces_leave_in_the_order_in_which_they_came() {
        let kinds = [Kind::Detail, Kind::Result, Kind::Message, Kind::Detail, Kind::Event];
        let mut backlog = Backlog::default();
        kinds.iter().for_each(|kind| backlog.push(*kind, "text\n".into()));
        assert_eq!(all(backlog).iter().map(|piece| piece.kind).collect::<Vec<_>>(), kinds);
    }

    #[test]
    fn a_flood_loses_its_own_oldest_lines_and_counts_them() {
        let mut backlog = Backlog::default();
        backlog.push(Kind::Message, "first\n".into());
        for number in 0..100 {
            backlog.push(Kind::Detail, format!("{}\n{number}\n", "x".repeat(MIB)));
        }
        let pieces = all(backlog);
        assert_eq!(pieces.iter().map(|piece| piece.dropped_before).collect::<Vec<_>>(), [0, 194, 0, 0]);
        assert_eq!(pieces[0].text, "first\n");
        assert!(pieces[3].text.ends_with("\n99\n"));
    }

    #[test]
    fn results_and_the_newest_event_stay_whatever_their_size() {
        let mut backlog = Backlog::default();
        for kind in [Kind::Result, Kind::Result, Kind::Event] {
            backlog.push(kind, "x".repeat(9 * MIB));
        }
        assert_eq!(all(backlog).len(), 3);
    }
}
