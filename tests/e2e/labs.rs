//! Labs that several modules start.

use kops_lab::Lab;

/// The lab that starts fastest: one control-plane node and one worker in `nodes`, with no controllers.
pub fn small_frozen_lab() -> Lab {
    Lab::builder().workers("nodes", 1).frozen(1).start()
}
