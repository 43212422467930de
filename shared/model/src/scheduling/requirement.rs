//! Node selectors and required node affinities.

use std::{collections::BTreeMap, fmt};

use serde::Deserialize;

use crate::{node::Node, yaml::or_default};

/// What is known of one label of a Node, which may be one that has yet to be launched.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Label<'a> {
    /// It has this value.
    Is(&'a str),
    /// The Node does not have it.
    Absent,
    /// It may have any value or none, so it may meet any rule.
    Unknown,
}

/// The Nodes that a pod or a volume is limited to. It is read from Kubernetes' `NodeSelector`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeRequirement {
    /// All of these must hold.
    #[serde(skip)]
    selector: Vec<Rule>,
    /// One of these must hold too, if there are any.
    #[serde(deserialize_with = "or_default")]
    node_selector_terms: Vec<Term>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Term {
    match_expressions: Vec<Rule>,
    match_fields: Vec<Rule>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
struct Rule {
    key: String,
    operator: String,
    values: Vec<String>,
}

impl NodeRequirement {
    /// The key under which a rule asks for the Node's name. It is the only field that a rule can name.
    pub const NAME: &str = "metadata.name";

    /// Also requires these labels, as a pod's `nodeSelector` does.
    pub fn with_labels(mut self, labels: BTreeMap<String, String>) -> Self {
        for (key, value) in labels {
            self.selector.push(Rule { key, operator: "In".into(), values: vec![value] });
        }
        self
    }

    /// Whether every Node meets it.
    pub fn is_empty(&self) -> bool {
        self.selector.is_empty() && self.node_selector_terms.is_empty()
    }

    /// Whether `node` meets it.
    pub fn allows(&self, node: &Node) -> bool {
        self.may_allow(&|key| match key {
            Self::NAME => Label::Is(node.name.as_str()),
            _ => node.labels.get(key).map_or(Label::Absent, |value| Label::Is(value)),
        })
    }

    /// Whether a Node with the labels that `label` looks up may meet it.
    pub fn may_allow<'a>(&self, label: &dyn Fn(&str) -> Label<'a>) -> bool {
        let is_met = |rule: &Rule| rule.may_hold(label(&rule.key));
        // A term without rules matches no Node.
        let holds = |term: &Term| term.rules().next().is_some() && term.rules().all(is_met);
        self.selector.iter().all(is_met)
            && (self.node_selector_terms.is_empty() || self.node_selector_terms.iter().any(holds))
    }

    /// Whether a rule asks for `node` by its name, under whichever label.
    pub fn names(&self, node: &Node) -> bool {
        let hostname = node.labels.get("kubernetes.io/hostname");
        let mut values = self.rules().filter(|rule| rule.operator == "In").flat_map(|rule| &rule.values);
        values.any(|value| value == node.name.as_str() || Some(value) == hostname)
    }

    fn rules(&self) -> impl Iterator<Item = &Rule> {
        self.selector.iter().chain(self.node_selector_terms.iter().flat_map(Term::rules))
    }
}

impl Term {
    fn rules(&self) -> impl Iterator<Item = &Rule> {
        self.match_expressions.iter().chain(&self.match_fields)
    }
}

impl Rule {
    fn may_hold(&self, label: Label<'_>) -> bool {
        let value = match label {
            Label::Is(value) => Some(value),
            Label::Absent => None,
            Label::Unknown => return true,
        };
        let is_listed = value.is_some_and(|value| self.values.iter().any(|listed| listed == value));
        let numbers = || value?.parse::<i64>().ok().zip(self.values.first()?.parse::<i64>().ok());
        match self.operator.as_str() {
            "In" => is_listed,
            "NotIn" => !is_listed,
            "Exists" => value.is_some(),
            "DoesNotExist" => value.is_none(),
            "Gt" => numbers().is_some_and(|(value, limit)| value > limit),
            "Lt" => numbers().is_some_and(|(value, limit)| value < limit),
            // An operator of a later Kubernetes.
            _ => true,
        }
    }
}

/// In the notation of `kubectl get --selector`, with `or` between terms.
impl fmt::Display for NodeRequirement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut separator = "";
        for rule in &self.selector {
            write!(f, "{separator}{rule}")?;
            separator = ", ";
        }
        for term in &self.node_selector_terms {
            for rule in term.rules() {
                write!(f, "{separator}{rule}")?;
                separator = ", ";
            }
            separator = " or ";
        }
        Ok(())
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = &self.key;
        match (self.operator.as_str(), &self.values[..]) {
            ("In", [value]) => write!(f, "{key}={value}"),
            ("Exists", _) => f.write_str(key),
            ("DoesNotExist", _) => write!(f, "!{key}"),
            (operator, values) => write!(f, "{key} {} ({})", operator.to_ascii_lowercase(), values.join(",")),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn of(terms: Value) -> NodeRequirement {
        serde_json::from_value(json!({"nodeSelectorTerms": terms})).unwrap()
    }

    fn term(key: &str, operator: &str, values: &[&str]) -> Value {
        json!({"matchExpressions": [{"key": key, "operator": operator, "values": values}]})
    }

    #[test]
    fn the_selector_and_one_term_must_hold() {
        let node =
            Node { name: "n".into(), labels: [("cores".into(), "8".into())].into(), ..Node::default() };
        for (terms, is_allowed) in [
            (json!([]), true),
            (json!([{}]), false),
            (json!([term("cores", "In", &["4"]), term("cores", "Gt", &["7"])]), true),
            (json!([term("cores", "Lt", &["8"])]), false),
            (json!([term("disk", "NotIn", &["ssd"])]), true),
            (json!([term("disk", "Exists", &[])]), false),
            (json!([term("cores", "DoesNotExist", &[])]), false),
            (json!([{"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n"]}]}]), true),
        ] {
            assert_eq!(of(terms.clone()).allows(&node), is_allowed, "{terms}");
        }
        let both = of(json!([term("cores", "Exists", &[]), term("a", "NotIn", &["b", "c"])]))
            .with_labels([("disk".into(), "ssd".into())].into());
        assert!(!both.allows(&node) && both.may_allow(&|_| Label::Unknown));
        assert_eq!(both.to_string(), "disk=ssd, cores or a notin (b,c)");
    }
}
