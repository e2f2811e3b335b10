//! What the stored and transmitted byte formats share.

/// Splits a field from the front of `bytes`.
pub(crate) fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}

/// Joins `parts`, and appends their checksum.
pub(crate) fn checksummed(parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    [&body[..], &crc32fast::hash(&body).to_le_bytes()].concat()
}

/// What lies between `magic` and the checksum, if both are right.
pub(crate) fn verified<'a>(bytes: &'a [u8], magic: &[u8]) -> Option<&'a [u8]> {
    let (body, sum) = bytes.split_last_chunk()?;
    body.strip_prefix(magic).filter(|_| crc32fast::hash(body).to_le_bytes() == *sum)
}

/// `bytes` with each single bit flipped, and cut to each shorter length.
#[cfg(test)]
pub(crate) fn damaged(bytes: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    (0..bytes.len() * 8).flat_map(|bit| {
        let mut garbled = bytes.to_vec();
        garbled[bit / 8] ^= 1 << (bit % 8);
        [garbled, bytes[..bit / 8].to_vec()]
    })
}

/// Gives a text form to a type that has `to_bytes` and `from_bytes`.
macro_rules! as_hex {
    ($type:ident, $error:path, $noun:literal) => {
        /// Hexadecimal, with nothing that a shell or a file would mangle.
        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(&hex::encode(self.to_bytes()))
            }
        }

        /// Takes either letter case, and ignores white space at the ends.
        impl std::str::FromStr for $type {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                let cure = concat!("pass on all the digits that the ", $noun, " printed");
                let not_hex = |error| $error(format!("{error}; {cure}"));
                Self::from_bytes(&hex::decode(text.trim()).map_err(not_hex)?)
            }
        }
    };
}
pub(crate) use as_hex;
