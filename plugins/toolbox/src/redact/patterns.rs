//! What a secret looks like within one line.

/// The end of a name whose value is a credential. `secretName` and `token-file` do not end so.
pub(super) const CREDENTIAL: &str = "(?:passw(?:or)?ds?|passphrase|secrets?|tokens?|credentials?|authorization|cookie\
    |(?:\\b|_)(?:pass|pwd|auth|dsn|creds)|(?-i:[a-z]Pass)|pgpass|sshpass|requirepass|masterauth|password[_.-]?hash\
    |(?:api|access|secret|private|account|license|encryption|signing|client|master|app|auth|routing|service|shared|tls|ssl)\
    [_.-]?keys?(?:[_.-]?(?:id|data|base))?\
    |webhook[_.-]?url|connection[_.-]?string|user[_.-]?data)";
/// A name in capitals is an environment variable, for which more words count as naming a credential.
pub(super) const VARIABLE: &str = "(?-i:(?:PASSW|SECRET|TOKEN|CREDENTIAL|WEBHOOK)[A-Z0-9_]*|_KEY|_SALT)";
/// The end of a name whose value says where or whether there is a credential.
pub(super) const REFERENCE: &str = r"_(?:FILE|PATH|DIR|NAME|NAMESPACE|ARN|PORT|ENABLED|TTL)\W*$";
/// A value: in quotes, also escaped ones as in JSON within JSON, or else up to the next space.
pub(super) const VALUE: &str =
    r#"(?:\\+"(?:[^\\]|\\[^"])*|"(?:[^"\\]|\\.)*|'(?:[^']|'')*|[^\s"']+(?:["']\w[^\s"']*)*)"#;
/// Matches wherever any rule could, so that most text needs one pass.
pub(super) const HINTS: &str = "(?i:pass|pwd|secret|token|cred|auth|dsn|key|webhook|cookie|connection.?string|user.?data|bearer)\
    |_SALT|@|curl |sig=|hooks\\.|googleapis|X-Amz-|A[KS]IA|eyJ|gh[pousr]_|github_pat|glpat|xox|AIza|ya29|k_live_|sk-|hvs\\.|npm_|k8s-aws-v1";

/// What to hide, in order. Group 1, if there is one, leads up to the secret and stays, as does group 2,
/// which follows it.
///
/// No pattern has a branch that can run far and fail while another matches, since each match would then
/// scan the rest of the line again.
pub(super) fn rules() -> Vec<String> {
    let name = format!("(?:{CREDENTIAL}|{VARIABLE})");
    let sets = r#"\\*["']?[ \t]*(?:=>|:=|[=:])[ \t]*"#;
    vec![
        // An environment variable as the kubelet and the API log one: `Name:X_TOKEN,Value:y`.
        format!(r#"(?i)(name\\*"?: ?\\*"?[\w.-]*{name}\\*"?, ?\\*"?value\\*"?: ?){VALUE}"#),
        // A Secret in a line of JSON, as in an audit log.
        r#"("kind\\*": ?\\*"Secret\\*".*?"(?:data|stringData)\\*": ?\{).*"#.into(),
        r#"("(?:data|stringData)\\*": ?\{).*("kind\\*": ?\\*"Secret\\*")"#.into(),
        r#"(?i)(\b(?:bearer|authorization\\*"? *[:=] *\[?\\*["']?\w+) +)[\w.~+/=-]{8,}"#.into(),
        // A setting on a line of its own, whose value may have spaces.
        format!(r#"(?i)^([\s#-]*[\w.-]*{name}(?::[ \t]+|[ \t]+=[ \t]*))[^\s"'].*"#),
        format!(r#"(?i)^(\s*[\w.-]*{name}[ \t]+)[^\s=:]\S*$"#),
        // One name may follow another, as in `bad credentials: token: x`.
        format!(r#"(?i)({name}{sets})(?:[\w.-]*{name}{sets})*{VALUE}"#),
        format!(r#"(?i)(--[\w-]*{CREDENTIAL}[ \t]+)(?:"[^"]*|'[^']*|[^\s-]\S*)"#),
        format!(r"(?i)(<[\w.:-]*{CREDENTIAL}>)[^<]+(</)"),
        r#"(curl .*?(?:-u|--user)[ =]?["']?[^\s:]*:)[^\s"']+"#.into(),
        r"(://[^\s/:@]*:)[^\s/]+(@)".into(),
        r#"(://[^\s/:@\[]*:)[^\s\d/][^\s"'@]*(@)"#.into(),
        r"(\w:)[^\s:]+(@(?:tcp|unix)\()".into(),
        r#"(hooks\.slack\.com/|discord(?:app)?\.com/api/webhooks/|webhook\.office\.com/|chat\.googleapis\.com/|hooks\.chime\.aws/|X-Amz-Signature=|[?&]sig=)[^\s"'\\]+"#.into(),
        r"eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*".into(),
        r"(?:AKIA|ASIA)[A-Z0-9]{16}|gh[pousr]_\w{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}|xox[abprs]-[\w-]{10,}|AIza[\w-]{35}|ya29\.[\w-]{20,}|[sr]k_live_\w{16,}|\bsk-(?:ant|proj)-[\w-]{20,}|hvs\.[\w-]{20,}|npm_[A-Za-z0-9]{36}|k8s-aws-v1\.[\w-]+|AGE-SECRET-KEY-\w+".into(),
    ]
}

/// Whether a value under a credential's name is plainly none: a switch, a structure's start or a path.
pub(super) fn is_harmless(value: &[u8]) -> bool {
    let word = value.strip_suffix(b",").unwrap_or(value);
    let words = ["", "true", "false", "null", "nil", "{", "[", "{}", "[]", "|", "|-", "|+", ">", ">-"];
    let is_path = ["/etc/", "/var/", "/srv/", "/run/"].iter().any(|root| word.starts_with(root.as_bytes()))
        && word.iter().all(|byte| byte.is_ascii_alphanumeric() || b"/._-".contains(byte));
    is_path || words.iter().any(|plain| word.eq_ignore_ascii_case(plain.as_bytes()))
}
