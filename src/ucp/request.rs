//! UCP's requests. Our header lies before the handle, and the client's own bytes after it.

use std::{
    alloc::{self, Layout},
    cell::Cell,
    mem::transmute,
    ptr::{self, NonNull},
    sync::atomic::{
        AtomicI8,
        Ordering::{Acquire, Release},
    },
};

use super::{
    abi::*,
    context::ClientPart,
    data::Pieces,
    status::Status,
    worker::{Entered, Worker},
};
use crate::engine::{RequestId, Token};

pub(super) const NO_INFO: ucp_tag_recv_info_t = ucp_tag_recv_info_t { sender_tag: 0, length: 0 };

/// Which type of callback a request has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Send,
    Tag,
    /// A receive from a stream, or of an active message's data.
    Length,
}

/// Its size keeps the client's bytes on a line of their own.
#[repr(C)]
pub(super) struct Header {
    /// Whoever sees that it has ended may read `info` without the worker's lock.
    status: AtomicI8,
    pub(super) kind: Kind,
    /// The client has let go of it, so it goes back to the pool when it ends.
    is_released: Cell<bool>,
    is_pooled: bool,
    /// For an operation in pieces, how many have yet to end.
    pub(super) parts: Cell<u32>,
    pub(super) info: Cell<ucp_tag_recv_info_t>,
    callback: Cell<Callback>,
    user_data: Pointer,
    worker: *const Worker,
    /// What a cancel stops.
    pub(super) id: Cell<RequestId>,
    pieces: Cell<Pieces>,
}

pub(super) const HEADER: usize = size_of::<Header>();
const _: () = assert!(HEADER == 64);

/// The client's handle of a request that has been started, and that it has not freed.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub(super) struct Request(NonNull<u8>);

impl Request {
    #[inline(always)]
    pub(super) fn handle(self) -> Pointer {
        self.0.as_ptr().cast()
    }

    /// # Safety
    /// The handle is such a request's.
    #[inline(always)]
    pub(super) unsafe fn at(handle: Pointer) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { NonNull::new_unchecked(handle.cast()) })
    }

    #[inline(always)]
    fn place(self) -> *mut Header {
        self.0.as_ptr().wrapping_sub(HEADER).cast()
    }

    #[inline(always)]
    pub(super) fn header(&self) -> &Header {
        // SAFETY: `start` has written it.
        unsafe { &*self.place() }
    }

    #[inline(always)]
    pub(super) fn status(self) -> Status {
        // Acquire: pairs with the store in `end`. No reference is made, since another thread may be using the cells.
        // SAFETY: as in `header`.
        Status(unsafe { (*self.place()).status.load(Acquire) })
    }

    pub(super) fn is_released(self) -> bool {
        self.header().is_released.get()
    }

    #[inline(always)]
    pub(super) fn token(self, flags: u64) -> Token {
        Token { word: self.0.as_ptr().expose_provenance() as u64, flags }
    }

    /// # Safety
    /// The token came from [`token`](Self::token), of a request that has not ended.
    #[inline(always)]
    pub(super) unsafe fn of(token: Token) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self::at(ptr::with_exposed_provenance_mut(token.word as usize)) }
    }

    /// Gives the request its outcome, and the datatype's if that is a failure. A request on the stack of another
    /// thread may be gone straight afterwards.
    #[inline(always)]
    pub(super) fn end(self, status: Status, info: ucp_tag_recv_info_t) -> Status {
        let status = status.and(self.header().pieces.take().finish());
        self.header().info.set(info);
        // SAFETY: as in `status`. Release: pairs with the load there.
        unsafe { (*self.place()).status.store(status.0, Release) };
        status
    }
}

/// A worker's requests. Each is initialised once by the client, and stays where it is.
pub(super) struct Pool {
    free: Vec<Request>,
    all: Vec<Request>,
    client: ClientPart,
}

impl Pool {
    pub(super) fn new(client: ClientPart) -> Self {
        Self { free: Vec::new(), all: Vec::new(), client }
    }

    fn layout(&self) -> Layout {
        Layout::from_size_align(HEADER.saturating_add(self.client.size), HEADER)
            .expect("a request fits in memory")
    }

