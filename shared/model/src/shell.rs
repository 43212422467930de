//! Puts names into the commands that we print.

/// `text` as one argument that a shell does not expand.
pub fn quote(text: &str) -> String {
    // Only a NUL cannot be quoted.
    shlex::try_quote(&text.replace('\0', "")).unwrap_or_default().into_owned()
}

/// The flag that names a cluster. With it, a command that is pasted cannot reach another.
pub fn name_flag(cluster: &str) -> String {
    format!("--name={}", quote(cluster))
}
