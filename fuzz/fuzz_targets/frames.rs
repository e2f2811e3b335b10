//! Frame decoding. The checks are in `inside/frames.rs`.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| nearwire::fuzzing::frames(bytes));
