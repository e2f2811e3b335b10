//! Reads the values of settings as people type them.

use std::{ffi::OsStr, net::IpAddr, ops::RangeInclusive, path::PathBuf, time::Duration};

use super::{DeviceName, Lanes, Subnet, spelling};
use crate::{
    error::{Error, Result},
    log::Log,
    mover::{Mover, Movers},
    numa::Placement,
};

/// A value, or what is wrong with its text.
type Parsed<T> = Result<T, String>;

const MAX_EAGER_LIMIT: usize = 1 << 20;
const TIMEOUTS: RangeInclusive<Duration> =
    Duration::from_millis(100)..=Duration::from_secs(30 * 86_400);

const LANES: [&str; 4] = ["shm", "rdma", "tcp", "auto"];

pub(super) const LEVELS: [(&str, Log); 5] = [
    ("off", Log::Off),
    ("error", Log::Error),
    ("warn", Log::Warn),
    ("info", Log::Info),
    ("debug", Log::Debug),
];

/// Reads a number of bytes, such as `4088`, `64k`, `64 KiB` or `1.5M`. Units are powers of 1024.
///
/// # Errors
/// [`Error::Setting`] if `text` is not a size, or is more than a `usize` holds.
pub fn parse_size(text: &str) -> Result<usize> {
    size(text).map_err(|fault| {
        Error::Setting(format!("{fault} (valid: bytes, with k, m or g if you like, as in 64k)"))
    })
}

fn size(text: &str) -> Parsed<usize> {
    let too_large = || format!("{text:?} is too large");
    match parse_size::Config::new().with_binary().parse_size(text.trim()) {
        Ok(bytes) => bytes.try_into().map_err(|_| too_large()),
        Err(parse_size::Error::PosOverflow) => Err(too_large()),
        Err(_) => Err(format!("{text:?} is not a size")),
    }
}

pub(super) fn bytes(value: &OsStr) -> Parsed<usize> {
    size(&value.to_string_lossy())
}

pub(super) fn optional_bytes(value: &OsStr) -> Parsed<Option<usize>> {
    (value != "auto").then(|| bytes(value)).transpose()
}

pub(super) fn eager_limit(value: &OsStr) -> Parsed<Option<usize>> {
    let text = value.to_string_lossy().to_lowercase();
    match size(&text) {
        Ok(bytes @ ..=MAX_EAGER_LIMIT) => Ok(Some(bytes)),
        Ok(_) => Err(format!("{text:?} is too large; the nearest valid value is 1m")),
        Err(_) if text.starts_with(char::is_alphabetic) => choose(&text, [("auto", None)]),
        Err(fault) => Err(fault),
    }
}

pub(super) fn movers() -> impl Iterator<Item = (&'static str, Mover)> + Clone {
    Mover::ALL.iter().map(|&mover| (mover.name(), mover))
}

pub(super) fn mover_list(value: &OsStr) -> Parsed<Movers> {
    let choices = movers().map(|(name, mover)| (name, Some(mover))).chain([("auto", None)]);
    let chosen = list(value, "mover", |word| choose(word, choices.clone()))?;
    Ok(chosen.into_iter().collect::<Option<_>>().unwrap_or(Movers::AUTO))
}

pub(super) fn lanes(value: &OsStr) -> Parsed<Lanes> {
    let chosen = list(value, "lane", |word| choose(word, LANES.map(|name| (name, name))))?;
    let has = |name| chosen.contains(&name) || chosen.contains(&"auto");
    Ok(Lanes { shm: has("shm"), rdma: has("rdma"), tcp: has("tcp") })
}

/// Only the machine can tell whether they exist.
pub(super) fn interfaces(value: &OsStr) -> Parsed<Vec<String>> {
    if value == "auto" { Ok(Vec::new()) } else { list(value, "interface", |word| Ok(word.into())) }
}

pub(super) fn devices(value: &OsStr) -> Parsed<Vec<DeviceName>> {
    if value == "auto" {
        return Ok(Vec::new());
    }
    list(value, "device", |word| {
        let (name, port) = word.split_once(':').map_or((word, None), |(a, b)| (a, Some(b)));
        match port.map(str::parse).transpose() {
            Ok(port) if !name.is_empty() && port != Some(0) => {
                Ok(DeviceName { name: name.to_lowercase(), port })
            }
            _ => Err(format!("{word:?} is not a device, or a device and a port from 1 up")),
        }
    })
}

/// An address with no prefix length stands for itself.
pub(super) fn subnets(value: &OsStr) -> Parsed<Vec<Subnet>> {
    if value == "auto" {
        return Ok(Vec::new());
    }
    let subnet = |word: &str| {
        let (address, prefix) = word.split_once('/').map_or((word, None), |(a, b)| (a, Some(b)));
        let (address, bits) = match address.parse().ok()? {
            IpAddr::V4(address) => (address.to_ipv6_mapped(), 32),
            IpAddr::V6(address) => (address, 128),
        };
        let prefix = prefix.map_or(Some(bits), |it| it.parse().ok()).filter(|&it| it <= bits)?;
        Some(Subnet { address, prefix: 128 - bits + prefix })
    };
    list(value, "subnet", |word| subnet(word).ok_or_else(|| format!("{word:?} is not a subnet")))
}

