//! Payloads in which no eight bytes repeat, so that a lost, stale or misplaced chunk shows.

fn word(seed: u64, index: usize) -> [u8; 8] {
    let unique = (seed << 32).wrapping_add(index as u64 + 1);
    unique.wrapping_add(seed).wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes()
}

pub fn new(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fill(seed, &mut bytes);
    bytes
}

pub fn fill(seed: u64, bytes: &mut [u8]) {
    let (words, tail) = bytes.as_chunks_mut();
    for (index, slot) in words.iter_mut().enumerate() {
        *slot = word(seed, index);
    }
    tail.copy_from_slice(&word(seed, words.len())[..tail.len()]);
}

#[track_caller]
pub fn check(seed: u64, bytes: &[u8]) {
    let (len, (words, tail)) = (bytes.len(), bytes.as_chunks());
    for (index, found) in words.iter().enumerate() {
        assert!(*found == word(seed, index), "message {seed} is wrong at {} of {len}", index * 8);
    }
    assert!(word(seed, words.len()).starts_with(tail), "message {seed} of {len} ends wrongly");
}
