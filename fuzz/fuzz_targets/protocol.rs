//! Arbitrary frames into a protocol with live operations. The checks are in `inside/protocol.rs`.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| nearwire::fuzzing::protocol(bytes));
