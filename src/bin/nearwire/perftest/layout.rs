//! `-s`, `-D` and `-i`: a message's parts, and where they lie.

use std::{ops::Range, str::FromStr};

use anyhow::{Context as _, Error, Result, bail, ensure};

use super::{foreign::cannot_run, params::Lists};

const MOST_PARTS: usize = 1 << 16;

/// The length of each part. Their sum fits in a `usize`.
#[derive(Clone, Debug)]
pub struct Sizes(Vec<usize>);

impl Sizes {
    pub fn total(&self) -> usize {
        self.0.iter().sum()
    }

    pub fn ranges(&self, stride: usize) -> Result<Vec<Range<usize>>> {
        if let Some(len) = self.0.iter().find(|&&len| stride != 0 && len > stride) {
            return cannot_run(format!("-i {stride} is less than a part of {len} bytes; raise it"));
        }
        if stride.checked_mul(self.0.len()).is_none() {
            return cannot_run(format!("-i {stride} is beyond any memory; lower it"));
        }
        let mut next = 0;
        let place = |&len: &usize| {
            let start = next;
            next += len.max(stride);
            start..start + len
        };
        Ok(self.0.iter().map(place).collect())
    }
}

impl FromStr for Sizes {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let sizes = match text.split_once(':') {
            Some((size, count)) => {
                let count = count.trim().parse().context("write SIZE:COUNT, as in 1024:32")?;
                ensure!((1..=MOST_PARTS).contains(&count), "there must be 1 to {MOST_PARTS} parts");
                vec![nearwire::parse_size(size)?; count]
            }
            None => text.split(',').map(size_in_list).collect::<Result<_>>()?,
        };
        let total = sizes.iter().try_fold(0, |total: usize, &size| total.checked_add(size));
        total.context("the parts add up to more than any memory")?;
        Ok(Self(sizes))
    }
}

fn size_in_list(text: &str) -> Result<usize> {
    // 1,000 or 65,036 is more likely one number than two parts.
    let grouped = text.len() == 3 && text.starts_with('0') && text.parse::<u8>().is_ok();
    ensure!(!grouped, "commas separate parts; write a size without them");
    Ok(nearwire::parse_size(text)?)
}

/// Whether each side's buffer is a list.
#[derive(Clone, Debug, Default)]
pub struct Layouts {
    send: bool,
    recv: bool,
    /// One of the layouts of UCX's transport layer.
    foreign: Option<String>,
}

impl Layouts {
    pub fn lists(&self, sizes: &Sizes, stride: usize) -> Result<Option<Lists>> {
        let whole = Sizes(vec![sizes.total()]);
        let side = |list| if list { sizes.ranges(stride) } else { whole.ranges(0) };
        let lists = [side(self.send)?, side(self.recv)?];
        Ok((self.send || self.recv).then_some(lists))
    }

    pub fn warning(&self) -> Option<String> {
        let name = self.foreign.as_ref()?;
        Some(format!("-D {name} is ignored: how a message travels is chosen by measurement"))
    }
}

impl FromStr for Layouts {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim().to_ascii_lowercase();
        if matches!(&*text, "short" | "shortiov" | "bcopy" | "zcopy") {
            return Ok(Self { foreign: Some(text), ..Self::default() });
        }
        let is_list = |name: &str| match name.trim() {
            "contig" => Ok(false),
            "iov" => Ok(true),
            _ => bail!("each side is contig or iov"),
        };
        let (send, recv) = text.split_once(',').unwrap_or((&text, "contig"));
        Ok(Self { send: is_list(send)?, recv: is_list(recv)?, foreign: None })
    }
}
