//! Reads the values of settings as people type them.

use std::{ffi::OsStr, path::PathBuf};

use super::spelling;
use crate::{Error, Mover, Result, log::Log, mover::Movers};

const MAX_EAGER_LIMIT: usize = 1 << 20;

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

fn size(text: &str) -> Result<usize, String> {
    let too_large = || format!("{text:?} is too large");
    match parse_size::Config::new().with_binary().parse_size(text.trim()) {
        Ok(bytes) => bytes.try_into().map_err(|_| too_large()),
        Err(parse_size::Error::PosOverflow) => Err(too_large()),
        Err(_) => Err(format!("{text:?} is not a size")),
    }
}

pub(super) fn eager_limit(value: &OsStr) -> Result<Option<usize>, String> {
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

pub(super) fn mover_list(value: &OsStr) -> Result<Movers, String> {
    let text = value.to_string_lossy();
    let choices = movers().map(|(name, mover)| (name, Some(mover))).chain([("auto", None)]);
    let chosen: Vec<_> = text
        .split(|c: char| c == ',' || c.is_whitespace())
        .filter(|word| !word.is_empty())
        .map(|word| choose(word, choices.clone()))
        .collect::<Result<_, _>>()?;
    if chosen.is_empty() {
        return Err(format!("{text:?} names no mover"));
    }
    Ok(chosen.into_iter().collect::<Option<_>>().unwrap_or(Movers::ALL))
}

pub(super) fn directory(value: &OsStr) -> Result<Option<PathBuf>, String> {
    match value.as_encoded_bytes() {
        b"auto" => Ok(None),
        [b'~', ..] => Err(format!("no shell has expanded {value:?}; write the full path")),
        bytes if bytes.contains(&0) => Err(format!("{value:?} contains a NUL byte")),
        _ => std::path::absolute(value)
            .map(Some)
            .map_err(|cause| format!("cannot resolve {value:?}: {cause}; write the full path")),
    }
}

pub(super) fn level(value: &OsStr) -> Result<Log, String> {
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
) -> Result<T, String> {
    let lower = word.to_lowercase();
    let found = choices.clone().into_iter().find(|(name, _)| *name == lower);
    found.map(|(_, value)| value).ok_or_else(|| {
        let nearest = spelling::nearest(&lower, choices.into_iter().map(|(name, _)| name));
        format!("{word:?} is unknown; the nearest valid value is {nearest}")
    })
}
