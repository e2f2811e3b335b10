//! The contents of fresh messages. Words form an arithmetic sequence, which the compiler
//! vectorises, so that writing and checking cost what the memory costs.

use multiversion::multiversion;

// Odd, so that even the lowest byte repeats only after 256 steps.
const MESSAGE_STEP: u64 = 0x9e37_79b9_7f4a_7c15;
const WORD_STEP: u64 = 0xd1b5_4a32_d192_ed03;

fn first_word(message: u64) -> u64 {
    message.wrapping_add(1).wrapping_mul(MESSAGE_STEP)
}

#[multiversion(targets("x86_64+avx2"))]
pub fn fill(message: u64, bytes: &mut [u8]) {
    let (words, tail) = bytes.as_chunks_mut();
    let mut next = first_word(message);
    for word in words {
        *word = next.to_le_bytes();
        next = next.wrapping_add(WORD_STEP);
    }
    for (byte, value) in tail.iter_mut().zip(next.to_le_bytes()) {
        *byte = value;
    }
}

/// The offset of the first wrong byte, and what it should be.
pub fn mismatch(message: u64, bytes: &[u8]) -> Option<(usize, u8)> {
    if matches(message, bytes) {
        return None;
    }
    let word = |index: u64| first_word(message).wrapping_add(index.wrapping_mul(WORD_STEP));
    let expected = (0..).flat_map(|index| word(index).to_le_bytes());
    expected.take(bytes.len()).enumerate().find(|&(offset, byte)| bytes[offset] != byte)
}

/// Has no early exit, which would stop the loop from being vectorised.
#[multiversion(targets("x86_64+avx2"))]
fn matches(message: u64, bytes: &[u8]) -> bool {
    let (words, tail) = bytes.as_chunks();
    let (mut next, mut wrong_bits) = (first_word(message), 0);
    for word in words {
        wrong_bits |= u64::from_le_bytes(*word) ^ next;
        next = next.wrapping_add(WORD_STEP);
    }
    wrong_bits == 0 && tail.iter().zip(next.to_le_bytes()).all(|(&byte, value)| byte == value)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filled(message: u64, size: usize) -> Vec<u8> {
        let mut bytes = vec![0; size];
        fill(message, &mut bytes);
        bytes
    }

    #[test]
    fn any_flipped_byte_is_found() {
        for size in 0..300 {
            let mut bytes = filled(7, size);
            assert_eq!(mismatch(7, &bytes), None);
            for offset in 0..size {
                let right = bytes[offset];
                bytes[offset] ^= 0x80;
                assert_eq!(mismatch(7, &bytes), Some((offset, right)));
                bytes[offset] = right;
            }
        }
    }

    #[test]
    fn a_stale_message_is_wrong_even_in_one_byte() {
        assert!((1..256).all(|later| mismatch(later, &filled(0, 1)).is_some()));
    }

    #[test]
    fn swapped_pages_are_wrong() {
        let mut bytes = filled(0, 8192);
        bytes.rotate_left(4096);
        assert!(mismatch(0, &bytes).is_some());
    }
}
