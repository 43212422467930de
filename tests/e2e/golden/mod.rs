//! The exact output of each command, compared with the files in `expected/`.
//!
//! After a deliberate change, run these tests with `UPDATE_GOLDEN=1` and review the diff.

mod dump;
mod errors;
mod etcd;
mod manual;
mod plan;
mod roll;
mod transcript;
mod upgrade;
mod validate;
