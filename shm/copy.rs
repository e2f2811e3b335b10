//! Copies tuned for memory that another core has written, or is about to read.
//!
//! `memcpy` uses `rep movsb` at these sizes, whose speed on AMD swings threefold with alignment and
//! with where the lines are. A plain vector loop is steady. On Intel and from Zen 5 on, `rep movsb` is
//! the faster, since it does not read the lines that it overwrites.
#![allow(unsafe_code)]

use std::ptr;

use super::{LINE, racy};

/// Below this length the C library's copy is a few vector moves, and cannot be beaten.
const SHORT: usize = 512;

/// Whether the destination is worth keeping in the cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stores {
    Cached,
    /// Straight to memory, which saves reading each line before overwriting it.
    Streaming,
}

impl Stores {
    /// For the parts of a message of `len` bytes. With its source, 16 MiB fills a large L3.
    pub(crate) fn for_message(len: usize) -> Self {
        if len > 16 << 20 { Self::Streaming } else { Self::Cached }
    }
}

/// Like `copy_from_slice`.
#[inline(always)]
pub(crate) fn copy_slice(from: &[u8], to: &mut [u8]) {
    assert_eq!(from.len(), to.len());
    // SAFETY: two borrows, one of them unique, of equal length.
    unsafe { copy(from.as_ptr(), to.as_mut_ptr(), from.len(), Stores::Cached) }
}

/// The same for aligned room, a word at a time. A wider load of words that have just been stored would wait
/// until every earlier store had its line.
#[inline(always)]
pub(crate) fn copy_words(from: &[u8], to: &mut [u8]) {
    assert!(
        from.len() == to.len()
            && to.len().is_multiple_of(8)
            && to.as_ptr().cast::<u64>().is_aligned()
    );
    for (from, to) in from.as_chunks().0.iter().zip(to.as_chunks_mut::<8>().0) {
        // SAFETY: it is an aligned word of a unique borrow.
        unsafe { to.as_mut_ptr().cast::<u64>().write_volatile(u64::from_ne_bytes(*from)) };
    }
}

/// # Safety
/// As for [`ptr::copy_nonoverlapping`].
#[inline(always)]
pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, len: usize, stores: Stores) {
    // SAFETY: each branch stays within `len` bytes of both pointers.
    unsafe {
        let ends = |size: usize| {
            ptr::copy_nonoverlapping(from, to, size);
            ptr::copy_nonoverlapping(from.add(len - size), to.add(len - size), size);
        };
        // What fits in a frame's first line takes no call, and so spills no registers.
        match len {
            SHORT.. => tuned::copy::<false>(from, to, len, stores),
            33.. => ptr::copy_nonoverlapping(from, to, len),
            16.. => ends(16),
            8.. => ends(8),
            4.. => ends(4),
            1.. => [0, len / 2, len - 1]
                .into_iter()
                .for_each(|at| to.add(at).write(from.add(at).read())),
            0 => {}
        }
    }
}

/// A copy to or from memory that other threads may be using. See [`racy`].
///
/// # Safety
/// Both pointers are valid for `len` bytes, which do not overlap.
#[inline(always)]
pub(crate) unsafe fn copy_racy(from: *const u8, to: *mut u8, len: usize, stores: Stores) {
    #[inline(never)]
    unsafe fn other(from: *const u8, to: *mut u8, len: usize, stores: Stores) {
        // SAFETY: the caller's promise, and no unit is longer than `len`.
        unsafe {
            match len {
                SHORT.. => tuned::copy::<true>(from, to, len, stores),
                LINE.. => racy::copy_by::<LINE>(from, to, len),
                16.. => racy::copy_by::<16>(from, to, len),
                4.. => racy::copy_by::<4>(from, to, len),
                1.. => racy::copy_by::<1>(from, to, len),
                0 => {}
            }
        }
    }
    // SAFETY: as above.
    unsafe {
        match len {
            8..=16 => racy::copy_by::<8>(from, to, len),
            _ => other(from, to, len, stores),
        }
    }
}

/// Like [`copy_racy`], but the bytes may overlap.
///
/// # Safety
/// Both pointers are valid for `len` bytes.
#[inline(always)]
pub(crate) unsafe fn move_racy(from: *const u8, to: *mut u8, len: usize) {
    #[cold]
    unsafe fn overlapping(from: *const u8, to: *mut u8, len: usize) {
        const PIECE: usize = 4096;
        let mut bounce = [0; PIECE];
        for done in (0..len).step_by(PIECE) {
            let piece = PIECE.min(len - done);
            // The order is such that each byte is read before it is overwritten.
            let at = if to.addr() < from.addr() { done } else { len - done - piece };
            // SAFETY: the piece lies within `len` bytes, and fits in the bounce buffer.
            unsafe {
                copy_racy(from.add(at), bounce.as_mut_ptr(), piece, Stores::Cached);
                copy_racy(bounce.as_ptr(), to.add(at), piece, Stores::Cached);
            }
        }
    }
    // SAFETY: the caller's promise.
    unsafe {
        if from.addr().abs_diff(to.addr()) < len {
            overlapping(from, to, len);
        } else {
            copy_racy(from, to, len, Stores::for_message(len));
        }
    }
}

