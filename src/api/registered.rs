//! The caller's own memory, registered with the rails once and for all.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};

use stable_deref_trait::StableDeref;

use super::Worker;
use crate::{
    error::{Error, Result},
    rdma::registry::Registration,
};

/// A buffer that HCAs can reach with no further cost, as they can a [`Buffer`](crate::Buffer).
///
/// Any other slice is registered for each large message, or staged. The registration covers every
/// part of the bytes, serves all the workers of the context, and ends with this value.
#[derive(derive_more::Debug)]
#[debug("Registered {{ .. }}")]
pub struct Registered<B> {
    registration: Option<Registration>,
    buffer: B,
}

impl Worker {
    /// Registers a `Vec<u8>`, `Box<[u8]>`, `&'static mut [u8]` or the like. With no rails, it does nothing.
    ///
    /// # Errors
    /// [`Error::System`] if the memlock limit is too low. Unregistered slices still work.
    pub fn register<B>(&self, mut buffer: B) -> Result<Registered<B>>
    where
        B: StableDeref<Target = [u8]> + DerefMut + 'static,
    {
        // SAFETY: the bytes stay where they are while `buffer` lives, and forgetting the result leaks it.
        let Registered { registration, .. } = unsafe { self.register_raw(&raw mut *buffer)? };
        Ok(Registered { registration, buffer })
    }

    /// Registers memory that the caller manages. Messages from or into any part of it then use that.
    ///
    /// # Safety
    /// The bytes must stay mapped to the same pages until the result is dropped, which it must be.
    /// They must not overlap other registered bytes, or a [`Buffer`](crate::Buffer).
    pub unsafe fn register_raw(&self, bytes: *mut [u8]) -> Result<Registered<()>> {
        if self.core.is_inherited() {
            return Err(Error::Forked);
        }
        let (start, len) = (bytes.expose_provenance(), bytes.len());
        let Some(registry) = self.allocator.registry.as_ref().filter(|_| len != 0) else {
            return Ok(Registered { registration: None, buffer: () });
        };
        // A `Buffer` or a `Registered` has its own, which must outlast this one.
        let registration =
            (!registry.is_registered(start, len)).then(|| registry.register(start, len));
        registry.lasting(start, len).transpose().map_err(Error::system("register memory"))?;
        Ok(Registered { registration, buffer: () })
    }
}

impl<B> Registered<B> {
    /// Ends the registration, and gives the buffer back.
    pub fn into_inner(self) -> B {
        drop(self.registration);
        self.buffer
    }
}

impl<B: Deref<Target = [u8]>> Deref for Registered<B> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.buffer
    }
}

impl<B: DerefMut<Target = [u8]>> DerefMut for Registered<B> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.buffer
    }
}

// SAFETY: it gives the same bytes as `B`.
unsafe impl<B: StableDeref<Target = [u8]>> StableDeref for Registered<B> {}
