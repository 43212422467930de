use serde::de::IgnoredAny;
use serde_json::json;

use super::*;

fn problem(text: &str) -> String {
    documents(text.as_bytes()).unwrap_err().to_string()
}

/// Both ways to read a file must refuse `text` with a message that names `limit`.
#[track_caller]
fn assert_refused(text: &str, limit: &str) {
    let bytes = text.as_bytes();
    for error in [documents(bytes).unwrap_err(), parse::<IgnoredAny>(bytes).unwrap_err()] {
        assert!(error.is_refused_by_limits() && error.to_string().contains(limit), "{error}");
    }
}

#[test]
fn words_that_go_reads_as_booleans_are_quoted() {
    let text = to_string(&json!({"b": ["no", "True", "nope"], "a": "on"})).unwrap();
    assert_eq!(text, "a: \"on\"\nb:\n- \"no\"\n- 'True'\n- nope\n");
}

#[test]
fn fractions_keep_their_text_through_aliases_and_merges() {
    let text = "a: &a {v: 1.30, n: 3}\nb: {<<: *a, n: 4}\n---\n---\n[2.10]";
    let first = json!({"a": {"v": "1.30", "n": 3}, "b": {"v": "1.30", "n": 4}});
    assert_eq!(documents(text.as_bytes()).unwrap(), [first, Value::Null, json!(["2.10"])]);
}

#[test]
fn a_syntax_error_and_a_missing_separator_are_reported() {
    let unclosed = "did not find expected node content at line 3 column 1, while parsing a flow node";
    assert_eq!(problem("a: 1\nb: [\n"), unclosed);
    assert!(problem("kind: A\nkind: B\n").contains("--- missing"));
}

#[test]
fn a_syntax_error_in_a_long_file_is_not_taken_for_a_limit() {
    let filler = "é: 1\n".repeat(5000);
    let error = documents(format!("{filler}a: b: c\n{filler}").as_bytes()).unwrap_err();
    assert_eq!(error.to_string(), "mapping values are not allowed in this context at line 5001 column 5");
    assert!(!error.is_refused_by_limits());
}

#[test]
fn a_no_break_space_that_causes_a_syntax_error_is_named() {
    let message = problem("a:\u{a0}1\nb: 2\n");
    assert!(message.ends_with("; line 1 has a no-break space in place of a space"), "{message}");
    assert!(!problem("a: 1\u{a0}GB\nb: c: d\n").contains("no-break"));
}

#[test]
fn a_slip_is_named_with_its_line() {
    for (text, slip) in [
        ("a:\n\tb: 1\n", "line 2 is indented with a tab"),
        ("a:\n  b: 1\n\tc: 2\n", "line 3 is indented with a tab"),
        ("```yaml\na: 1\n```\n", "line 1 is a Markdown fence"),
        ("My spec\n```\na: 1\n```\n", "line 2 is a Markdown fence"),
        ("a: 1\n<<<<<<< HEAD\nb: 1\n=======\nb: 2\n>>>>>>> new\n", "line 2 starts a merge conflict"),
        ("a: 1\nb: {{ .name }}\n", "line 2 is part of a template"),
        ("a: 1\n{{ range .zones }}\nb: 2\n{{ end }}\n", "line 2 is part of a template"),
    ] {
        assert!(problem(text).contains(slip), "{text}: {}", problem(text));
    }
}

#[test]
fn a_script_is_not_blamed_for_an_error_further_down() {
    let message = problem("a: |\n  x\n  \ty: {{ z }}\n  ```\nb: 1\nc: d: e\n");
    assert_eq!(message, "mapping values are not allowed in this context at line 6 column 5");
}

#[test]
fn a_no_break_space_that_causes_a_type_error_is_named() {
    type Nested = std::collections::BTreeMap<String, std::collections::BTreeMap<String, u8>>;
    let message = parse::<Nested>("a:\n  b:\u{a0}1\n".as_bytes()).unwrap_err().to_string();
    assert!(message.ends_with("; line 2 has a no-break space in place of a space"), "{message}");
}

