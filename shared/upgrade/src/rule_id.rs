//! A rule's id on the command line.

use std::ffi::OsStr;

use clap::{
    Arg, Command,
    builder::{PossibleValue, TypedValueParser},
};
use kops_model::closest;

use super::rules;

/// Parses the value of `--ignore`, and offers every id to shell completion. clap's own parser for a list of
/// values would print all the ids after a typo, while this one suggests the closest.
#[derive(Debug, Clone)]
pub struct RuleIdParser;

fn parse_rule_id(text: &str) -> Result<String, String> {
    match closest(text, rules::all().map(|rule| rule.id)) {
        Some(id) if id == text => Ok(text.to_owned()),
        Some(id) => Err(format!("there is no such rule; did you mean {id}?")),
        None => Err("there is no such rule".into()),
    }
}

impl TypedValueParser for RuleIdParser {
    type Value = String;

    fn parse_ref(&self, command: &Command, flag: Option<&Arg>, text: &OsStr) -> Result<String, clap::Error> {
        parse_rule_id.parse_ref(command, flag, text)
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(rules::all().map(|rule| rule.id.into())))
    }
}
