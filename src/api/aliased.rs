//! An owner of bytes that the engine holds a pointer to.
#![allow(unsafe_code)]

use std::mem::{ManuallyDrop, MaybeUninit};

/// Moving a `Box` or a `&mut` asserts that nothing else points to its bytes. Moving this does not, since
/// the compiler assumes nothing of a `MaybeUninit`. The value comes out only when the pointer is dead.
pub(crate) struct Aliased<B>(MaybeUninit<B>);

impl<B> Aliased<B> {
    /// Also returns what `point` makes of the value in its new place.
    #[inline(always)]
    pub(crate) fn new<P>(value: B, point: impl FnOnce(&mut B) -> P) -> (Self, P) {
        let mut aliased = Self(MaybeUninit::new(value));
        // SAFETY: it has just been initialised.
        let pointer = point(unsafe { aliased.0.assume_init_mut() });
        (aliased, pointer)
    }

    #[inline(always)]
    pub(super) fn into_inner(self) -> B {
        // SAFETY: it is initialised, and is not dropped.
        unsafe { ManuallyDrop::new(self).0.assume_init_read() }
    }
}

impl<B> Drop for Aliased<B> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: it is initialised. It is dropped in place, so a `&mut` is not even read.
        unsafe { self.0.assume_init_drop() };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::Kept;

    /// Only Miri could see the write go wrong. The sizes show any compiler's view: it finds no niche in
    /// the wrapper, because it no longer takes it for a valid `Box`.
    #[test]
    fn a_pointer_survives_the_moves_that_dropping_a_request_makes() {
        type Buffer = Box<[u8]>;
        assert!(size_of::<Option<Aliased<Buffer>>>() > size_of::<Option<Buffer>>());

        let (buffer, bytes) = Aliased::new(Buffer::from([0]), |it| it.as_mut_ptr());
        let kept: Kept = Box::new(buffer);
        // SAFETY: the buffer lives, and has only been moved in its wrapper.
        unsafe { bytes.write(7) };
        assert_eq!(*kept.downcast::<Aliased<Buffer>>().unwrap().into_inner(), [7]);
    }
}
