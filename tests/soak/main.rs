//! Sixteen processes talk, each with every other, while some are killed, stopped and restarted.
//!
//! It lasts `SOAK_SECONDS`, or five. Some ranks have only TCP. In the guest every lane is a queue pair, and rails flap.
//! `SOAK_SEED` chooses the blows, but not how they fall among the messages.
#![allow(unsafe_code)]

#[path = "../common/mod.rs"]
mod common;
mod conversation;
mod rank;
mod roster;
mod supervisor;

const RANKS: usize = 16;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.trim().parse().expect(name))
}

#[test]
fn soak() {
    match std::env::var_os(supervisor::LIFE) {
        Some(_) => rank::live(setting(supervisor::LIFE, 0) as usize),
        None => supervisor::run(setting("SOAK_SECONDS", 5), setting("SOAK_SEED", 1)),
    }
}