    #[cold]
    fn grow(&mut self) -> Request {
        // SAFETY: the layout is not empty. A header of zeros is valid, and the client's part is as long as it asked.
        unsafe {
            let start = alloc::alloc_zeroed(self.layout());
            let start =
                NonNull::new(start).unwrap_or_else(|| alloc::handle_alloc_error(self.layout()));
            let request = Request(start.add(HEADER));
            self.client.init.into_iter().for_each(|init| init(request.handle()));
            self.all.push(request);
            request
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        for request in &self.all {
            drop(request.header().pieces.take());
            // SAFETY: `grow` has made it, and its worker is gone.
            unsafe {
                self.client.cleanup.into_iter().for_each(|cleanup| cleanup(request.handle()));
                alloc::dealloc(request.place().cast(), self.layout());
            }
        }
    }
}

impl Entered<'_> {
    /// Takes the caller's own request, which is uninitialised, or else one from the pool.
    #[inline(always)]
    pub(super) fn start(&mut self, param: Param, kind: Kind, pieces: Pieces) -> Request {
        let own = param.request().get();
        let request = match own {
            // SAFETY: UCP's headers ask for room before it.
            Some(handle) => unsafe { Request::at(handle) },
            None => self.pool.free.pop().unwrap_or_else(|| self.pool.grow()),
        };
        let header = Header {
            status: AtomicI8::new(UCS_INPROGRESS),
            kind,
            is_released: Cell::new(false),
            is_pooled: own.is_none(),
            parts: Cell::new(0),
            info: Cell::new(NO_INFO),
            callback: Cell::new(param.cb().get().flatten()),
            user_data: param.user_data().get().unwrap_or(ptr::null_mut()),
            worker: self.handle(),
            id: Cell::new(RequestId::NONE),
            pieces: Cell::new(pieces),
        };
        // SAFETY: the room is ours, and holds nothing that needs a drop.
        unsafe { request.place().write(header) };
        request
    }

    /// Ends a request that the client has been given, or is about to be, and runs its callback.
    #[inline(always)]
    pub(super) fn complete(&mut self, request: Request, status: Status, info: ucp_tag_recv_info_t) {
        type Function<T> = unsafe extern "C" fn(Pointer, Status, T, Pointer);
        let header = request.header();
        let (kind, callback, user_data) = (header.kind, header.callback.get(), header.user_data);
        let (is_released, handle) = (header.is_released.get(), request.handle());
        let status = request.end(status, info);
        if let Some(callback) = callback {
            // SAFETY: the call that was given the callback has set the kind. `&mut self` shows that nothing of the
            // worker's is borrowed, so the callback may call it.
            unsafe {
                match kind {
                    Kind::Tag => transmute::<unsafe extern "C" fn(), Function<&_>>(callback)(
                        handle, status, &info, user_data,
                    ),
                    Kind::Length => transmute::<unsafe extern "C" fn(), Function<usize>>(callback)(
                        handle,
                        status,
                        info.length,
                        user_data,
                    ),
                    Kind::Send => transmute::<
                        unsafe extern "C" fn(),
                        unsafe extern "C" fn(Pointer, Status, Pointer),
                    >(callback)(handle, status, user_data),
                }
            }
        }
        if is_released {
            self.pool.free.push(request);
        }
    }

    /// Ends a request that the client is not given after all.
    #[inline(always)]
    pub(super) fn withdraw(
        &mut self,
        request: Request,
        status: Status,
        info: ucp_tag_recv_info_t,
    ) -> Status {
        if request.header().is_pooled {
            self.pool.free.push(request);
        }
        request.end(status, info)
    }
}

#[inline(always)]
fn release(request: Request, keeps_callback: bool) {
    // SAFETY: a worker outlives its requests, and the field does not change.
    let mut worker = unsafe { &*(*request.place()).worker }.enter();
    let header = request.header();
    if request.status() != Status::IN_PROGRESS {
        worker.pool.free.extend(header.is_pooled.then_some(request));
    } else {
        header.is_released.set(header.is_pooled);
        header.callback.set(header.callback.get().filter(|_| keeps_callback));
    }
}

pub(super) extern "C" fn ucp_request_free(request: Request) {
    release(request, false);
}

pub(super) extern "C" fn ucp_request_release(request: Request) {
    release(request, true);
}

pub(super) extern "C" fn ucp_request_check_status(request: Request) -> Status {
    request.status()
}

pub(super) extern "C" fn ucp_request_is_completed(request: Request) -> i32 {
    (request.status() != Status::IN_PROGRESS).into()
}

pub(super) extern "C" fn ucp_tag_recv_request_test(
    request: Request,
    info: Option<Out<'_, ucp_tag_recv_info_t>>,
) -> Status {
    let status = request.status();
    if let Some(info) =
        info.filter(|_| status != Status::IN_PROGRESS && request.header().kind == Kind::Tag)
    {
        info.write(request.header().info.get());
    }
    status
}

pub(super) extern "C" fn ucp_stream_recv_request_test(
    request: Request,
    length: Out<'_, usize>,
) -> Status {
    let status = request.status();
    if status != Status::IN_PROGRESS {
        length.write(request.header().info.get().length);
    }
    status
}
