//! Guesses what a mistyped word was meant to be.

/// Whether `typed` is at most `edits` slips of a finger from `valid`.
pub(super) fn within(typed: &str, valid: &str, edits: usize) -> bool {
    typed.len().abs_diff(valid.len()) <= edits && strsim::osa_distance(typed, valid) <= edits
}

/// Whether `typed` looks like `valid` misspelt, cut short or drawn out.
pub(super) fn is_close(typed: &str, valid: &str) -> bool {
    within(typed, valid, valid.len() / 3)
        || typed.starts_with(valid)
        || (typed.len() >= 3 && valid.starts_with(typed))
}

/// The word of `valid` that is most like `typed`, however little.
pub(super) fn nearest<'a>(typed: &str, valid: impl IntoIterator<Item = &'a str>) -> &'a str {
    let distance = |word: &&str| (!is_close(typed, word), strsim::osa_distance(typed, word));
    valid.into_iter().min_by_key(distance).unwrap_or_default()
}
