//! Secrets that are known by their shape or their place, and not by a name.

/// Matches wherever any of the [`rules`] could, so that most text needs one pass.
pub(super) const HINTS: &str = r#"(?i:bearer|identified|mysql|maria|mongo|login|redis|valkey|ldap|sqlcmd|vault |mc alias|rabbitmqctl)|@|curl |sig=|hooks\.|googleapis|X-Amz-|A[KS]IA|eyJ|gh[pousr]_|github_pat|glpat|xox|AIza|ya29|k_live_|sk-|hvs\.|npm_|k8s-aws-v1|user_|user |:\d{4}:|\*:|" "|\$(?:2[aby]|apr1|[156]|argon2)|SHA\}"#;

/// One argument of a command.
const ARGUMENT: &str = r#"(?:"[^"]*|'[^']*|[^\s"'-]\S*)"#;

/// What to hide, in order. Group 1, if there is one, leads up to the secret and stays, as does group 2,
/// which follows it.
///
/// No pattern has a branch that can run far and fail while another matches, since each match would then
/// scan the rest of the line again.
pub(super) fn rules() -> Vec<String> {
    let flag = |command: &str, flag: &str| format!(r"(\b(?:{command})\b.*? {flag}){ARGUMENT}");
    let after = |words: &str| format!(r"(\b(?:{words}) +){ARGUMENT}");
    vec![
        // A Secret in a line of JSON, as in an audit log.
        r#"("kind\\*": ?\\*"Secret\\*".*?"(?:data|stringData)\\*": ?\{).*"#.into(),
        r#"("(?:data|stringData)\\*": ?\{).*("kind\\*": ?\\*"Secret\\*")"#.into(),
        r#"(?i)(\b(?:bearer|authorization\\*"? *[:=] *\[?\\*["']?[\w-]+) +)[\w.~+/=-]{8}[\w.~+/=:-]*"#.into(),
        // The user part of a URL. A password may have a slash, and an image's digest follows an `@` too.
        r#"(://)[^\s/:@"']*:[^\s/]+(@)"#.into(),
        r#"(://)[^\s/:@"'\[]*:[^\s\d/][^\s"'@]*(@)"#.into(),
        r#"(://)[^\s/:@"'?#]+(@(?:sha256:)?)"#.into(),
        r"(\w:)[^\s:]+(@(?:tcp|unix)\()".into(),
        r"(jdbc:oracle:\w+:)[^\s@]+(@)".into(),
        // Commands and functions that take a credential without its name.
        r#"(curl .*?(?:-u|--user)[ =]?["']?[^\s:]*:)[^\s"']+"#.into(),
        flag(r"mysql\w*|mariadb[\w-]*", "-p"),
        flag(r"(?:docker|podman|registry|oc|az) login|mongo(?:sh|dump|restore)?|sshpass|cqlsh", "-p +"),
        flag("(?:redis|valkey)-cli", "-a +"),
        flag("ldap(?:search|add|modify|delete|whoami|passwd)", "-w +"),
        flag("sqlcmd", "-P +"),
        after(r"vault (?:operator unseal|login)|mc alias set \S+ \S+ \S+|sentinel auth-pass \S+|rabbitmqctl (?:add_user|change_password) \S+|htpasswd -\w*b\w* \S+ \S+"),
        format!(r#"(\becho (?:-n )?){ARGUMENT}(["']? *\|.*(?:--password-stdin|chpasswd))"#),
        r#"((?i:auth|login|authenticate)\( *["'][^"']*["'] *, *)(?:"[^"]*|'[^']*)"#.into(),
        // Files that have one in a fixed place: MySQL, `.pgpass`, PgBouncer, Redis, JAAS, HAProxy and Squid.
        r#"(?i)(\bidentified (?:with \w+ )?(?:by|as) +(?:password +)?)(?:'[^']*|"[^"]*|[^\s;]+)"#.into(),
        r"^(\s*[\w.*-]+:(?:\d{4,5}|\*):[\w*-]+:[\w*@.-]+:)\S+$".into(),
        r#"^(\s*"[^"\s]+" )"[^"]+("\s*)$"#.into(),
        r"^(\s*user \S+ .*?[ ][>#])\S+".into(),
        r#"(\buser_\w+=)"[^"]+("(?:;|\s*$| user_))"#.into(),
        r#"((?:\bstats auth +|\blogin=)[\w.@-]+:)[^\s"']+"#.into(),
        // Hashes of passwords.
        r"\$(?:2[aby]|apr1|[156]|argon2\w+)\$[\w./$=,+-]{12,}|\{S?SHA\}[\w+/=]+".into(),
        r#"(hooks\.slack\.com/|discord(?:app)?\.com/api/webhooks/|webhook\.office\.com/|chat\.googleapis\.com/|hooks\.chime\.aws/|X-Amz-Signature=|[?&]sig=)[^\s"'\\]+"#.into(),
        r"eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*".into(),
        r"(?:AKIA|ASIA)[A-Z0-9]{16}|gh[pousr]_\w{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}|xox[abprs]-[\w-]{10,}|AIza[\w-]{35}|ya29\.[\w-]{20,}|[sr]k_live_\w{16,}|\bsk-(?:ant|proj)-[\w-]{20,}|hvs\.[\w-]{20,}|npm_[A-Za-z0-9]{36}|k8s-aws-v1\.[\w-]+|AGE-SECRET-KEY-\w+".into(),
    ]
}
