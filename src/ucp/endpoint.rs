//! UCP's endpoints. A worker may have several to one peer, and its nth is paired with the peer's nth to it.

use std::{
    net::SocketAddr,
    ptr::{self, NonNull},
};

use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    abi::*,
    key::read_address,
    listener::read_sockaddr,
    query::name_or,
    status::{Status, invalid},
    stream::Incoming,
    worker::{Entered, Worker},
};
use crate::{Loss, engine::Manner, protocol::PeerId};

/// The numbers of one peer's endpoints wrap here, so that each fits in a word with a few flags.
pub(super) const NUMBERS: u32 = 1 << 28;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct EndpointId {
    pub(super) peer: PeerId,
    pub(super) number: u32,
}

/// What the client's handle points at. It never changes.
pub(super) struct Endpoint {
    worker: *const Worker,
    pub(super) id: EndpointId,
}

impl Endpoint {
    #[inline(always)]
    pub(super) fn worker<'a>(&self) -> &'a Worker {
        // SAFETY: a worker outlives its endpoints, and any call on one.
        unsafe { &*self.worker }
    }
}

/// The rest of an endpoint.
pub(super) struct Entry {
    handle: NonNull<Endpoint>,
    pub(super) name: Name,
    pub(super) user_data: Pointer,
    on_error: Option<ucp_err_handler_t>,
    /// The client wants to hear of the peer's end, even if that is orderly.
    pub(super) handles_errors: bool,
    /// The peer is lost, and the client has been told.
    pub(super) failure: Option<Status>,
    pub(super) stream: Incoming,
    /// The near and far ends, if it was made by host and port.
    pub(super) ends: Option<[SocketAddr; 2]>,
    /// The client has made it, and not only a message that names it.
    is_made: bool,
}

impl Entry {
    pub(super) fn handle(&self) -> Pointer {
        self.handle.as_ptr().cast()
    }

    /// For one that is closing. Its handler is not called from now on.
    pub(super) fn silence(&mut self) {
        self.on_error = Some(ucp_err_handler_t { cb: None, arg: ptr::null_mut() });
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        // SAFETY: it came from a `Box`, and the client has closed it or destroyed its worker.
        drop(unsafe { Box::from_raw(self.handle.as_ptr()) });
    }
}

#[derive(Default)]
pub(super) struct Endpoints {
    pub(super) all: FxHashMap<EndpointId, Entry>,
    /// How many the client has made to each peer.
    made: FxHashMap<PeerId, u32>,
    /// The core's count of lost peers, as of the last time that every endpoint had been told.
    pub(super) losses: u32,
    /// Those with bytes in their streams, oldest first. Some may have been read or closed since.
    pub(super) readable: std::collections::VecDeque<EndpointId>,
}

impl Endpoints {
    /// Whether the client has made this endpoint, even if it has closed it since.
    pub(super) fn was_made(&self, id: EndpointId) -> bool {
        self.made.get(&id.peer).is_some_and(|&made| id.number < made)
    }
}

