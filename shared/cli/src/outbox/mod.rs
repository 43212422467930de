//! Buffers stdout and stderr, so that a slow reader cannot block a plugin.
//!
//! Text goes into a backlog of limited size, and a thread writes it out. Stdout and stderr have an outbox
//! each, unless they have one reader: then they share one, which keeps their order.

mod backlog;
mod canvas;
mod closing;
mod frame;
mod stream;
mod writer;

pub(crate) use self::{
    backlog::Kind,
    canvas::Canvas,
    closing::{close, close_at_once, flush},
    stream::{Stream, has_one_reader},
    writer::{dropped_note, open, send, stdout_lines_dropped, take_stdout_failure, wait_until_written},
};
