//! The process's mappings, as `/proc` lists them.

use std::{
    fs::File,
    io::{self, BufRead, BufReader},
    ops::Range,
};

/// The kernel formats only as many lines as are read.
const READ_SIZE: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Mapping {
    pub(super) addresses: Range<usize>,
    /// It is private, anonymous and writable. A file's pages, or shared ones, can be cut off from
    /// outside with no event. Pages that cannot be pinned for writing may be copied on a later write.
    pub(super) is_cacheable: bool,
}

/// The mappings that hold any of `pages`, in order.
pub(super) fn overlapping(pages: &Range<usize>) -> io::Result<Vec<Mapping>> {
    // `/proc/self` has no mappings once the main thread has exited.
    let file = File::open("/proc/thread-self/maps")?;
    let mut found = Vec::new();
    // A file's name need not be UTF-8.
    for line in BufReader::with_capacity(READ_SIZE, file).split(b'\n') {
        let mapping = parse(&String::from_utf8_lossy(&line?)).ok_or(io::ErrorKind::InvalidData)?;
        let is_last = mapping.addresses.end >= pages.end;
        found.extend(super::overlap(&mapping.addresses, pages).then_some(mapping));
        if is_last {
            break;
        }
    }
    Ok(found)
}

/// A line has addresses, permissions, an offset, a device, an inode, and perhaps a name.
fn parse(line: &str) -> Option<Mapping> {
    let mut fields = line.split(' ');
    let (start, end) = fields.next()?.split_once('-')?;
    let address = |hex| usize::from_str_radix(hex, 16).ok();
    let is_cacheable = matches!(
        (fields.next()?.as_bytes(), fields.nth(1)?, fields.next()?),
        ([b'r', b'w', _, b'p'], "00:00", "0")
    );
    Some(Mapping { addresses: address(start)?..address(end)?, is_cacheable })
}
