//! The kernel's sockets. They have an epoll descriptor of their own, which lies in the node's.

use std::{
    io::{self, IoSlice},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    os::fd::{AsFd, AsRawFd, OwnedFd},
    sync::Arc,
    time::{Duration, Instant},
};

use rustix::{
    event::epoll::EventFlags,
    io::Errno,
    net::{
        self, AddressFamily, RecvFlags, SendAncillaryBuffer, SendFlags, Shutdown, SocketFlags,
        SocketType, sockopt,
    },
    process::{Resource, getrlimit},
};
use slab::Slab;

use super::{
    descriptor::Descriptor,
    sockets::{Interest, Socket, Sockets, silence_limit},
};
use crate::{
    secret,
    shm::{
        fork::Origin,
        poller::{self, Poller, Watched},
    },
};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// A port that is free at one address may be taken at the next.
const PORT_TRIES: usize = 16;

#[derive(Debug)]
pub(crate) struct System {
    sockets: Slab<Watched<Arc<Descriptor>>>,
    poller: Poller,
    /// Closed when descriptors run out, so that a connection can still be accepted and refused.
    spare: Option<OwnedFd>,
    silence: Duration,
    start: Instant,
    origin: Origin,
}

impl System {
    /// A sleep on `node` ends when a socket is ready.
    pub(crate) fn new(node: &Poller, timeout: Duration) -> io::Result<Self> {
        let poller = node.nest()?;
        Ok(Self {
            sockets: Slab::new(),
            spare: Some(poller.as_fd().try_clone_to_owned()?),
            poller,
            silence: silence_limit(timeout),
            start: Instant::now(),
            origin: Origin::here()?,
        })
    }

    /// Opens one port at each of `ips`, or with none, at every address of both families.
    pub(crate) fn open_port(&mut self, ips: &[IpAddr]) -> io::Result<(Vec<Socket>, u16)> {
        let (ips, rest) = match ips {
            [] => (&[Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()][..], &[][..]),
            _ => ips.split_at(1),
        };
        let places = Vec::from_iter(ips.iter().map(|&ip| SocketAddr::new(ip, 0)));
        let bind_all = || -> io::Result<_> {
            let (first, at) = self.bind_any(&places)?;
            let rest = rest.iter().map(|&ip| self.bind(SocketAddr::new(ip, at.port())));
            // An IPv6 address cannot be used for a moment after it has been given.
            let rest = rest.filter(
                |it| !matches!(it, Err(it) if it.kind() == io::ErrorKind::AddrNotAvailable),
            );
            Ok(([Ok(first)].into_iter().chain(rest).collect::<io::Result<Vec<_>>>()?, at.port()))
        };
        let (all, port) =
            (1..PORT_TRIES).find_map(|_| bind_all().ok()).map_or_else(bind_all, Ok)?;
        Ok((all.into_iter().map(|it| self.add(it)).collect::<io::Result<_>>()?, port))
    }

    fn bind_any(&self, places: &[SocketAddr]) -> io::Result<(Descriptor, SocketAddr)> {
        let mut bound = Err(io::ErrorKind::AddrNotAvailable.into());
        for &place in places {
            bound = bound.or_else(|_: io::Error| self.bind(place));
        }
        let socket = bound?;
        let at = net::getsockname(&socket)?.try_into()?;
        Ok((socket, at))
    }

    fn bind(&self, at: SocketAddr) -> io::Result<Descriptor> {
        let socket = self.open(at)?;
        // A server that is started again must not wait for its old connections to expire.
        sockopt::set_socket_reuseaddr(&socket, at.port() != 0)?;
        if at.is_ipv6() {
            sockopt::set_ipv6_v6only(&socket, false)?;
        }
        net::bind(&socket, &at)?;
        net::listen(&socket, i32::MAX)?;
        Ok(socket)
    }

    /// The connections that a listener accepts inherit its options.
    fn open(&self, at: SocketAddr) -> io::Result<Descriptor> {
        let family = if at.is_ipv6() { AddressFamily::INET6 } else { AddressFamily::INET };
        let socket = net::socket_with(family, SocketType::STREAM, FLAGS, None)?;
        // The kernel probes an idle peer, so a worker has no timer for one. It counts whole seconds.
        let seconds = |time: Duration| Duration::from_secs(time.as_secs().clamp(1, 30_000));
        sockopt::set_socket_keepalive(&socket, true)?;
        sockopt::set_tcp_keepidle(&socket, seconds(self.silence / 2))?;
        sockopt::set_tcp_keepintvl(&socket, seconds(self.silence / 8))?;
        sockopt::set_tcp_user_timeout(&socket, self.silence.as_millis().min(i32::MAX as _) as u32)?;
        sockopt::set_tcp_nodelay(&socket, true)?;
        Ok(Descriptor::new(socket, self.origin))
    }

    fn add(&mut self, socket: Descriptor) -> io::Result<Socket> {
        self.adopt(Arc::new(socket))
    }

    #[inline]
    fn get(&self, socket: Socket) -> &Watched<Arc<Descriptor>> {
        &self.sockets[socket.0 as usize]
    }
}

impl Sockets for System {
    fn now(&self) -> Duration {
        self.start.elapsed()
    }

    fn random(&mut self) -> io::Result<[u8; secret::LEN]> {
        secret::random()
    }

