//! The names that an earlier release used.

#![allow(missing_docs)]

use std::time::Duration;

use crate::{Fleet, Lab, Recorder};

impl Lab {
    #[deprecated = "use `Lab::TIMEOUT`"]
    pub const PATIENCE: Duration = Self::TIMEOUT;
}

impl Fleet {
    #[deprecated = "use `block_from_joining`"]
    pub fn bar_instance(&self, id: &str, barred: bool) {
        self.block_from_joining(id, barred);
    }

    #[deprecated = "use `block_group_from_joining`"]
    pub fn bar_group(&self, group: &str, barred: bool) {
        self.block_group_from_joining(group, barred);
    }
}

impl Recorder {
    #[deprecated = "use `assert_no_violations`"]
    #[track_caller]
    pub fn assert_no_harm(&self) {
        self.assert_no_violations();
    }
}
