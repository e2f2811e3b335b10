//! Turns the fuzzer's bytes into choices.

/// The bytes that are left. Past their end, every choice is zero.
#[derive(Debug)]
pub struct Input<'a>(pub &'a [u8]);

impl Input<'_> {
    /// Whether any bytes are left.
    pub fn has_more(&self) -> bool {
        !self.0.is_empty()
    }

    /// One byte.
    pub fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    /// A number below `limit`, which is at most 65,536.
    pub fn below(&mut self, limit: usize) -> usize {
        let high = if limit > 256 { self.byte() } else { 0 };
        usize::from(u16::from_be_bytes([high, self.byte()])) % limit
    }

    /// Any word, but most often a small one or one beside a power of two.
    pub fn word(&mut self) -> u64 {
        match self.byte() {
            small @ ..128 => (small % 8).into(),
            128..192 => self.byte().into(),
            192..224 => (1 << self.below(64)) + self.below(3) as u64 - 1,
            224..240 => u64::MAX - self.below(3) as u64,
            240.. => u64::from_le_bytes([(); 8].map(|()| self.byte())),
        }
    }
}
