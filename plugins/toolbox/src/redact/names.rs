//! Judges by a setting's name whether its value is a credential.

/// When the value under a name is hidden.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Hide {
    #[default]
    Never,
    /// The name may mean a credential or something else, as `key` does.
    IfRandom,
    /// Unless the value is plainly harmless.
    Always,
}

/// Matches within any name that is not [`Hide::Never`].
pub(super) const HINTS: &str = "pass|pw|secret|token|cred|auth|dsn|key|webhook|cookie|salt|hash|community|encrypt\
    |\\bpin\\b|_pin|connection.?string|user.?data|slack|conn_|headervalue";

/// A word that ends in one of these names a credential, as `dbpassword` does.
const ENDINGS: &str =
    "password passwd passphrase pwd pw pass secret token credential creds cookie authtok apikey";
const NOT_CREDENTIALS: &str = "bypass compass surpass";
/// These name one only as a whole word.
const WORDS: &str = "auth authorization masterauth dsn userdata connectionstring community pin";
/// What makes `key` a credential when it comes before it.
const KEY_KINDS: &str = "api access secret sec private account license licence encryption signing client master app \
    application auth routing service shared tls ssl fernet integration ingest write admin consumer session cipher \
    crypto hmac jwt subscription unseal gossip";
/// What proxies pass requests to.
const UPSTREAM_KINDS: &str = "proxy fastcgi uwsgi scgi grpc memcached";
/// A name with one of these holds the name of a Secret.
const SECRET_KINDS: &str = "existing from pull credentials tls password cert ca ssh ingress";
/// After a credential's name, these say which one it is, or in what form.
const QUALIFIERS: &str = "prod production staging stage dev development test qa live old new current previous primary \
    secondary backup admin root ro rw value values string data base b64 base64 hash hashed hex sha plain txt v";
/// After a credential's name or below it, these say where it is.
const POINTERS: &str =
    "file files filename path paths dir name names namespace arn ref refs port enabled ttl";
/// These mostly say how it is used.
const SETTINGS: &str = "from env cmd command issuer audience type kind mode method methods provider source backend class algorithm encoding format size length \
    policy enable disabled optional required allowed supported timeout lifetime lifespan validity expiry \
    expire expiration age interval seconds minutes ms count limit label description version scope scopes prefix \
    attribute connector authenticator strategy plugin dialog forgot expired reset stdin property selector encryption \
    variable var complexity message error";
/// After a credential's name, these may say where it comes from, or what it is for.
const PLACES: &str =
    "url uri endpoint address host server region role user username domain store engine mount";

fn is_in(list: &str, word: &str) -> bool {
    list.split_ascii_whitespace().any(|listed| listed == word)
}

/// The words of a name in lower case, without the digits that number them: `db`, `password` for `dbPassword2`.
fn words(name: &str) -> Vec<String> {
    let bytes = name.as_bytes();
    let mut spaced = String::with_capacity(name.len() + 4);
    for (at, byte) in bytes.iter().enumerate() {
        let follows = |is_so: fn(&u8) -> bool| at > 0 && is_so(&bytes[at - 1]);
        let ends_acronym =
            follows(u8::is_ascii_uppercase) && bytes.get(at + 1).is_some_and(u8::is_ascii_lowercase);
        if byte.is_ascii_uppercase()
            && (follows(u8::is_ascii_lowercase) || follows(u8::is_ascii_digit) || ends_acronym)
        {
            spaced.push(' ');
        }
        spaced.push(if byte.is_ascii_alphanumeric() { char::from(byte.to_ascii_lowercase()) } else { ' ' });
    }
    let unnumbered = spaced
        .split(' ')
        .map(|word| if word == "b64" { word } else { word.trim_end_matches(|c: char| c.is_ascii_digit()) });
    unnumbered.filter(|word| !word.is_empty()).map(str::to_owned).collect()
}

/// What the last of `words` says by itself.
fn of_last_word(words: &[String]) -> Hide {
    let Some((last, earlier)) = words.split_last() else { return Hide::Never };
    let (word, before) = (last.as_str(), earlier.last().map_or("", String::as_str));
    let singular = word.strip_suffix('s').unwrap_or(word);
    let has_ending = ENDINGS.split(' ').any(|end| word.ends_with(end) || singular.ends_with(end));
    match (before, singular) {
        _ if is_in(NOT_CREDENTIALS, word) || word == "pass" && is_in(UPSTREAM_KINDS, before) => Hide::Never,
        _ if word == "tokens" && is_in("max min num total input output", before) => Hide::Never,
        (_, "secret")
            if is_in(SECRET_KINDS, before) || earlier.iter().any(|it| it == "existing" || it == "ssh") =>
        {
            Hide::IfRandom
        }
        _ if has_ending || is_in(WORDS, word) => Hide::Always,
        ("webhook", "url") | ("connection", "string") | ("user", "data") | ("auth", "user")
            if word != "user" =>
        {
            Hide::Always
        }
        ("user", "info") if earlier.iter().any(|it| it == "auth") => Hide::Always,
        (_, "url") if earlier.iter().any(|it| it == "slack") => Hide::Always,
        (_, "key") if is_in(KEY_KINDS, before) => Hide::Always,
        _ => match singular.strip_suffix("key") {
            Some(kind) if is_in(KEY_KINDS, kind) => Hide::Always,
            Some(_) => Hide::IfRandom,
            None if word.ends_with("salt")
                || word.starts_with("password")
                || is_in("encrypt webhook auths", word) =>
            {
                Hide::IfRandom
            }
            None if word == "hash" && earlier.is_empty() || (before, word) == ("header", "value") => {
                Hide::IfRandom
            }
            None => Hide::Never,
        },
    }
}