/// Always hexadecimal, as the tools of InfiniBand print it.
pub(super) fn partition(value: &OsStr) -> Parsed<Option<u16>> {
    let text = value.to_string_lossy().to_lowercase();
    match u16::from_str_radix(text.trim_start_matches("0x"), 16).map(|key| key & 0x7fff) {
        Ok(key @ 1..) => Ok(Some(key)),
        _ if text == "auto" => Ok(None),
        _ => Err(format!("{value:?} is not a partition key")),
    }
}

pub(super) fn switch(value: &OsStr) -> Parsed<bool> {
    let on = ["on", "1", "yes", "y", "true"].map(|word| (word, true));
    let off = ["off", "0", "no", "n", "false"].map(|word| (word, false));
    choose(&value.to_string_lossy(), on.into_iter().chain(off))
}

pub(super) fn timeout(value: &OsStr) -> Parsed<Option<Duration>> {
    let text = value.to_string_lossy().to_lowercase();
    if text == "auto" {
        return Ok(None);
    }
    let unit = if text.ends_with(|c: char| c.is_ascii_digit()) { "s" } else { "" };
    match humantime::parse_duration(&format!("{text}{unit}")) {
        Ok(time) if TIMEOUTS.contains(&time) => Ok(Some(time)),
        Ok(_) => Err(format!("{text:?} is out of range")),
        Err(_) => Err(format!("{text:?} is not a time")),
    }
}

pub(crate) fn placement(value: &OsStr) -> Parsed<Placement> {
    let text = value.to_string_lossy().to_lowercase();
    let node = text.trim_start_matches("node").trim_start_matches([':', '=', ' ']);
    if node.starts_with(char::is_alphabetic) {
        let named = [("receiver", Placement::Receiver), ("sender", Placement::Sender)];
        // The second is numactl's spelling.
        let interleaved = ["interleaved", "interleave"].map(|it| (it, Placement::Interleaved));
        return choose(&text, named.into_iter().chain(interleaved));
    }
    node.parse().map(Placement::Node).map_err(|_| format!("{text:?} is not a NUMA node's number"))
}

pub(super) fn count(value: &OsStr) -> Parsed<Option<usize>> {
    match value.to_string_lossy().parse() {
        Ok(count @ 1..) => Ok(Some(count)),
        _ if value == "auto" => Ok(None),
        _ => Err(format!("{value:?} is not a count")),
    }
}

/// One is for calling a peer, and one for being called.
pub(super) fn queue_pairs(value: &OsStr) -> Parsed<Option<usize>> {
    count(value).and_then(|it| if it == Some(1) { Err("1 is too few".into()) } else { Ok(it) })
}

pub(super) fn optional_byte(value: &OsStr) -> Parsed<Option<u8>> {
    (value != "auto").then(|| number_up_to(value, u8::MAX)).transpose()
}

pub(super) fn service_level(value: &OsStr) -> Parsed<u8> {
    number_up_to(value, 15)
}

fn number_up_to(value: &OsStr, most: u8) -> Parsed<u8> {
    let number = value.to_string_lossy().parse().ok().filter(|&number| number <= most);
    number.ok_or_else(|| format!("{value:?} is not a number up to {most}"))
}

/// Reads each word of a list, which must name at least one `noun`.
fn list<T>(value: &OsStr, noun: &str, read: impl Fn(&str) -> Parsed<T>) -> Parsed<Vec<T>> {
    let text = value.to_string_lossy();
    let words = text.split(|c: char| c == ',' || c.is_whitespace()).filter(|word| !word.is_empty());
    let items = words.map(read).collect::<Parsed<Vec<T>>>()?;
    if items.is_empty() { Err(format!("{text:?} names no {noun}")) } else { Ok(items) }
}

pub(super) fn directory(value: &OsStr) -> Parsed<Option<PathBuf>> {
    match value.as_encoded_bytes() {
        b"auto" => Ok(None),
        [b'~', ..] => Err(format!("no shell has expanded {value:?}; write the full path")),
        bytes if bytes.contains(&0) => Err(format!("{value:?} contains a NUL byte")),
        _ => std::path::absolute(value)
            .map(Some)
            .map_err(|cause| format!("cannot resolve {value:?}: {cause}; write the full path")),
    }
}

pub(super) fn level(value: &OsStr) -> Parsed<Log> {
    // The log itself prints "warning", so people type that too.
    if value.eq_ignore_ascii_case("warning") {
        return Ok(Log::Warn);
    }
    choose(&value.to_string_lossy(), LEVELS)
}

pub(super) fn names<T>(choices: impl IntoIterator<Item = (&'static str, T)>) -> String {
    choices.into_iter().map(|(name, _)| name).collect::<Vec<_>>().join(", ")
}

fn choose<T>(
    word: &str,
    choices: impl IntoIterator<Item = (&'static str, T)> + Clone,
) -> Parsed<T> {
    let lower = word.to_lowercase();
    let found = choices.clone().into_iter().find(|(name, _)| *name == lower);
    found.map(|(_, value)| value).ok_or_else(|| {
        let nearest = spelling::nearest(&lower, choices.into_iter().map(|(name, _)| name));
        format!("{word:?} is unknown; the nearest valid value is {nearest}")
    })
}
