//! Listeners, and connections by host and port.

use std::{net::SocketAddr, task::Waker};

use super::{parts::Engine, refusal::Refusal};
use crate::{
    error::{Error, Result},
    protocol::PeerId,
    transport::tcp::{Applicant, ListenerId, Tcp},
};

impl Engine {
    /// At the first of `places` that works. It also gives the port, if that was left to the system.
    pub(crate) fn listen(&mut self, places: &[SocketAddr]) -> Result<(ListenerId, SocketAddr)> {
        self.tcp()?.listen(places).map_err(Error::system("listen"))
    }

    /// The listener's next client. If there is none, `waker` is woken when there may be.
    pub(crate) fn next_applicant(
        &mut self,
        listener: &ListenerId,
        waker: Option<&Waker>,
    ) -> Option<Applicant> {
        let applicant = self.base.transport.tcp_mut()?.next_applicant(listener);
        let waker = waker.filter(|waker| {
            applicant.is_none() && !self.awaiting_clients.iter().any(|it| it.will_wake(waker))
        });
        self.awaiting_clients.extend(waker.cloned());
        applicant
    }

    /// The client `is_trusted`, or else as the settings say.
    pub(crate) fn accept(&mut self, applicant: Applicant, is_trusted: bool) -> Result<PeerId> {
        self.tcp()?;
        let peer = self.base.transport.accept(applicant, is_trusted || self.trusts_clients);
        Ok(self.admit_dialled(peer)?)
    }

    /// Starts to connect to a listener at any of `routes`, whose owner is given `word`.
    pub(crate) fn connect_to(&mut self, routes: Vec<SocketAddr>, word: u64) -> Result<PeerId> {
        self.tcp()?;
        let peer = self.base.transport.dial_listener(routes, word);
        Ok(self.admit_dialled(peer)?)
    }

    /// Our end of the peer's TCP connection, if it has one now.
    pub(crate) fn near_end(&self, peer: PeerId) -> Option<SocketAddr> {
        self.base.transport.remote().tcp.as_ref()?.near_end(peer)
    }

    /// Whether a listener has let the peer in without trusting it.
    pub(crate) fn is_untrusted(&self, peer: PeerId) -> bool {
        self.base.transport.remote().is_client(peer) && !self.base.protocol.is_trusted(peer)
    }

    fn admit_dialled(&mut self, peer: Option<PeerId>) -> Result<PeerId, Refusal> {
        let peer = peer.ok_or(Refusal::TooManyPeers)?;
        self.base.admit(peer);
        self.base.peers.set_dialled(peer);
        self.handle_events();
        Ok(peer)
    }

    fn tcp(&mut self) -> Result<&mut Tcp> {
        let remote = self.base.transport.remote();
        let why = remote
            .tcp
            .is_none()
            .then(|| format!("a listener and its clients need TCP, but {}", remote.why_no_tcp()));
        self.base.transport.tcp_mut().ok_or_else(|| Error::Setting(why.unwrap_or_default()))
    }
}
