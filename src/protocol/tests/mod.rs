//! Three protocols joined by lanes in memory: examples by topic, and properties against a model.

mod cancel;
mod credits;
mod frames;
mod harness;
mod in_lane;
mod loans;
mod loss;
mod matching;
mod model;
mod properties;
mod receipts;
mod self_sends;
mod transfer;
mod violations;

use harness::*;

use super::{
    wire::{Control, Header, Invitation, Violation},
    *,
};