#[test]
fn bytes_that_are_not_text_are_refused() {
    let problem = |bytes| decode(bytes).unwrap_err().to_string();
    assert_eq!(problem(b"a: 1\nb: \xe9\n"), "line 2 is not valid UTF-8; save the file as UTF-8");
    assert_eq!(problem(b"\xff\xfea\0b"), "it is not valid UTF-16");
}

#[test]
fn nesting_is_accepted_up_to_the_limit_and_no_further() {
    let flow = |depth| format!("{}{}", "[".repeat(depth), "]".repeat(depth));
    let block = |depth| format!("{}x", "- ".repeat(depth));
    assert!(documents(flow(64).as_bytes()).is_ok() && documents(block(64).as_bytes()).is_ok());
    for text in [flow(65), block(65), flow(60_000), block(60_000), "{a: ".repeat(60_000)] {
        assert_refused(&text, "nested deeper than the limit of 64 at line 1");
    }
}

#[test]
fn brackets_in_strings_and_comments_neither_count_nor_hide_others() {
    assert!(documents(format!("a: '{0}' # {0}", "[".repeat(60_000)).as_bytes()).is_ok());
    assert_refused(&"[\"]\",".repeat(60_000), "limit of 64");
    assert_refused(&"[ # ]\n".repeat(60_000), "limit of 64");
    assert_refused(&format!("# note\u{2028}{}", "[".repeat(60_000)), "limit of 64");
}

#[test]
fn nesting_through_aliases_counts() {
    let chain: String = (0..70).map(|n| format!("- &a{} [*a{n}]\n", n + 1)).collect();
    assert_refused(&format!("- &a0 x\n{chain}"), "limit of 64");
    assert_refused("&a [*a]", "limit of 64");
}

#[test]
fn aliases_and_merges_cannot_multiply_a_file() {
    for (open, close) in [("[", "]"), ("{<<: [", "]}")] {
        let level = |n| format!("- &a{} {open}{}{close}\n", n + 1, format!("*a{n},").repeat(9));
        let bomb = format!("- &a0 {{k: v}}\n{}", (0..9).map(level).collect::<String>());
        assert_refused(&bomb, "limit of 100 times its size");
    }
    let long_string = format!("a: &a {}\nb: [{}]", "x".repeat(1 << 20), "*a,".repeat(40));
    assert_refused(&long_string, "limit of 32 MiB of text");
    let long_list = format!("a: &a [{}]\nb: [{}]", "x,".repeat(10_000), "*a,".repeat(100));
    assert_refused(&long_list, "limit of 1000000 keys and values");
}

#[test]
fn size_documents_and_anchors_are_limited() {
    assert_refused(&" ".repeat(MAX_BYTES + 1), "limit of 16 MiB");
    assert_refused(&"---\n".repeat(50_001), "limit of 50000 documents");
    assert_refused(&"- &a x\n".repeat(10_001), "limit of 10000 anchors");
}

#[test]
fn the_check_accepts_what_the_parser_accepts() {
    let many_merges = format!("- &a {{k: v}}\n{}", "- {<<: *a}\n".repeat(11_000));
    let many_comments = format!("a:\n{}  - b\n", "# note\n".repeat(100));
    let texts = [
        "",
        "a: 1\na: 2\n",
        "a: .inf\nb: 1e999\nc: 0o17\nd: 010\ne: 99999999999999999999999999999999999999999\n",
        "a: !!binary /w==\nb: !!str 1\n",
        "a: [\n1,\n2\n]\nb: \"x\ny\"\n",
        "a:\t1\t# tabs\n",
        "%YAML 1.1\n---\na: 1\n...\n",
        "a: 1\n---\n\u{feff}b: 2\n",
        "~: 1\n2: 3\n",
        &many_merges,
        &many_comments,
    ];
    for text in texts {
        assert!(documents(text.as_bytes()).is_ok(), "{text:.80}: {}", problem(text));
    }
}

#[test]
fn text_that_only_the_parser_can_read_is_refused_since_the_rest_is_unchecked() {
    let text = format!("a: 'x'#note\nb: {}", "[".repeat(60_000));
    assert_refused(&text, "comments must be separated from other tokens by whitespace at line 1");
}