    fn limit(&self) -> usize {
        getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize)
    }

    fn listen(&mut self, places: &[SocketAddr]) -> io::Result<(Socket, SocketAddr)> {
        let (socket, at) = self.bind_any(places)?;
        Ok((self.add(socket)?, at))
    }

    fn share(&self, socket: Socket) -> Option<Arc<Descriptor>> {
        Some(Arc::clone(self.get(socket).get()))
    }

    fn forget(&mut self, socket: Socket) {
        self.sockets.remove(socket.0 as usize);
    }

    fn adopt(&mut self, socket: Arc<Descriptor>) -> io::Result<Socket> {
        let place = self.sockets.vacant_entry();
        let number = place.key();
        place.insert(self.poller.watch_urgent(socket, number as u64)?);
        Ok(Socket(number as u32))
    }

    fn accept(&mut self, listener: Socket, apology: &[u8]) -> io::Result<(Socket, SocketAddr)> {
        let accepted = net::acceptfrom_with(self.get(listener), FLAGS);
        if matches!(accepted, Err(Errno::MFILE | Errno::NFILE)) {
            self.spare = None;
            let turn_away = |caller| net::send(caller, apology, SendFlags::NOSIGNAL);
            // With no caller waiting, the kernel still wants a descriptor first.
            let refused = net::accept_with(self.get(listener), FLAGS).and_then(turn_away);
            self.spare = self.poller.as_fd().try_clone_to_owned().ok();
            refused?;
        }
        let (socket, from) = accepted?;
        let from = from.ok_or(Errno::NOTCONN).and_then(SocketAddr::try_from)?;
        Ok((self.add(Descriptor::new(socket, self.origin))?, canonical(from)))
    }

    fn connect(&mut self, to: SocketAddr) -> io::Result<Socket> {
        let socket = self.open(to)?;
        match net::connect(&socket, &to) {
            Ok(()) | Err(Errno::INPROGRESS) => self.add(socket),
            Err(error) => Err(error.into()),
        }
    }

    fn is_connected(&self, socket: Socket) -> bool {
        net::getpeername(self.get(socket)).is_ok()
    }

    fn near_end(&self, socket: Socket) -> Option<SocketAddr> {
        net::getsockname(self.get(socket)).and_then(SocketAddr::try_from).ok().map(canonical)
    }

    fn establish(&mut self, socket: Socket, is_neighbour: &dyn Fn(IpAddr) -> bool) {
        let socket = self.get(socket);
        socket.end_urgency();
        // BBR is made for long paths. Within a subnet, the timer that paces its packets halves the bandwidth.
        if sockopt::tcp_congestion(socket).is_ok_and(|name| name.starts_with("bbr"))
            && let Ok(Some(Ok(far))) =
                net::getpeername(socket).map(|it| it.map(SocketAddr::try_from))
            && is_neighbour(far.ip().to_canonical())
        {
            // Every user is allowed the second.
            _ = sockopt::set_tcp_congestion(socket, "cubic")
                .or_else(|_| sockopt::set_tcp_congestion(socket, "reno"));
        }
    }

    fn close(&mut self, socket: Socket, reset: bool) {
        let socket = self.sockets.remove(socket.0 as usize);
        // Neither can do harm by failing. A listener's handle would keep its port open.
        if reset {
            _ = sockopt::set_socket_linger(&socket, Some(Duration::ZERO));
        } else {
            _ = net::shutdown(&socket, Shutdown::Both);
        }
    }

    fn read(&mut self, socket: Socket, room: &mut [u8]) -> io::Result<usize> {
        Ok(net::recv(self.get(socket), room, RecvFlags::empty())?.0)
    }

    fn write(&mut self, socket: Socket, pieces: &[IoSlice<'_>]) -> io::Result<usize> {
        let (socket, flags) = (self.get(socket), SendFlags::NOSIGNAL);
        Ok(match pieces {
            [piece] => net::send(socket, piece, flags),
            _ => net::sendmsg(socket, pieces, &mut SendAncillaryBuffer::default(), flags),
        }?)
    }

    // These fail only on a connection that has ended, which the next read shows.
    fn coalesce(&mut self, socket: Socket, on: bool) {
        _ = sockopt::set_tcp_nodelay(self.get(socket), !on);
    }

    fn acknowledge_now(&mut self, socket: Socket) {
        _ = sockopt::set_tcp_quickack(self.get(socket), true);
    }

    fn is_delivered(&self, socket: Socket) -> bool {
        let mut unacknowledged: libc::c_int = -1;
        // SAFETY: the kernel writes one `int`. On a socket, this request is `SIOCOUTQ`.
        unsafe {
            libc::ioctl(self.get(socket).as_fd().as_raw_fd(), libc::TIOCOUTQ, &mut unacknowledged)
        };
        unacknowledged == 0
    }

    fn set_interest(&mut self, socket: Socket, interest: Interest) {
        let flags = match interest {
            Interest::Nothing => EventFlags::empty(),
            Interest::Bytes => EventFlags::IN,
            Interest::BytesOrRoom => EventFlags::IN | EventFlags::OUT,
        };
        // Changing an entry needs no memory.
        _ = self.get(socket).change(socket.0.into(), flags);
    }

    fn ready(&mut self) -> (Vec<Socket>, bool) {
        let tokens = self.poller.wait(Duration::ZERO).unwrap_or_default();
        let has_more = tokens.len() == poller::BATCH;
        (tokens.into_iter().map(|token| Socket(token as u32)).collect(), has_more)
    }

    fn arm(&mut self) {
        self.poller.echo_next();
    }
}

impl Drop for System {
    fn drop(&mut self) {
        for number in Vec::from_iter(self.sockets.iter().map(|(number, _)| number)) {
            self.close(Socket(number as u32), false);
        }
    }
}

fn canonical(at: SocketAddr) -> SocketAddr {
    if at.ip() == at.ip().to_canonical() {
        at
    } else {
        SocketAddr::new(at.ip().to_canonical(), at.port())
    }
}
