//! Released items that the product no longer uses. Each is re-exported at its released path, and converts
//! to the item that replaces it. They describe only AWS.

#![allow(deprecated, reason = "these items use each other")]

mod decide;
mod run;
#[deprecated(note = "use `Clients` and `Frontend`")]
pub mod world;

pub use self::{
    decide::{Memory, Next, Step, next},
    run::{SurveyError, check_rights, run, survey},
};
