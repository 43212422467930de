//! Turns `tracing` spans into OpenTelemetry ones, and hands them to the file in batches.

use std::{
    collections::HashMap,
    fmt, mem,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant, SystemTime},
};

use kops_model::url::text_without_credentials;
use tracing::{
    Subscriber,
    field::{Field, Visit},
    span::{Attributes, Id, Record},
};
use tracing_subscriber::{Layer, layer::Context, registry::LookupSpan};

use super::{
    file::TraceFile,
    otlp::{Attribute, Span, Status},
};
use crate::{Exit, terminal};

/// If this many spans wait to be written, the file is taken for a pipe that nobody reads.
const MAX_UNWRITTEN_SPANS: usize = 50_000;

/// One trace. Clones share it.
#[derive(Clone)]
pub struct Recorder {
    state: Arc<Mutex<State>>,
    /// The file has a lock of its own, so that a blocked write does not block the code that opens spans.
    file: Arc<Mutex<TraceFile>>,
}

struct State {
    /// False once the trace has ended or could not be written.
    recording: bool,
    began: Instant,
    /// The parent of each span that has no other.
    root: Span,
    open: HashMap<Id, Span>,
    closed: Vec<Span>,
}

fn nanoseconds(time: Duration) -> u64 {
    time.as_nanos().try_into().unwrap_or(u64::MAX)
}

fn span_id() -> Vec<u8> {
    fastrand::u64(1..).to_be_bytes().into()
}

impl State {
    /// The root's start plus monotonic time, so that a clock change cannot end a span before its start.
    fn now(&self) -> u64 {
        self.root.start.saturating_add(nanoseconds(self.began.elapsed()))
    }

    fn close(&mut self, span: Span) {
        if !self.recording {
            return;
        }
        self.closed.push(Span { end: self.now(), ..span });
        if self.closed.len() >= MAX_UNWRITTEN_SPANS {
            self.stop_recording("nothing reads it");
        }
    }

    /// Ends the trace with a warning. It is no error, because a roll must not stop half way over its trace.
    fn stop_recording(&mut self, why: impl fmt::Display) {
        (self.recording, self.closed) = (false, Vec::new());
        terminal::say(&format!("Warning: the trace ends here, since it could not be written: {why}"));
    }
}

impl Recorder {
    pub fn new(file: TraceFile, program: String) -> Self {
        let root = Span {
            trace_id: fastrand::u128(1..).to_be_bytes().into(),
            id: span_id(),
            name: program,
            start: nanoseconds(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()),
            ..Span::default()
        };
        let (open, closed) = Default::default();
        let state = State { recording: true, began: Instant::now(), root, open, closed };
        Self { state: Arc::new(Mutex::new(state)), file: Arc::new(Mutex::new(file)) }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn flush(&self) {
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        let spans = mem::take(&mut self.state().closed);
        if !spans.is_empty()
            && let Err(error) = file.write(spans)
        {
            self.state().stop_recording(error);
        }
    }

    /// Ends every span. The root gets the exit code and not the message, which may quote a user's file.
    pub fn finish(&self, exit: Exit) {
        let mut state = self.state();
        for mut span in mem::take(&mut state.open).into_values() {
            span.attributes.push(Attribute::new("unfinished", "true".into()));
            state.close(span);
        }
        let (end, mut root) = (state.now(), mem::take(&mut state.root));
        root.status = (exit != Exit::Yes).then(|| Status::error(format!("exit code {}", exit as u8)));
        if mem::take(&mut state.recording) {
            state.closed.push(Span { end, ..root });
        }
        drop(state);
        self.flush();
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Recorder {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let parent = context.span(id).and_then(|span| Some(span.parent()?.id()));
        let mut state = self.state();
        let parent = parent.and_then(|id| state.open.get(&id)).unwrap_or(&state.root);
        let mut span = Span {
            trace_id: parent.trace_id.clone(),
            id: span_id(),
            parent_id: parent.id.clone(),
            name: attributes.metadata().name().into(),
            start: state.now(),
            ..Span::default()
        };
        attributes.record(&mut span);
        state.open.insert(id.clone(), span);
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, _: Context<'_, S>) {
        if let Some(span) = self.state().open.get_mut(id) {
            values.record(span);
        }
    }

    fn on_close(&self, id: Id, _: Context<'_, S>) {
        let mut state = self.state();
        if let Some(span) = state.open.remove(&id) {
            state.close(span);
        }
    }
}

impl Visit for Span {
    fn record_str(&mut self, field: &Field, value: &str) {
        let text = text_without_credentials(value);
        match field.name() {
            "otel.name" => self.name = text,
            "error" => self.status = Some(Status::error(text)),
            key => self.attributes.push(Attribute::new(key, text)),
        }
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}
