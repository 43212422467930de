//! The limits on YAML input, which `docs/connecting.md` states.
//!
//! `serde_yaml` loads a whole document before its caller sees any of it, in time that grows with the
//! square of the bracket depth, and it expands aliases almost without bound. So `serde-saphyr`, which
//! streams and stops at the first limit, reads every input first.

use std::borrow::Cow;

use serde::{Deserialize, de::IgnoredAny};
use serde_saphyr::{
    DuplicateKeyPolicy, Error, ExternalMessageSource, MergeKeyPolicy, NonFiniteFloatPolicy, Options,
    budget::BudgetBreach, granit_parser::ErrorKind,
};

use super::error::YamlError;

/// The largest input that is parsed, in bytes.
pub const MAX_BYTES: usize = 16 << 20;
const MAX_DEPTH: usize = 64;
/// The check takes time for each pair of a document and an anchor, so neither limit can be much higher.
const MAX_DOCUMENTS: usize = 50_000;
const MAX_ANCHORS: usize = 10_000;
/// Keys, scalars, sequences and mappings, with every alias expanded.
const MAX_NODES: usize = 1_000_000;
/// The text of all keys and scalars, with every alias expanded.
const MAX_EXPANDED_BYTES: usize = 32 << 20;
/// How many nodes, and how many bytes of text, aliases may make of each byte of input. Without this
/// limit each of a dump's many short strings could cost as much as the largest file.
const MAX_EXPANSION: usize = 100;

/// Fails if `bytes` is too large to be decoded and checked.
pub(super) fn check_size(bytes: &[u8]) -> Result<(), YamlError> {
    if bytes.len() > MAX_BYTES {
        return Err(YamlError::refused(format!("it is larger than the limit of {} MiB", MAX_BYTES >> 20)));
    }
    Ok(())
}

/// Fails if `text` is past a limit. It also fails on a syntax error, since the rest is then unchecked.
pub(super) fn check(text: &str) -> Result<(), YamlError> {
    let text = with_plain_line_breaks(text);
    let max_expanded = (text.len() + 1) * MAX_EXPANSION;
    let checked =
        serde_saphyr::from_str_multiple_with_options::<IgnoredAny, Vec<_>>(&text, options(max_expanded));
    let Err(error) = checked else { return Ok(()) };
    let line = error.location().map_or(1, |location| location.line());
    match exceeded_limit(&error) {
        Some(limit) => Err(YamlError::refused(format!("{limit} at line {line}"))),
        None => Err(syntax_error(&text, &error)),
    }
}

/// `serde_yaml` ends a line at these YAML 1.1 breaks too. The check must do the same, or it would take
/// whatever follows one in a comment for more of the comment.
fn with_plain_line_breaks(text: &str) -> Cow<'_, str> {
    const BREAKS: [char; 3] = ['\u{85}', '\u{2028}', '\u{2029}'];
    if text.is_ascii() { text.into() } else { text.replace(BREAKS, "\n").into() }
}

/// Our limits in place of the library's own, and no opinion on anything that `serde_yaml` decides.
fn options(max_expanded: usize) -> Options {
    serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_depth: MAX_DEPTH,
            max_documents: MAX_DOCUMENTS,
            max_anchors: MAX_ANCHORS,
            max_nodes: MAX_NODES.min(max_expanded),
            max_total_scalar_bytes: MAX_EXPANDED_BYTES.min(max_expanded),
            max_recorded_anchor_events: MAX_NODES,
            max_recorded_anchor_bytes: MAX_EXPANDED_BYTES,
            max_events: usize::MAX,
            max_aliases: usize::MAX,
            max_merge_keys: usize::MAX,
            enforce_alias_anchor_ratio: false,
        },
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: usize::MAX },
        duplicate_keys: DuplicateKeyPolicy::PassThrough,
        merge_keys: MergeKeyPolicy::AsOrdinary,
        non_finite_float_policy: NonFiniteFloatPolicy::PassThrough,
        ignore_binary_tag_for_string: true,
        bom_inside_document_as_content: true,
        emit_comments: false,
        with_snippet: false,
    }
}

/// Says which limit `error` is about, if it is about one.
fn exceeded_limit(error: &Error) -> Option<String> {
    match error {
        Error::AliasError { error, .. } => exceeded_limit(error),
        Error::Budget { breach, .. } => Some(describe(breach)),
        Error::RecursiveReferencesRequireWeakTypes { .. } => Some(too_deep()),
        // The scanner runs ahead of the budget, and has a higher limit of its own on depth.
        Error::ExternalMessage { source, .. } => match &**source {
            ExternalMessageSource::Parser(scan) if *scan.kind() == ErrorKind::RecursionLimitExceeded => {
                Some(too_deep())
            }
            _ => None,
        },
        _ => None,
    }
}

fn too_deep() -> String {
    format!("it is nested deeper than the limit of {MAX_DEPTH}")
}

fn describe(breach: &BudgetBreach) -> String {
    let expanded = |limit: String| format!("with its aliases expanded it has more than the limit of {limit}");
    match *breach {
        BudgetBreach::Depth { .. } => too_deep(),
        BudgetBreach::Documents { .. } => format!("it has more than the limit of {MAX_DOCUMENTS} documents"),
        BudgetBreach::Anchors { .. } => format!("it has more than the limit of {MAX_ANCHORS} anchors"),
        BudgetBreach::Nodes { nodes: count }
        | BudgetBreach::RecordedAnchorEvents { recorded_anchor_events: count }
            if count > MAX_NODES =>
        {
            expanded(format!("{MAX_NODES} keys and values"))
        }
        BudgetBreach::ScalarBytes { total_scalar_bytes: bytes }
        | BudgetBreach::RecordedAnchorBytes { recorded_anchor_bytes: bytes }
            if bytes > MAX_EXPANDED_BYTES =>
        {
            expanded(format!("{} MiB of text", MAX_EXPANDED_BYTES >> 20))
        }
        _ => expanded(format!("{MAX_EXPANSION} times its size")),
    }
}

/// Reports a syntax error in the words of `serde_yaml`, like every other mistake in a file. That parser
/// gets only the checked part of `text` and a little more.
#[expect(clippy::disallowed_methods, reason = "the unchecked text is short, and no alias is expanded")]
fn syntax_error(text: &str, error: &Error) -> YamlError {
    const UNCHECKED_CHARS: usize = 4096;
    let checked_chars = error.location().map_or(0, |location| location.span().offset() as usize);
    let end = text.char_indices().nth(checked_chars + UNCHECKED_CHARS).map_or(text.len(), |(at, _)| at);
    let mut documents = serde_yaml::Deserializer::from_str(&text[..end]);
    if let Some(found) = documents.find_map(|document| IgnoredAny::deserialize(document).err()) {
        let is_at_the_cut = end < text.len() && found.location().is_some_and(|at| at.index() >= end);
        if !is_at_the_cut {
            return YamlError::from(found).with_slip(text);
        }
    }
    YamlError::refused(error.to_string())
}
