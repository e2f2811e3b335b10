//! Memory that peers may read and change, as its owner sees it.
#![allow(unsafe_code)]

use std::{sync::Arc, time::Duration};

use super::{Atomic, Word, atomic::width};
use crate::{
    address::Address,
    api::Worker,
    engine::rma::{Directory, Exposure, WindowMemory},
    error::{Error, Result},
    key::WindowKey,
    protocol::Source,
    protocol::rma::Update,
    status::Endpoint,
};

/// Memory that peers may put to, get from and change atomically.
///
/// Since they may do so at any time, it offers copies and atomics, and no slices. Any thread may
/// use or drop it. Once it is dropped its key is stale.
///
/// ```
/// use nearwire::{Atomic, Context};
///
/// let context = Context::new()?;
/// let mut owner = context.worker()?;
/// let window = owner.window(4096)?;
/// let key = window.key();
///
/// let peer = std::thread::spawn(move || {
///     let mut worker = context.worker()?;
///     let remote = worker.attach(&key)?;
///     worker.put_signal(&remote, 64, b"halo", (0, Atomic::Add(1)))
/// });
///
/// owner.wait_signal(&window, 0, None, None, |count| count >= 1)?;
/// let mut halo = [0; 4];
/// window.read(64, &mut halo)?;
/// assert_eq!(&halo, b"halo");
/// # peer.join().unwrap()?;
/// # Ok::<(), nearwire::Error>(())
/// ```
#[derive(derive_more::Debug)]
#[debug("Window({} bytes)", self.len())]
pub struct Window {
    exposure: Exposure,
    owner: Address,
}

impl Worker {
    /// Makes a window of `len` zero bytes, which starts on a page. Local peers map it.
    ///
    /// Dropping it frees its pages. Its place in the context's 4 TiB heap is never used again, so
    /// that a peer that is late can harm nothing.
    pub fn window(&mut self, len: usize) -> Result<Window> {
        let exposure = self.core.run(|engine| engine.exposer(&self.allocator.heap).open(len))?;
        self.adopt(exposure)
    }

    /// Makes a window of memory that the caller manages. Once the window's drop has returned, no
    /// peer touches the memory; for that, the drop waits for a local peer that is in mid-copy.
    ///
    /// Atomics on it are served by this worker or the service thread, unless it lies in a
    /// [`Buffer`](crate::Buffer). So are puts and gets, where CMA and the HCA cannot be used.
    ///
    /// # Safety
    /// The bytes must stay valid for reads and writes until the window has been dropped, and so for
    /// ever if it is forgotten. No reference to them may be live while a peer could write them, and
    /// no `&mut` while a peer could read them.
    pub unsafe fn expose(&mut self, bytes: *mut [u8]) -> Result<Window> {
        // SAFETY: the caller's promise.
        let memory = unsafe { WindowMemory::new(bytes) };
        let exposure =
            self.core.run(|engine| engine.exposer(&self.allocator.heap).expose(memory))?;
        self.adopt(exposure)
    }

    /// Makes progress until `done` accepts the word at `offset`, and returns that value, or `None`
    /// once the timeout has passed. The bytes of the put that signalled are then in place.
    ///
    /// It spins briefly and then sleeps. A peer's signal or atomic wakes it; a plain put, or
    /// [`Window::fetch`] on another thread, need not.
    ///
    /// It fails if `source` is lost. With `None` it fails, once, when a peer has died and no other
    /// is left.
    #[inline]
    pub fn wait_signal(
        &mut self,
        window: &Window,
        offset: usize,
        source: impl Into<Option<Endpoint>>,
        timeout: Option<Duration>,
        mut done: impl FnMut(u64) -> bool,
    ) -> Result<Option<u64>> {
        let source = source.into();
        let (source, is_ours) = self.core.enter(|engine| {
            let source = source.map(|source| engine.peer(source)).transpose()?;
            source.into_iter().for_each(|peer| engine.dial(peer));
            engine.attend_between_accesses();
            Ok((source, engine.owns(&window.exposure)))
        })?;
        if !is_ours {
            return Err(Error::Misuse("the window is another worker's; wait with that one"));
        }
        window.load::<u64>(offset)?;
        let mut look = || window.load(offset).ok().filter(|&value| done(value));
        let found = self.wait_with(timeout, |worker, wait| {
            // While the worker spins, peers pay nothing to wake it.
            if wait.is_about_to_sleep() {
                window.watch();
            }
            wait.is_for_memory = true;
            look().map(Ok).or_else(|| {
                let checked = worker.core.run(|engine| {
                    engine.look_for(source.map_or(Source::ANY, Source::from));
                    engine.check_source(source)
                });
                let error = checked.unwrap_or_else(|why| Err(why.into())).err()?;
                // Its last signal may have come since.
                Some(look().ok_or(error))
            })
        });
        found?.transpose()
    }

    /// Answers peers' lookups in `directory` from now on.
    pub(crate) fn serve(&mut self, directory: Arc<Directory>) {
        self.core.lock().serve_directory(directory, Arc::clone(&self.allocator.heap));
    }

    fn adopt(&self, exposure: std::io::Result<Exposure>) -> Result<Window> {
        let exposure = exposure.map_err(Error::system("make a window"))?;
        Ok(Window { exposure, owner: self.address() })
    }
}

impl Window {
    /// What a peer needs to [`attach`](Worker::attach) to this window.
    pub fn key(&self) -> WindowKey {
        WindowKey { owner: self.owner.clone(), layout: self.exposure.layout }
    }

    /// A key for a listener's client, which [attaches](Worker::attach_at) it at its endpoint. Unlike
    /// [`key`](Self::key), it lets nobody connect to this worker, and opens nothing but this window.
    pub fn client_key(&self) -> WindowKey {
        WindowKey {
            owner: Address::new(self.owner.worker, Address::NO_HOST),
            layout: self.exposure.layout,
        }
    }

    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.as_ptr().len()
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Its bytes, for a caller that knows when peers keep out of them.
    pub fn as_ptr(&self) -> *mut [u8] {
        self.exposure.bytes()
    }

    /// Copies bytes out. Those that a peer is writing may be old or new.
    #[inline]
    pub fn read(&self, offset: usize, buffer: &mut [u8]) -> Result<()> {
        Ok(self.exposure.memory()?.read(offset as u64, buffer)?)
    }

    /// Copies bytes in. Those that another thread or a peer writes at once may be either's.
    #[inline]
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        Ok(self.exposure.memory()?.write(offset as u64, bytes)?)
    }

    /// Reads a word atomically. Whatever was ordered before its last change is then visible.
    #[inline]
    pub fn load<T: Word>(&self, offset: usize) -> Result<T> {
        Ok(T::narrow(self.exposure.memory()?.load(offset as u64, width::<T>())?))
    }

    /// Changes a word atomically, and returns its old value.
    #[inline]
    pub fn fetch<T: Word>(&self, offset: usize, atomic: Atomic<T>) -> Result<T> {
        self.update(offset, atomic.update()).map(T::narrow)
    }

    /// Makes a peer's next signal or atomic count as news for the worker, and so end its sleep in
    /// [`Worker::wait_until`] or an event loop. Call it each time before looking at the word.
    pub fn watch(&self) {
        self.exposure.watch();
    }

    #[inline]
    pub(crate) fn update(&self, offset: usize, update: Update) -> Result<u64> {
        self.exposure.update(offset as u64, update)
    }
}
