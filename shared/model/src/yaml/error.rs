//! The error of every YAML operation.

/// Why some YAML cannot be read or written. Where there is a line, the text gives it.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct YamlError {
    message: String,
    kind: Kind,
    /// Where the parser stopped, counted from 1.
    line: Option<usize>,
}

#[derive(Debug, PartialEq)]
enum Kind {
    Invalid,
    Refused,
}

impl YamlError {
    /// The input is not well-formed, or a value has the wrong type.
    pub(super) fn invalid(message: impl Into<String>) -> Self {
        Self { message: message.into(), kind: Kind::Invalid, line: None }
    }

    /// The input is past a limit, or could not be measured against the limits.
    pub(super) fn refused(message: impl Into<String>) -> Self {
        Self { message: message.into(), kind: Kind::Refused, line: None }
    }

    /// Whether the check of the limits refused the input. Such input may still be well-formed YAML.
    pub fn is_refused_by_limits(&self) -> bool {
        self.kind == Kind::Refused
    }

    /// Adds the likely cause, if `text` has one of the usual slips at or before the error.
    pub(super) fn with_slip(self, text: &str) -> Self {
        match self.line.and_then(|line| super::slips::find(text, line)) {
            Some(slip) => Self { message: format!("{}; {slip}", self.message), ..self },
            None => self,
        }
    }
}

impl From<serde_yaml::Error> for YamlError {
    fn from(error: serde_yaml::Error) -> Self {
        Self { line: error.location().map(|location| location.line()), ..Self::invalid(error.to_string()) }
    }
}