impl Entered<'_> {
    /// A peer's message may name an endpoint before the client has made it.
    pub(super) fn endpoint(&mut self, id: EndpointId) -> &mut Entry {
        let (id, worker) = (self.believed(id), self.handle());
        self.endpoints.all.entry(id).or_insert_with(|| Entry {
            handle: Box::leak(Box::new(Endpoint { worker, id })).into(),
            name: Name::default(),
            user_data: ptr::null_mut(),
            on_error: None,
            handles_errors: false,
            failure: None,
            stream: Incoming::default(),
            ends: None,
            is_made: false,
        })
    }

    /// An untrusted client has one endpoint, whatever it says.
    #[inline]
    pub(super) fn believed(&mut self, id: EndpointId) -> EndpointId {
        let is_false = id.number != 0 && self.worker.core.lock().is_untrusted(id.peer);
        if is_false { EndpointId { number: 0, ..id } } else { id }
    }

    /// The client's next endpoint to `peer`.
    pub(super) fn make_endpoint(&mut self, peer: PeerId) -> EndpointId {
        let state = &mut **self;
        let (Endpoints { all, made, .. }, engine) =
            (&mut state.endpoints, state.worker.core.lock());
        if made.len() > 2 * engine.places() {
            // The client may still hold one that it has made.
            all.retain(|id, entry| engine.knows(id.peer) || entry.is_made);
            let held = FxHashSet::from_iter(all.keys().map(|id| id.peer));
            made.retain(|peer, _| engine.knows(*peer) || held.contains(peer));
        }
        let count = made.entry(peer).or_default();
        *count += 1;
        let id = EndpointId { peer, number: (*count - 1) % NUMBERS };
        drop(engine);
        self.endpoint(id).is_made = true;
        id
    }

    fn configure(&mut self, id: EndpointId, params: Fields<ucp_ep_params_t>) {
        let entry = self.endpoint(id);
        entry.on_error = params.err_handler().get().or(entry.on_error);
        entry.user_data = params.user_data().get().unwrap_or(entry.user_data);
        entry.handles_errors |=
            params.err_mode().get().is_some_and(|it| it != UCP_ERR_HANDLING_MODE_NONE);
        if entry.handles_errors || entry.on_error.is_some() {
            // Only an open link can tell of the peer's death.
            _ = self.run(|engine| engine.dial(id.peer));
        }
        // That may have happened already.
        self.endpoints.losses = 0;
    }

    /// Tells each endpoint of a lost peer, once that peer's last messages have been handled.
    #[cold]
    pub(super) fn report_losses(&mut self) -> u32 {
        let state = &mut **self;
        let engine = state.worker.core.lock();
        let untold = state.endpoints.all.iter().filter(|(_, entry)| entry.failure.is_none());
        let lost =
            Vec::from_iter(untold.filter_map(|(&id, _)| Some((id, engine.loss(id.peer)?.clone()))));
        let (gone, draining): (Vec<_>, Vec<_>) =
            lost.into_iter().partition(|(id, _)| engine.is_gone(id.peer));
        if draining.is_empty() {
            state.endpoints.losses = engine.losses();
        }
        drop(engine);
        gone.iter().for_each(|(id, loss)| self.fail(*id, loss));
        gone.len() as u32
    }

    /// Any callback may close any endpoint.
    fn fail(&mut self, id: EndpointId, loss: &Loss) {
        let status = Status::of_loss(loss);
        let Some(entry) = self.endpoints.all.get_mut(&id).filter(|it| it.failure.is_none()) else {
            return;
        };
        entry.failure = Some(status);
        self.end_stream_receives(id, status);
        let Some(entry) = self.endpoints.all.get(&id) else { return };
        match entry.on_error {
            // SAFETY: the client gave both, and nothing of the worker's is used afterwards.
            Some(ucp_err_handler_t { cb: Some(callback), arg }) => unsafe {
                callback(arg, entry.handle(), status)
            },
            // A receive names no source, so nothing else would say why it waits.
            None if !matches!(loss, Loss::Closed | Loss::ClosedHere | Loss::Forgotten) => {
                super::status::warn(format_args!("peer {} {loss}", id.peer.0))
            }
            _ => {}
        }
    }

    /// Frees an endpoint. What waits on its stream is cancelled.
    pub(super) fn remove_endpoint(&mut self, id: EndpointId) {
        self.end_stream_receives(id, Status::CANCELLED);
        if self.endpoints.all.remove(&id).is_some_and(|entry| entry.ends.is_some()) {
            _ = self.run(|engine| engine.close_soon(id.peer, Manner::Flushed));
        }
    }
}

pub(super) unsafe extern "C" fn ucp_ep_create(
    worker: &Worker,
    params: Fields<ucp_ep_params_t>,
    endpoint: Out<'_, Pointer>,
) -> Status {
    Status::of(|| {
        let sends_id =
            params.flags().get().is_some_and(|it| it & UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID != 0);
        let (word, mut worker) = (if sends_id { worker.client_id } else { 0 }, worker.enter());
        let address = params.address().get().filter(|address| !address.is_null());
        // SAFETY: UCP's headers ask for a request that has not been answered, or an address of either kind.
        let id = unsafe {
            if let Some(to) = params.sockaddr().get() {
                worker.connect_to(read_sockaddr(to)?, word)?
            } else if let Some(request) = params.conn_request().get().filter(|it| !it.is_null()) {
                worker.accept(*Box::from_raw(request.cast()))?
            } else {
                let lack =
                    || invalid("ucp_ep_create needs a worker's address, a socket's or a request");
                let peer = worker.worker.connect(&read_address(address.ok_or_else(lack)?)?)?;
                worker.make_endpoint(PeerId(peer.number))
            }
        };
        worker.configure(id, params);
        let entry = worker.endpoint(id);
        entry.name = name_or(params.name(), &format!("peer {}", id.peer.0));
        endpoint.write(entry.handle());
        if entry.stream.has_bytes() {
            worker.note_readable(id);
        }
        Ok(())
    })
}

pub(super) extern "C" fn ucp_ep_modify_nb(
    endpoint: &Endpoint,
    params: Fields<ucp_ep_params_t>,
) -> Pointer {
    endpoint.worker().enter().configure(endpoint.id, params);
    ptr::null_mut()
}