pub(crate) use tuned::{overwrite, overwrites_unread, prefetch, prefetch_for_write};

#[cfg(target_arch = "x86_64")]
mod tuned {
    use std::{
        arch::{asm, x86_64::*},
        ptr,
        sync::LazyLock,
    };

    use super::{LINE, Stores, racy};

    /// How far ahead of the loads to ask for lines.
    const AHEAD: usize = 1024;
    const PAGE: usize = 4096;

    static MEMCPY_FROM: LazyLock<usize> = LazyLock::new(|| {
        #[allow(unused_unsafe, reason = "older compilers need it")]
        // SAFETY: every x86-64 processor has the instruction.
        let is_intel = unsafe { __cpuid(0) }.ebx.to_le_bytes() == *b"Genu";
        if is_intel || overwrites_unread() { 4 * PAGE } else { usize::MAX }
    });

    /// Whether [`overwrite`] is known to be fast on lines that another core holds.
    pub(crate) fn overwrites_unread() -> bool {
        // A hypervisor takes microseconds to answer.
        static IS_ZEN_5: LazyLock<bool> = LazyLock::new(is_zen_5);
        *IS_ZEN_5
    }

    #[allow(unused_unsafe, reason = "older compilers need it")]
    fn is_zen_5() -> bool {
        const ZEN_5: u32 = 0x1a;
        // SAFETY: every x86-64 processor has the instruction.
        let (vendor, version) = unsafe { (__cpuid(0).ebx, __cpuid(1).eax) };
        vendor.to_le_bytes() == *b"Auth" && (version >> 8 & 0xf) + (version >> 20 & 0xff) >= ZEN_5
    }

    /// Like `copy_from_slice`, by one string instruction.
    #[inline(always)]
    pub(crate) fn overwrite(from: &[u8], to: &mut [u8]) {
        assert_eq!(from.len(), to.len());
        // SAFETY: two borrows, one of them unique, of equal length.
        unsafe {
            asm!("rep movsb", inout("rsi") from.as_ptr() => _, inout("rdi") to.as_mut_ptr() => _,
                inout("rcx") from.len() => _, options(nostack, preserves_flags));
        }
    }

