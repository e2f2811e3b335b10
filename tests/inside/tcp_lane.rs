//! The transport interface is all that a new kind of lane needs: here is one over a TCP socket, with no
//! handshake, wake-up or recovery. The library mounts this file for its unit tests.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    ops::Range,
    sync::Arc,
    time::Duration,
};

use crate::{
    Address, Atomic, Config, Worker,
    engine::Engine,
    numa::Site,
    protocol::{PeerId, Terms, wire::Head},
    route::{Planner, Profile},
    shm::{fork::Origin, lane::CloseReason, ring::Corrupt},
    transport::{
        AnyNode, Event, Lanes, RemoteLanes, Transport,
        local::{Local, Machine},
    },
};

const TERMS: Terms = Terms { frame_payload: 8 << 10, eager_budget: 3 << 20, loans: true };

/// One connected peer. Each frame follows its length.
#[derive(Debug)]
struct Tcp {
    socket: TcpStream,
    peer: Option<PeerId>,
    opened: Option<Event>,
    unsent: Vec<u8>,
    received: Vec<u8>,
    taken: Vec<u8>,
}

impl Tcp {
    fn front(&self) -> Option<&[u8]> {
        let (len, rest) = self.received.split_first_chunk()?;
        rest.get(..usize::from_le_bytes(*len))
    }
}

impl Lanes for Tcp {
    fn dial(&mut self, peer: PeerId) {
        self.opened = Some(Event::Opened(peer, TERMS, Site::Remote));
    }

    fn leave(&mut self, _: PeerId, _: CloseReason) {}

    fn next_event(&mut self) -> Option<Event> {
        self.opened.take()
    }

    fn send_with(
        &mut self,
        _: PeerId,
        head: &Head,
        len: usize,
        write: &mut dyn FnMut(&mut [u8]),
    ) -> bool {
        let has_room = self.unsent.is_empty();
        if has_room {
            let mut payload = vec![0; len];
            write(&mut payload);
            self.unsent =
                [&(head.bytes().len() + len).to_le_bytes(), head.bytes(), &payload].concat();
        }
        let written = self.socket.write(&self.unsent).unwrap_or(0);
        self.unsent.drain(..written);
        has_room
    }

    fn poll(&mut self) -> &[PeerId] {
        let written = self.socket.write(&self.unsent).unwrap_or(0);
        self.unsent.drain(..written);
        _ = self.socket.read_to_end(&mut self.received);
        self.peer.as_slice()
    }

    fn peek(&mut self, _: PeerId) -> Result<Option<&[u8]>, Corrupt> {
        Ok(self.front())
    }

    fn take(&mut self, _: PeerId, range: Range<usize>) -> &[u8] {
        self.taken = self.front().unwrap().to_vec();
        self.received.drain(..size_of::<usize>() + self.taken.len());
        &self.taken[range]
    }

    fn prepare_sleep(&mut self, _: &[PeerId]) {}
}

impl RemoteLanes for Tcp {
    fn advertise(&self, _: &mut Address) {}

    fn introduce(&mut self, peer: PeerId, _: &Address) {
        self.peer = self.peer.or(Some(peer).filter(|&peer| peer != PeerId::OWN));
    }

    fn carries(&self, peer: PeerId) -> bool {
        self.peer == Some(peer)
    }

    fn is_due(&self) -> bool {
        false
    }

    fn tick(&mut self, _: &mut dyn FnMut(&Address) -> PeerId) {}

    fn longest_sleep(&self) -> Duration {
        Duration::from_millis(1)
    }

    fn close(&mut self, _: CloseReason) {}

    fn is_closing(&mut self) -> bool {
        false
    }
}

/// A worker that shared memory does not reach.
fn worker(socket: TcpStream) -> Worker {
    let config = Config::default().set("NEARWIRE_LANES", "rdma").unwrap();
    let machine = Arc::new(Machine::open(config.clone()).unwrap());
    socket.set_nonblocking(true).unwrap();
    let (peer, opened, unsent, received, taken) = Default::default();
    let tcp = Box::new(Tcp { socket, peer, opened, unsent, received, taken });
    let transport =
        Transport::new(AnyNode::Local(Local::new(Arc::clone(&machine), None).unwrap()), vec![tcp]);
    let profile = Arc::new(Profile::of(&config, None).unwrap());
    let planner = Planner::new(&config, profile, machine.topology.here(), Vec::new());
    let engine = Engine::new(transport, &config, planner, Arc::default());
    Worker::new(engine, Arc::clone(&machine.heap), (machine.fences, Origin::here().unwrap()), false)
}

#[test]
fn a_tcp_lane_carries_tags_long_messages_handlers_and_windows() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut client = worker(TcpStream::connect(listener.local_addr().unwrap()).unwrap());
    let mut server = worker(listener.accept().unwrap().0);
    let (to_server, to_client) =
        (client.connect(&server.address()).unwrap(), server.connect(&client.address()).unwrap());
    let (window, long) =
        (server.window(64).unwrap(), Vec::from_iter((0..3 << 20).map(|at| (at % 251) as u8)));
    let remote = client.attach(&window.key()).unwrap();
    server.set_handler(0, |message| {
        let (source, (worker, payload)) = (message.source(), message.split());
        worker.try_send(source, 2, payload).unwrap()
    });
    std::thread::scope(|threads| {
        threads.spawn(|| {
            let mut room = vec![0; long.len()];
            server.recv((to_client, 1), &mut room).unwrap();
            assert!(room == long);
            server.recv((to_client, 3), &mut []).unwrap();
        });
        client.send(to_server, 1, &long).unwrap();
        client.send_active(to_server, 0, &[], b"echo").unwrap();
        assert!(client.recv_with(2, |_, bytes| bytes == b"echo").unwrap());
        client.put_signal(&remote, 8, &[7], (0, Atomic::Add(5))).unwrap();
        assert_eq!(client.fetch(&remote, 0, Atomic::Add(1u64)).unwrap(), 5);
        client.send(to_server, 3, &[]).unwrap();
    });
    assert_eq!((window.load::<u64>(0).unwrap(), window.load::<u64>(8).unwrap()), (6, 7));
}
