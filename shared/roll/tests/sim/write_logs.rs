//! Pins what the first random rolls do, so that a refactoring can show that it changed nothing.
//!
//! A roll's log has each plan, each write with its time, and each event. `write_logs.txt` holds the
//! length and a checksum of each log. After a deliberate change of behaviour, regenerate it with
//! `UPDATE_GOLDEN=1`. To see what changed, set `SIM_LOGS` to a folder before and after, and compare.

use std::{cell::RefCell, fmt::Write, fs, path::Path};

use crate::{cloud::CloudKind, random, world::Ms};

/// How many rolls are pinned.
const PINNED_ROLLS: u64 = 300;

thread_local! {
    /// The log of the roll that this thread is running.
    static LOG: RefCell<String> = const { RefCell::new(String::new()) };
}

pub fn log(at: Ms, run: usize, what: impl std::fmt::Display) {
    LOG.with_borrow_mut(|log| writeln!(log, "{at} run {run} {what}").unwrap());
}

/// Empties this thread's log and returns it. With `SIM_LOGS`, it is also saved.
pub fn take(seed: u64) -> String {
    let log = LOG.take();
    if let Some(folder) = std::env::var_os("SIM_LOGS") {
        fs::create_dir_all(&folder).unwrap();
        fs::write(Path::new(&folder).join(format!("{seed}.log")), &log).unwrap();
    }
    log
}

/// FNV-1a, which unlike the standard library's hash is the same in every release of Rust.
fn checksum(text: &str) -> u64 {
    text.bytes()
        .fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

#[test]
fn the_first_random_rolls_write_what_they_always_did() {
    let mut actual = String::new();
    for seed in 0..PINNED_ROLLS {
        let log = random::try_roll(random::roll(CloudKind::Detaches, seed), seed).unwrap().log;
        writeln!(actual, "seed {seed}: {} lines, {:016x}", log.lines().count(), checksum(&log)).unwrap();
    }
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/sim/write_logs.txt");
    if std::env::var_os("UPDATE_GOLDEN").is_some() {
        fs::write(&path, &actual).unwrap();
    }
    let expected = fs::read_to_string(path).unwrap();
    let changed: Vec<_> = actual.lines().filter(|line| !expected.lines().any(|it| it == *line)).collect();
    assert!(changed.is_empty(), "these rolls differ from write_logs.txt: {changed:#?}");
}
