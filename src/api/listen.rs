//! Services: listening at a host and port, and closing endpoints.

use std::{
    net::{SocketAddr, ToSocketAddrs},
    task::Waker,
};

use super::{Request, Worker};
use crate::{
    engine::{Engine, Manner},
    error::{Error, Result},
    status::Endpoint,
    transport::tcp::{Applicant, ListenerId},
};

/// A port at which clients ask to connect. See [`Worker::listen`].
///
/// Dropping it, or its worker, closes the port and rejects the clients that wait. The endpoints that it has made go on.
#[derive(derive_more::Debug)]
#[debug("Listener({address})")]
pub struct Listener {
    id: ListenerId,
    address: SocketAddr,
    worker: u32,
}

impl Listener {
    /// Where it listens, with the port that the system has chosen in place of 0.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }
}

/// A client that waits for its answer. Any worker of the process may [accept](Worker::accept) it, and dropping it
/// rejects the client.
#[derive(derive_more::Debug)]
#[debug("ConnectionRequest({})", applicant.from)]
#[must_use = "the client is rejected unless it is accepted"]
pub struct ConnectionRequest {
    applicant: Applicant,
}

impl ConnectionRequest {
    /// Where it has called from.
    pub fn peer_addr(&self) -> SocketAddr {
        self.applicant.from
    }

    /// Turns the client down. Its endpoint fails with [`Loss::Rejected`](crate::Loss::Rejected).
    pub fn reject(self) {}
}

/// The longest message of an untrusted client's for which the library finds room by itself.
pub(super) const MOST_FOR_STRANGERS: usize = 16 << 20;
const FOREIGN: Error = Error::Misuse("the listener is another worker's; use that one");

impl Worker {
    /// Listens at a host and port, such as `"0.0.0.0:7000"`, `"[::]:7000"` or `"localhost:0"`.
    ///
    /// ```
    /// # let context = nearwire::Context::new()?;
    /// # let (mut server, mut client) = (context.worker()?, context.worker()?);
    /// let listener = server.listen("127.0.0.1:0")?;
    /// let to_server = client.connect_to(listener.local_addr())?;
    /// let hello = client.start_send(to_server, 1, b"hello".to_vec());
    ///
    /// let request = server.incoming(&listener)?;
    /// let to_client = server.accept(request)?;
    /// assert_eq!(server.recv(to_client, &mut [0; 64])?.len, 5);
    /// server.close(to_client)?;
    /// # client.wait(hello)?;
    /// # Ok::<(), nearwire::Error>(())
    /// ```
    pub fn listen(&mut self, at: impl ToSocketAddrs) -> Result<Listener> {
        let places = resolve(at)?;
        let (id, address) = self.core.run(|engine| engine.listen(&places))??;
        Ok(Listener { id, address, worker: self.id })
    }

    /// Waits for the next client, and makes progress meanwhile.
    pub fn incoming(&mut self, listener: &Listener) -> Result<ConnectionRequest> {
        let found =
            self.wait_with(None, |worker, _| worker.next_request(listener, None).transpose())?;
        found.unwrap_or(Err(Error::Woken))
    }

    /// The next client, if one is waiting. A new one counts as news for [`wait_until`](Self::wait_until) and
    /// [`arm`](Self::arm).
    pub fn try_incoming(&mut self, listener: &Listener) -> Result<Option<ConnectionRequest>> {
        self.progress();
        self.next_request(listener, None)
    }

    /// Lets the client in. If it has gone since, its endpoint soon fails.
    ///
    /// One of the same user and host gets shared memory, and is trusted as any local peer is. Any other gets TCP,
    /// and only the bytes that are sent or [exposed](crate::Window::client_key) to it.
    pub fn accept(&mut self, request: ConnectionRequest) -> Result<Endpoint> {
        self.admit(request, false)
    }

    /// The same for a client that is trusted as a rank is. It may use RDMA, and send far ahead of the receives.
    pub fn accept_trusted(&mut self, request: ConnectionRequest) -> Result<Endpoint> {
        self.admit(request, true)
    }

    /// A new endpoint to the worker that [listens](Self::listen) at a host and port.
    ///
    /// It returns once the name has been looked up. Operations wait until the server has accepted, and fail if it
    /// rejects or cannot be reached.
    pub fn connect_to(&mut self, at: impl ToSocketAddrs) -> Result<Endpoint> {
        let routes = resolve(at)?;
        let peer = self.core.run(|engine| engine.connect_to(routes, 0))??;
        Ok(self.endpoint(peer))
    }

    /// Waits until all that has been sent or put to the endpoint has been delivered, and then frees it.
    ///
    /// The peer gets those messages, and then [`Loss::Closed`](crate::Loss::Closed). Its own that nobody here has
    /// received are discarded, and receives that name it fail. So does any later use of the endpoint, though
    /// [`connect`](Self::connect) gives a new one. Closing one that has failed is no error.
    pub fn close(&mut self, endpoint: Endpoint) -> Result<()> {
        self.complete(|engine| engine.start_close(engine.peer(endpoint)?, Manner::Graceful))
            .map(drop)
    }

    /// Starts to [`close`](Self::close) the endpoint. A handler may do this.
    pub fn start_close(&mut self, endpoint: Endpoint) -> Request<()> {
        self.start_raw(|engine| engine.start_close(engine.peer(endpoint)?, Manner::Graceful))
    }

    /// Closes the endpoint at once, or in a handler, once that has returned. Its unfinished operations fail, and
    /// what is on its way may be lost.
    pub fn abort(&mut self, endpoint: Endpoint) -> Result<()> {
        Ok(self.core.enter(|engine| engine.close_soon(engine.peer(endpoint)?, Manner::Abrupt))?)
    }

    pub(crate) fn next_request(
        &mut self,
        listener: &Listener,
        waker: Option<&Waker>,
    ) -> Result<Option<ConnectionRequest>> {
        (listener.worker == self.id).then_some(()).ok_or(FOREIGN)?;
        let applicant =
            self.core.run(|engine: &mut Engine| engine.next_applicant(&listener.id, waker))?;
        Ok(applicant.map(|applicant| ConnectionRequest { applicant }))
    }

    fn admit(&mut self, request: ConnectionRequest, is_trusted: bool) -> Result<Endpoint> {
        let peer = self.core.run(|engine| engine.accept(request.applicant, is_trusted))??;
        Ok(self.endpoint(peer))
    }
}

fn resolve(at: impl ToSocketAddrs) -> Result<Vec<SocketAddr>> {
    let cure = "give a host and a port, as in localhost:7000 or [::1]:7000";
    let places = Vec::from_iter(
        at.to_socket_addrs().map_err(|error| Error::Address(format!("{error}; {cure}")))?,
    );
    if places.is_empty() {
        Err(Error::Address(format!("it names no host; {cure}")))
    } else {
        Ok(places)
    }
}
