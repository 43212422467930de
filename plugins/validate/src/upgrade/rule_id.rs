//! A rule's id on the command line.

use std::ffi::OsStr;

use clap::{
    Arg, Command,
    builder::{PossibleValue, TypedValueParser},
};
use kops_model::closest;

use super::rules;

/// Offers every id to completion. Unlike clap's own list of values, it does not print them all at a typo.
#[derive(Clone)]
pub(super) struct RuleId;

fn known(text: &str) -> Result<String, String> {
    match closest(text, rules::all().map(|rule| rule.id)) {
        Some(id) if id == text => Ok(text.to_owned()),
        Some(id) => Err(format!("there is no such rule; did you mean {id}?")),
        None => Err("there is no such rule".into()),
    }
}

impl TypedValueParser for RuleId {
    type Value = String;

    fn parse_ref(&self, command: &Command, flag: Option<&Arg>, text: &OsStr) -> Result<String, clap::Error> {
        known.parse_ref(command, flag, text)
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(rules::all().map(|rule| rule.id.into())))
    }
}
