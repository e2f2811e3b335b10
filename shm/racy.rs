//! Accesses to memory that other threads may be using at the same time.
//!
//! In Rust's model a plain copy must not race with anything, and an atomic must not race with one
//! of another width. A window allows both. So its only accesses that are written in Rust are atomics
//! on aligned 8-byte words, and the rest are the assembly here, which the compiler cannot see into.
//! Each does something that Rust code could have done with atomics on the enclosing words.
#![allow(unsafe_code)]

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use std::arch::asm;
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
use std::sync::atomic::{
    AtomicU8, AtomicU32,
    Ordering::{Relaxed, SeqCst},
};

/// Copies `len` bytes in units of `N`, most of which it stores aligned. It may store a byte twice.
///
/// # Safety
/// Both pointers are valid for `len` bytes, which do not overlap and are `N` or more.
#[inline(always)]
pub(super) unsafe fn copy_by<const N: usize>(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: every unit ends at or before `len`.
    unsafe {
        copy_unit::<N>(from, to);
        let mut at = N;
        if len > 2 * N {
            at -= to.addr() % N;
            while at + N < len {
                copy_unit::<N>(from.add(at), to.add(at));
                at += N;
            }
        }
        if at < len {
            copy_unit::<N>(from.add(len - N), to.add(len - N));
        }
    }
}

/// Copies 1, 4, 8, 16 or 64 bytes, as relaxed atomics would.
///
/// # Safety
/// Both pointers are valid for `N` bytes.
#[inline(always)]
pub(super) unsafe fn copy_unit<const N: usize>(from: *const u8, to: *mut u8) {
    const { assert!(matches!(N, 1 | 4 | 8 | 16 | 64)) };
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    macro_rules! through {
        ($class:ident $($scratch:ident)+: $($line:literal),+) => {
            // SAFETY: the caller's promise. None of these instructions needs alignment.
            unsafe {
                asm!($($line,)+ from = in(reg) from, to = in(reg) to, $($scratch = out($class) _,)+
                    options(nostack, preserves_flags))
            }
        };
    }
    #[cfg(target_arch = "x86_64")]
    match N {
        1 => through!(reg a: "movzx {a:e}, byte ptr [{from}]", "mov [{to}], {a:l}"),
        4 => through!(reg a: "mov {a:e}, [{from}]", "mov [{to}], {a:e}"),
        8 => through!(reg a: "mov {a}, [{from}]", "mov [{to}], {a}"),
        16 => through!(xmm_reg a: "movups {a}, [{from}]", "movups [{to}], {a}"),
        _ => through!(xmm_reg a b c d:
            "movups {a}, [{from}]", "movups {b}, [{from} + 16]",
            "movups {c}, [{from} + 32]", "movups {d}, [{from} + 48]",
            "movups [{to}], {a}", "movups [{to} + 16], {b}",
            "movups [{to} + 32], {c}", "movups [{to} + 48], {d}"),
    }
    #[cfg(target_arch = "aarch64")]
    match N {
        1 => through!(reg a: "ldrb {a:w}, [{from}]", "strb {a:w}, [{to}]"),
        4 => through!(reg a: "ldr {a:w}, [{from}]", "str {a:w}, [{to}]"),
        8 => through!(reg a: "ldr {a}, [{from}]", "str {a}, [{to}]"),
        16 => through!(vreg a: "ldr {a:q}, [{from}]", "str {a:q}, [{to}]"),
        _ => through!(vreg a b c d:
            "ldp {a:q}, {b:q}, [{from}]", "ldp {c:q}, {d:q}, [{from}, #32]",
            "stp {a:q}, {b:q}, [{to}]", "stp {c:q}, {d:q}, [{to}, #32]"),
    }
    // Other processors get Rust's own atomics, with which a race between widths is still undefined.
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    for n in 0..N {
        // SAFETY: the caller's promise. Relaxed: a copy orders nothing.
        unsafe {
            let byte = AtomicU8::from_ptr(from.add(n).cast_mut()).load(Relaxed);
            AtomicU8::from_ptr(to.add(n)).store(byte, Relaxed);
        }
    }
}

/// A SeqCst load.
///
/// # Safety
/// The word is aligned, and valid for reads.
#[inline(always)]
pub(crate) unsafe fn load_u32(at: *mut u32) -> u32 {
    let value;
    // SAFETY: the caller's promise.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("mov {:e}, [{}]", out(reg) value, in(reg) at, options(nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("ldar {:w}, [{}]", out(reg) value, in(reg) at, options(nostack, preserves_flags));
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        (value = AtomicU32::from_ptr(at).load(SeqCst));
    }
    value
}

/// A SeqCst compare-and-swap, which returns the value that it found.
///
/// # Safety
/// The word is aligned, and valid for reads and writes.
#[inline(always)]
pub(crate) unsafe fn compare_swap_u32(at: *mut u32, expected: u32, new: u32) -> u32 {
    let found;
    // SAFETY: the caller's promise.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("lock cmpxchg [{}], {:e}", in(reg) at, in(reg) new, inout("eax") expected => found,
            options(nostack));
        #[cfg(target_arch = "aarch64")]
        asm!(
            "2: ldaxr {found:w}, [{at}]",
            "cmp {found:w}, {expected:w}",
            "b.ne 3f",
            "stlxr {failed:w}, {new:w}, [{at}]",
            "cbnz {failed:w}, 2b",
            "3: clrex",
            at = in(reg) at, expected = in(reg) expected, new = in(reg) new,
            found = out(reg) found, failed = out(reg) _, options(nostack),
        );
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        (found = (AtomicU32::from_ptr(at).compare_exchange(expected, new, SeqCst, SeqCst))
            .unwrap_or_else(|found| found));
    }
    found
}
