//! The tests and flags of `ucx_perftest` that have no meaning here, and what to say about each.

use anyhow::Result;
use clap::{Arg, ArgAction};

/// The command is well formed, but this test cannot run here. The rest of its batch can.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct CannotRun(pub String);

pub fn cannot_run<T>(why: impl Into<String>) -> Result<T> {
    Err(CannotRun(why.into()).into())
}

/// Each transport-level test, and the protocol-level test that does the same.
pub const TRANSPORT_TESTS: [(&str, &str); 11] = [
    ("am_lat", "ucp_am_lat"),
    ("am_bw", "ucp_am_bw"),
    ("put_lat", "ucp_put_lat"),
    ("put_bw", "ucp_put_bw"),
    ("get", "ucp_get"),
    ("get_bw", "ucp_get -O 32"),
    ("add_lat", "ucp_fadd"),
    ("add_mr", "ucp_add"),
    ("fadd", "ucp_fadd"),
    ("swap", "ucp_swap"),
    ("cswap", "ucp_cswap"),
];

const ROUTED: &str = "routes are chosen by measurement, and NEARWIRE_MOVERS restricts them";
const REGISTERED: &str = "buffers need no registering; see --buffers";
const DAEMON: &str = "there is no daemon to offload to";

/// The letter, whether it takes a value, and why. The test measures what was asked for all the same.
const IGNORED: [(&str, ArgAction, &str); 10] = [
    ("d", ArgAction::Set, ROUTED),
    ("x", ArgAction::Set, ROUTED),
    ("W", ArgAction::Set, "flow control is built in, and -O sets the window"),
    ("A", ArgAction::Set, "there is no progress thread or signal"),
    ("B", ArgAction::SetTrue, REGISTERED),
    ("z", ArgAction::SetTrue, REGISTERED),
    ("q", ArgAction::SetTrue, "errors are always printed, on stderr"),
    ("X", ArgAction::SetTrue, "NEARWIRE_STATS=1 prints routes and movers"),
    ("F", ArgAction::Set, "a kernel's puts have no requests to track"),
    ("Y", ArgAction::Set, "all GPU threads share one queue"),
];

/// The letter, the long name, and why. Each takes a value, and would change the test.
const REFUSED: [(&str, Option<&str>, &str); 3] = [
    ("K", None, "set-up is over TCP, so name the server's host"),
    ("g", Some("daemon-local"), DAEMON),
    ("G", Some("daemon-remote"), DAEMON),
];

/// They are parsed, so that they can be explained, but `--help` leaves them out.
pub fn arguments() -> impl Iterator<Item = Arg> {
    let hidden = |letter: &'static str| Arg::new(letter).short(letter.chars().next()).hide(true);
    let ignored = IGNORED.map(|(letter, action, _)| hidden(letter).action(action));
    ignored.into_iter().chain(REFUSED.map(|(letter, long, _)| hidden(letter).long(long)))
}

/// Refuses the flags that would change the test, and returns a warning for each of the others.
pub fn review(flags: &[String]) -> Result<Vec<String>> {
    let given = |letter| flags.iter().any(|flag| flag.starts_with(&format!("-{letter}")));
    if let Some((letter, _, why)) = REFUSED.iter().find(|flag| given(flag.0)) {
        return cannot_run(format!("-{letter} has no meaning here: {why}"));
    }
    let ignored = IGNORED.iter().filter(|flag| given(flag.0));
    Ok(ignored.map(|(letter, _, why)| format!("-{letter} is ignored: {why}")).collect())
}