    /// Starts to bring the line at `address` into this core's cache.
    #[inline]
    pub(crate) fn prefetch(address: *const u8) {
        // SAFETY: a prefetch accesses nothing, and never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }

    /// Starts to take the line at `address` away from the other cores.
    #[inline]
    pub(crate) fn prefetch_for_write(address: *const u8) {
        // The intrinsic becomes a plain prefetch unless the whole crate is built for this.
        // SAFETY: as above. The few processors that lack the instruction treat it as a no-op.
        unsafe {
            asm!("prefetchw [{}]", in(reg) address, options(nostack, preserves_flags, readonly))
        }
    }

    /// # Safety
    /// As for [`copy`](super::copy), or with `RACY` for [`copy_racy`](super::copy_racy). `len` is a
    /// line or more.
    pub(super) unsafe fn copy<const RACY: bool>(
        from: *const u8,
        to: *mut u8,
        len: usize,
        stores: Stores,
    ) {
        let by_string = stores == Stores::Cached && len >= *MEMCPY_FROM;
        // SAFETY: the caller's promise, and AVX2 is used only where it was found.
        unsafe {
            match (!by_string && is_x86_feature_detected!("avx2"), stores) {
                (true, Stores::Cached) => copy_avx2::<false>(from, to, len),
                (true, Stores::Streaming) => copy_avx2::<true>(from, to, len),
                _ if !RACY => ptr::copy_nonoverlapping(from, to, len),
                // What `memcpy` would do, including the alignment of the stores.
                _ => {
                    racy::copy_unit::<LINE>(from, to);
                    let at = to.addr().wrapping_neg() % LINE;
                    asm!("rep movsb", inout("rsi") from.add(at) => _, inout("rdi") to.add(at) => _,
                        inout("rcx") len - at => _, options(nostack, preserves_flags));
                }
            }
        }
    }

    /// Every access is assembly, so it may race, and the compiler cannot turn it into `memcpy`.
    #[target_feature(enable = "avx2")]
    unsafe fn copy_avx2<const STREAM: bool>(from: *const u8, to: *mut u8, len: usize) {
        // Prefetching goes on past the end, where a ring has its next frame. It stops with the page,
        // since the next may be unmapped, and each try would then walk the page tables.
        let reach = ((from.addr() + len - 1) | (PAGE - 1)) - from.addr();
        let mut at = to.addr().wrapping_neg() % LINE;
        macro_rules! copy_line {
            ($store:literal, $at:expr) => {
                asm!(
                    "vmovdqu {low}, [{from} + {at}]",
                    "vmovdqu {high}, [{from} + {at} + 32]",
                    concat!($store, " [{to} + {at}], {low}"),
                    concat!($store, " [{to} + {at} + 32], {high}"),
                    from = in(reg) from, to = in(reg) to, at = in(reg) $at,
                    low = out(ymm_reg) _, high = out(ymm_reg) _, options(nostack, preserves_flags),
                )
            };
        }
        // SAFETY: every access is of one line that ends at or before `len`, and the streaming stores
        // are at multiples of a line.
        unsafe {
            if at != 0 {
                copy_line!("vmovdqu", 0usize);
            }
            while at + LINE <= len {
                prefetch(from.wrapping_add((at + AHEAD).min(reach)));
                if STREAM {
                    copy_line!("vmovntdq", at)
                } else {
                    copy_line!("vmovdqu", at)
                }
                at += LINE;
            }
            if STREAM {
                // Streaming stores are not ordered by the release that publishes them.
                _mm_sfence();
            }
            if at != len {
                copy_line!("vmovdqu", len - LINE);
            }
            // The compiler adds none after assembly. Without it the caller's own SSE arithmetic runs at half speed.
            _mm256_zeroupper();
        }
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod tuned {
    pub(crate) fn overwrites_unread() -> bool {
        false
    }

    pub(crate) fn overwrite(from: &[u8], to: &mut [u8]) {
        to.copy_from_slice(from);
    }

    pub(crate) fn prefetch(_address: *const u8) {}

    pub(crate) fn prefetch_for_write(_address: *const u8) {}

    /// # Safety
    /// As for [`copy`](super::copy), or with `RACY` for [`copy_racy`](super::copy_racy). `len` is a
    /// line or more.
    pub(super) unsafe fn copy<const RACY: bool>(
        from: *const u8,
        to: *mut u8,
        len: usize,
        _: super::Stores,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            if RACY {
                super::racy::copy_by::<{ super::LINE }>(from, to, len);
            } else {
                std::ptr::copy_nonoverlapping(from, to, len);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pattern() -> Vec<u8> {
        (0..20_000).map(|i| (i % 251) as u8 + 1).collect()
    }

    #[test]
    fn every_length_and_alignment_copies_its_bytes_and_no_others() {
        let source = pattern();
        let copies: [unsafe fn(_, _, _, _); 2] = [copy, copy_racy];
        for (copy, stores) in
            copies.into_iter().flat_map(|it| [(it, Stores::Cached), (it, Stores::Streaming)])
        {
            for len in (0..SHORT + 130).chain([17_001]) {
                for shift in 0..64 {
                    let mut target = vec![0; len + 128];
                    // SAFETY: both vectors hold `len` bytes from these offsets.
                    unsafe {
                        copy(source[3..].as_ptr(), target[shift..].as_mut_ptr(), len, stores)
                    };
                    assert_eq!(target[shift..shift + len], source[3..3 + len]);
                    assert!(target[..shift].iter().chain(&target[shift + len..]).all(|&b| b == 0));
                }
            }
        }
    }

    #[test]
    #[cfg(target_arch = "x86_64")]
    #[allow(unused_unsafe, reason = "older compilers need it")]
    fn a_copy_leaves_the_upper_halves_of_the_vector_registers_unused() {
        use std::arch::x86_64::{__cpuid_count, _mm256_zeroupper, _xgetbv};
        let (source, mut target) = (pattern(), [0; 1000]);
        // SAFETY: each instruction runs only where it has been found.
        unsafe {
            let are_in_use = || _xgetbv(1) & 4 != 0;
            let can_tell = is_x86_feature_detected!("avx2") && __cpuid_count(0xd, 1).eax & 4 != 0;
            if !can_tell || (_mm256_zeroupper(), are_in_use()).1 {
                return eprintln!(
                    "SKIPPED: this processor does not say which registers are in use"
                );
            }
            copy_slice(&source[..1000], &mut target);
            assert!(!are_in_use());
        }
        assert_eq!(target, source[..1000]);
    }

    #[test]
    fn overlapping_bytes_move_either_way() {
        for (from, to, len) in [(0, 1, 9), (1, 0, 9000), (0, 1, 9000), (5, 5000, 9000), (7, 7, 7)] {
            let (mut bytes, mut expected) = (pattern(), pattern());
            expected.copy_within(from..from + len, to);
            let start = bytes.as_mut_ptr();
            // SAFETY: both ranges lie in the vector.
            unsafe { move_racy(start.add(from), start.add(to), len) };
            assert_eq!(bytes, expected);
        }
    }
}
