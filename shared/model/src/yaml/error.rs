//! The error of every YAML operation.

/// Why some YAML cannot be read or written. Where there is a line, the text gives it.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct YamlError {
    message: String,
    kind: Kind,
}

#[derive(Debug, PartialEq)]
enum Kind {
    Invalid,
    Refused,
}

impl YamlError {
    /// The input is not well-formed, or a value has the wrong type.
    pub(super) fn invalid(message: impl Into<String>) -> Self {
        Self { message: message.into(), kind: Kind::Invalid }
    }

    /// The input is past a limit, or could not be measured against the limits.
    pub(super) fn refused(message: impl Into<String>) -> Self {
        Self { message: message.into(), kind: Kind::Refused }
    }

    /// Whether the check of the limits refused the input. Such input may still be well-formed YAML.
    pub fn is_refused_by_limits(&self) -> bool {
        self.kind == Kind::Refused
    }
}

impl From<serde_yaml::Error> for YamlError {
    fn from(error: serde_yaml::Error) -> Self {
        Self::invalid(error.to_string())
    }
}
