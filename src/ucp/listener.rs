//! Listeners, and endpoints by host and port. Each such endpoint has a peer to itself, which ends with it.

use std::{io, net::SocketAddr, ptr};

use rustix::net::{SocketAddrAny, addr::SocketAddrArg};

use super::{
    abi::*,
    endpoint::EndpointId,
    status::{Answer, Status, fail, invalid, warn},
    worker::{Entered, Worker},
};
use crate::{
    Error,
    engine::Manner,
    protocol::PeerId,
    transport::tcp::{Applicant, ListenerId},
};

/// What an untrusted client may make us hold, in one message or in its stream.
pub(super) const MOST_FOR_STRANGERS: usize = 256 << 20;

pub(super) struct Listener {
    id: ListenerId,
    address: SocketAddr,
    worker: *const Worker,
    /// It is given a request, or if `accepts`, an endpoint.
    handler: ucp_listener_conn_handler_t,
    accepts: bool,
}

impl Entered<'_> {
    /// Tells the client of each new request, and says how many there were.
    #[inline(never)]
    pub(super) fn run_listeners(&mut self) -> u32 {
        let (mut at, mut count) = (0, 0);
        // A callback may destroy any listener.
        while let state = &mut **self
            && let Some(listener) = state.listeners.get(at)
        {
            let Some(applicant) = state.worker.core.lock().next_applicant(&listener.id, None)
            else {
                at += 1;
                continue;
            };
            let (ucp_listener_conn_handler_t { cb, arg }, accepts) =
                (listener.handler, listener.accepts);
            let handle = match accepts {
                true => self.accept(applicant).map(|id| self.endpoint(id).handle()),
                false => Ok(Box::into_raw(Box::new(applicant)).cast()),
            };
            // SAFETY: the client gave both, and nothing of the worker's is borrowed.
            cb.zip(handle.ok()).into_iter().for_each(|(callback, it)| unsafe { callback(it, arg) });
            count += 1;
        }
        count
    }

    pub(super) fn accept(&mut self, applicant: Applicant) -> Answer<EndpointId> {
        let from = applicant.from;
        let peer = self.run(|engine| engine.accept(applicant, false))??;
        Ok(self.add_connection(peer, from))
    }

    pub(super) fn connect_to(&mut self, to: SocketAddr, word: u64) -> Answer<EndpointId> {
        let peer = self.run(|engine| engine.connect_to(vec![to], word))??;
        Ok(self.add_connection(peer, to))
    }

    /// Closes the connection of a client that has gone past [`MOST_FOR_STRANGERS`].
    #[cold]
    pub(super) fn turn_out(&mut self, peer: PeerId) {
        warn(
            "a client is turned out, since it has sent over 256 MiB that nothing has asked for; \
              if clients can be trusted, set NEARWIRE_TRUST_CLIENTS=on",
        );
        _ = self.run(|engine| engine.close_soon(peer, Manner::Abrupt));
    }

    fn add_connection(&mut self, peer: PeerId, far: SocketAddr) -> EndpointId {
        let (id, near) = (self.make_endpoint(peer), self.worker.core.lock().near_end(peer));
        self.endpoint(id).ends = Some([near.unwrap_or(far), far]);
        id
    }
}

/// # Safety
/// UCP's headers ask for an address of that length.
pub(super) unsafe fn read_sockaddr(
    ucs_sock_addr_t { addr, addrlen }: ucs_sock_addr_t,
) -> Answer<SocketAddr> {
    let fits = (size_of::<libc::sockaddr_in>()..=size_of::<libc::sockaddr_storage>())
        .contains(&(addrlen as usize));
    // SAFETY: the caller's promise, and the length is one that rustix takes.
    let any =
        (fits && !addr.is_null()).then(|| unsafe { SocketAddrAny::read(addr.cast(), addrlen) });
    let is_whole = |any: &SocketAddrAny| {
        any.address_family() != rustix::net::AddressFamily::INET6
            || addrlen as usize >= size_of::<libc::sockaddr_in6>()
    };
    any.filter(is_whole)
        .and_then(|any| any.try_into().ok())
        .ok_or_else(|| invalid("a socket address must be a whole IPv4 or IPv6 one"))
}

pub(super) fn to_sockaddr(address: SocketAddr) -> libc::sockaddr_storage {
    // SAFETY: zeros are a valid `sockaddr_storage`, and it has room for any address.
    unsafe {
        let mut storage: libc::sockaddr_storage = std::mem::zeroed();
        address.write_sockaddr((&raw mut storage).cast());
        storage
    }
}

pub(super) unsafe extern "C" fn ucp_listener_create(
    worker: &Worker,
    params: Fields<ucp_listener_params_t>,
    handle: Out<'_, *const Listener>,
) -> Status {
    Status::of(|| {
        let (handler, accepts) = match (params.conn_handler().get(), params.accept_handler().get())
        {
            (Some(handler @ ucp_listener_conn_handler_t { cb: Some(_), .. }), None) => {
                (handler, false)
            }
            (None, Some(handler @ ucp_listener_conn_handler_t { cb: Some(_), .. })) => {
                (handler, true)
            }
            _ => {
                return Err(invalid(
                    "ucp_listener_create needs one handler, for requests or for endpoints",
                ));
            }
        };
        let place = params
            .sockaddr()
            .get()
            .ok_or_else(|| invalid("ucp_listener_create needs an address"))?;
        // SAFETY: UCP's headers ask for that.
        let (place, mut entered) = (unsafe { read_sockaddr(place) }?, worker.enter());
        let (id, address) =
            entered.run(|engine| engine.listen(&[place]))?.map_err(|error| match &error {
                // Servers look for a free port by this code.
                Error::System { cause, .. } if cause.kind() == io::ErrorKind::AddrInUse => {
                    fail(UCS_ERR_BUSY, format_args!("{error}; choose another port than {place}"))
                }
                _ => error.into(),
            })?;
        entered.listeners.push(Box::new(Listener { id, address, worker, handler, accepts }));
        handle.write(entered.listeners.last().map_or(ptr::null(), |it| &raw const **it));
        Ok(())
    })
}

/// The handle is a pointer, because it is freed during the call.
pub(super) unsafe extern "C" fn ucp_listener_destroy(listener: *const Listener) {
    // SAFETY: UCP's headers ask for a listener whose worker lives.
    let mut worker = unsafe { &*(*listener).worker }.enter();
    worker.listeners.retain(|other| !ptr::eq(&**other, listener));
}

pub(super) extern "C" fn ucp_listener_query(
    listener: &Listener,
    attr: Fields<ucp_listener_attr_t>,
) -> Status {
    attr.sockaddr().set(to_sockaddr(listener.address));
    Status::OK
}

pub(super) extern "C" fn ucp_listener_reject(
    _listener: Pointer,
    _request: Box<Applicant>,
) -> Status {
    Status::OK
}

pub(super) extern "C" fn ucp_conn_request_query(
    request: &Applicant,
    attr: Fields<ucp_conn_request_attr_t>,
) -> Status {
    attr.client_address().set(to_sockaddr(request.from));
    attr.client_id().set(request.word);
    Status::OK
}
