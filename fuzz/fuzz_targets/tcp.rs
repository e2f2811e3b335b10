//! The bytes of a TCP connection. The checks are in `inside/tcp.rs`.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| nearwire::fuzzing::tcp(bytes));
