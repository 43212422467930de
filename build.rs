//! Leaves the unwind tables out of a release's binaries, which saves a tenth of their size.
//!
//! `cargo dist` links without the index of those tables, so nothing could read them. Only a linker script
//! removes them, and Cargo's settings cannot name a file of this package.

#![allow(clippy::print_stdout, reason = "that is how a build script talks to Cargo")]

use std::env;

fn main() {
    println!("cargo::rerun-if-changed=tools/dist/no-unwind-tables.ld");
    if env::var("CARGO_ENCODED_RUSTFLAGS").is_ok_and(|flags| flags.contains("--no-eh-frame-hdr")) {
        println!("cargo::rustc-link-arg-bins=-Ttools/dist/no-unwind-tables.ld");
    }
}