/// When to hide the value of a setting, a flag, a header or an environment variable with this name.
pub(super) fn judge(name: &str) -> Hide {
    let (domain, name) = name.rsplit_once('/').unwrap_or(("", name));
    let (words, is_variable) = (words(name), !name.contains(|c: char| c.is_ascii_lowercase()));
    // A variable's name says less than a setting's, so more of them count.
    let is_pointer = words.last().is_some_and(|word| is_in(POINTERS, word));
    if is_variable && !is_pointer && (name.ends_with("_PASS") || name.contains("WEBHOOK")) {
        return Hide::Always;
    }
    let Some((end, hide)) =
        (1..=words.len()).rev().map(|end| (end, of_last_word(&words[..end]))).find(|it| it.1 != Hide::Never)
    else {
        return Hide::Never;
    };
    let (word, rest) = (words[end - 1].as_str(), &words[end..]);
    if rest.iter().any(|word| is_in(SETTINGS, word) || is_in(POINTERS, word)) {
        return if is_pointer || hide == Hide::IfRandom { Hide::Never } else { Hide::IfRandom };
    }
    if domain.ends_with("ingress.kubernetes.io") && word == "secret" {
        return Hide::IfRandom;
    }
    let is_qualified = rest.iter().all(|word| is_in(QUALIFIERS, word));
    match hide {
        _ if is_variable && is_qualified && (hide == Hide::Always || words.len() > 1 && word != "secret") => {
            Hide::Always
        }
        _ if is_qualified => hide,
        Hide::Always if word == "key" && rest == ["id"] => Hide::Always,
        Hide::Always if word.contains("passw") => Hide::Always,
        Hide::Always
            if is_variable
                && !is_in("auth pass cookie pin", word)
                && !rest.iter().any(|it| is_in(PLACES, it)) =>
        {
            Hide::Always
        }
        Hide::Always if word != "pass" => Hide::IfRandom,
        _ => Hide::Never,
    }
}

/// What a field with this name inherits from a group whose values are hidden as `group` says.
fn inherited(group: Hide, name: &str) -> Hide {
    if group == Hide::Never {
        return group;
    }
    match words(name).last() {
        Some(word) if is_in(POINTERS, word) => Hide::Never,
        Some(word) if is_in(SETTINGS, word) => Hide::IfRandom,
        // Beside a Secret's name, a key says which of its values is meant.
        Some(word) if is_in("key keys items id", word) => Hide::IfRandom,
        _ => group,
    }
}

/// When to hide the value of a field of such a group.
pub(super) fn judge_within(group: Hide, name: &str) -> Hide {
    match judge(name) {
        // Such as `existingSecret`, which stays a reference wherever it stands.
        Hide::IfRandom if name.ends_with("Secret") => Hide::IfRandom,
        own => own.max(inherited(group, name)),
    }
}

/// When to hide the values in a map or a block within such a group. Under `auth`, most are settings.
pub(super) fn judge_group_within(group: Hide, name: &str) -> Hide {
    let own = match (judge(name), words(name).last()) {
        (Hide::Always, Some(word)) if is_in("auth authorization cookie", word) => Hide::IfRandom,
        (Hide::Never, Some(word)) if word == "data" && name.starts_with("secure") => Hide::Always,
        (own, _) => own,
    };
    // `secrets.database.main` is no reference, although a field `database` would be.
    let is_reference = name.ends_with("Ref") || name.ends_with("From") || name == "items";
    own.max(if is_reference { Hide::Never } else { group })
}

/// Whether the name says "password", which is hardly ever followed by prose or a port.
pub(super) fn is_password(name: &str) -> bool {
    words(name).iter().any(|word| word.contains("pass") || word.contains("pw"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_judged_by_its_words() {
        let cases = [
            (
                Hide::Always,
                "db_password_prod dbPassword2 X-Api-Key SECRET_SAUCE STRIPE_KEY PROXY_PASS SLACK_WEBHOOK_ALERTS rootpw client-key-data password.txt",
            ),
            (Hide::IfRandom, "key existingSecret passwordKey token_github secret_id API_TOKEN_BACKEND"),
            (
                Hide::Never,
                "secretName password_file TOKEN_TTL proxy_pass tokenizer kmsKeyId pod-template-hash",
            ),
        ];
        for (expected, names) in cases {
            names.split(' ').for_each(|name| assert_eq!(judge(name), expected, "{name}"));
        }
    }
}
