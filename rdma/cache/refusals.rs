//! Mappings that could not be cached lately. It saves reading `/proc` for each of their messages.

use std::{collections::VecDeque, ops::Range};

const MOST_MAPPINGS: usize = 16;
/// Nothing reports when such a mapping is replaced, so each is looked at again after this many uses.
pub(super) const USES: u32 = 256;

#[derive(Debug, Default)]
pub(super) struct Refusals(VecDeque<(Range<usize>, u32)>);

impl Refusals {
    pub(super) fn add(&mut self, mapping: Range<usize>) {
        self.0.truncate(MOST_MAPPINGS - 1);
        self.0.push_front((mapping, USES));
    }

    /// Whether any of these pages were refused. That counts as a use.
    pub(super) fn covers(&mut self, pages: &Range<usize>) -> bool {
        self.0.retain(|&(_, uses)| uses != 0);
        let found = self.0.iter_mut().find(|(mapping, _)| super::overlap(mapping, pages));
        found.map(|(_, uses)| *uses -= 1).is_some()
    }
}
