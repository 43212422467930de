//! Records commands with their output, and compares the record with a golden file.

use std::{env, fmt::Write, fs, path::Path, process::Command};

use regex::Regex;
use similar::TextDiff;

use crate::plugin::{Ended, Launch};

/// What differs between any two runs, as patterns with their replacements.
const ALWAYS_MASKED: [(&str, &str); 10] = [
    (r"127\.0\.0\.1:\d+", "127.0.0.1:<PORT>"),
    (r"os error \d+", "os error <NUMBER>"),
    // The times that tests choose are before 2025 or after 2099, and stay.
    (r"20(2[5-9]|[3-9]\d)-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?Z", "<TIME>"),
    (r#""seconds":[\d.e-]+"#, r#""seconds":<SECONDS>"#),
    (r"up for \w+ without joining", "up for <AGE> without joining"),
    (r"\trunning\t1d\w*\t", "\trunning\t<AGE>\t"),
    // The width of an age decides how many tabs follow it.
    (r"\b\d\w+ ago(\t?)\t*", "<AGE> ago$1"),
    (r"leader\t\d+\t+[\d.]+ [KM]iB\t+[\d.]+ [KM]iB\t+", "leader\t<LAG>\t<SIZE>\t<SIZE>\t"),
    (r#"((?:raftLag|dbBytes|dbBytesInUse)"?: ?)\d+"#, "$1<NUMBER>"),
    (r"SIZE\t+IN USE\t+", "SIZE\tIN USE\t"),
];

/// Commands with their exit codes and output, in the order in which they ran.
pub struct Transcript {
    text: String,
    masks: Vec<(Regex, String)>,
}

impl Transcript {
    pub fn new() -> Self {
        let mut transcript = Self { text: String::new(), masks: Vec::new() };
        for (pattern, replacement) in ALWAYS_MASKED {
            transcript.mask(pattern, replacement);
        }
        transcript
    }

    /// Replaces each match of `pattern` before the comparison. Use it only for what varies between runs.
    pub fn mask(&mut self, pattern: &str, replacement: &str) {
        self.masks.push((Regex::new(pattern).unwrap(), replacement.to_owned()));
    }

    pub fn mask_path(&mut self, path: &Path, replacement: &str) {
        self.mask(&regex::escape(path.to_str().unwrap()), replacement);
    }

    /// Says what the next commands show.
    pub fn heading(&mut self, title: &str) {
        writeln!(self.text, "######## {title}\n").unwrap();
    }

    /// Runs a command to its end, and records it.
    pub fn run(&mut self, command: Command) -> Ended {
        let args: Vec<_> = command.get_args().map(|word| word.to_str().unwrap()).collect();
        writeln!(self.text, "$ {}", args.join(" ")).unwrap();
        let ended = command.run();
        for (name, text) in [("stdout", &ended.stdout), ("stderr", &ended.stderr)] {
            if !text.is_empty() {
                write!(self.text, "--- {name}\n{text}").unwrap();
            }
        }
        writeln!(self.text, "--- exit {}\n", ended.code.expect("no signal kills it")).unwrap();
        ended
    }

    /// Runs a command once with each of these values of `-o`.
    pub fn run_formats(&mut self, formats: &[&str], command: impl Fn() -> Command) {
        for format in formats {
            let mut command = command();
            command.args(["-o", format]);
            self.run(command);
        }
    }

    /// Records a file that a command wrote.
    pub fn file(&mut self, folder: &Path, name: &str) {
        writeln!(self.text, "--- file {name}\n{}", fs::read_to_string(folder.join(name)).unwrap()).unwrap();
    }

    /// Fails with a diff unless the record equals `expected/<name>.txt`.
    #[track_caller]
    pub fn assert_matches(self, name: &str) {
        let mut actual = self.text;
        for (pattern, replacement) in &self.masks {
            actual = pattern.replace_all(&actual, replacement).into_owned();
        }
        let path =
            Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/e2e/golden/expected/{name}.txt"));
        if env::var_os("UPDATE_GOLDEN").is_some() {
            fs::write(&path, &actual).unwrap();
        }
        let expected = fs::read_to_string(&path).unwrap();
        assert!(
            actual == expected,
            "the output differs from {}:\n{}",
            path.display(),
            TextDiff::from_lines(&expected, &actual).unified_diff().header("expected", "actual")
        );
    }
}
