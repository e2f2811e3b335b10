//! A lane whose memory a peer corrupts. The checks are in `inside/ring.rs`.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| nearwire::fuzzing::ring(bytes));
