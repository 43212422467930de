//! URLs as they are shown in reports, logs and traces.

/// `url` without its user and password. Other text is returned as it is.
///
/// Everything up to the last `@` goes, because people write passwords with a `/` or an `@` unescaped.
pub fn without_credentials(url: &str) -> String {
    let Some((scheme, rest)) = url.split_once("://") else { return url.to_owned() };
    let from_host = rest.rsplit_once('@').map_or(rest, |(_, from_host)| from_host);
    format!("{scheme}://{from_host}")
}

/// `text` with [`without_credentials`] applied to each word.
pub fn text_without_credentials(text: &str) -> String {
    text.split_inclusive(' ').map(without_credentials).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn urls_lose_their_credentials_and_nothing_else() {
        let text = "me@home: https://me:p@s/s@api:443/a?b by http://me@proxy, not s3://state or a@b";
        let clean = "me@home: https://api:443/a?b by http://proxy, not s3://state or a@b";
        assert_eq!(super::text_without_credentials(text), clean);
    }
}
