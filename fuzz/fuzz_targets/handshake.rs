//! Addresses and handshake messages. The checks are in `inside/handshake.rs`.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| nearwire::fuzzing::handshake(bytes));
