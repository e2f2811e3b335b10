//! Lanes and the `rdma` mover on devices that work. These also run on a user's own hardware.
#![allow(unsafe_code)]

use std::{process::Command, time::Duration};

use nearwire::{Config, Context, Error, Loss, Mover, SharedWorker, rdma};
use rustix::{
    process::{Resource, Rlimit, setrlimit},
    thread::{CapabilitySet, capabilities, set_capabilities},
};

use crate::common::{
    Host, Job, KIB, MIB, Memory, Rank, board,
    machine::{self, need_devices, need_guest},
    pattern, system,
};

/// For tests that wait it out. It bounds the first handshake too, which a loaded emulator draws out.
pub const TIMEOUT: &str = "5s";

/// Ranks that treat each other as remote.
pub fn remote<'a>(job: Job<'a>) -> Job<'a> {
    job.env("NEARWIRE_LANES", "rdma")
}

/// The same for two, each with its own half of the guest's devices.
pub fn apart<'a>(job: Job<'a>) -> Job<'a> {
    let share =
        |job: Job<'a>, index| job.env_of(index, "NEARWIRE_DEVICES", machine::devices_of(index, 2));
    (0..2).fold(remote(job), share)
}

pub fn limit_memlock(bytes: usize) {
    let limit = Some(bytes as u64);
    setrlimit(Resource::Memlock, Rlimit { current: limit, maximum: limit }).unwrap();
    let mut held = capabilities(None).unwrap();
    held.effective.remove(CapabilitySet::IPC_LOCK);
    set_capabilities(None, held).unwrap();
}

pub fn pinned_bytes() -> usize {
    system::proc_field("/proc/self/status", "VmPin").parse::<usize>().unwrap() * KIB
}

/// The reliable queue pairs that this thread has made.
pub fn queue_pairs() -> usize {
    let pid = rustix::thread::gettid().as_raw_nonzero().to_string();
    let shown = Command::new("rdma").args(["resource", "show", "qp", "pid", &pid]).output();
    String::from_utf8_lossy(&shown.unwrap().stdout).matches("type RC").count()
}

#[test]
fn large_messages_are_read_from_every_kind_of_memory_over_every_rail() {
    if !need_devices(1) {
        return;
    }
    const LEN: usize = 2 * MIB + 5;
    let kinds = |rank: &Rank| -> [Box<dyn std::ops::DerefMut<Target = [u8]>>; 3] {
        let registered = Box::new(rank.register(vec![0; LEN]).unwrap());
        [Memory::Heap.zeroed(&rank.context, LEN), registered, Box::new(vec![0; LEN])]
    };
    apart(Job::new())
        .rank(|rank| {
            let peer = rank.greet(1);
            for (seed, mut bytes) in (0..).zip(kinds(rank)) {
                pattern::fill(seed, &mut bytes);
                rank.send(peer, seed, &bytes).unwrap();
            }
        })
        .rank(|rank| {
            let peer = rank.greet(0);
            for (seed, mut room) in (0..).zip(kinds(rank).into_iter().rev()) {
                rank.recv((peer, seed), &mut room).unwrap();
                pattern::check(seed, &room);
            }
            let stats = rank.stats(peer).unwrap();
            assert_eq!((stats.moved(Mover::Rdma).bytes, stats.fallbacks), (3 * LEN as u64, 0));
            assert_eq!(stats.rails.iter().map(|rail| rail.bytes).sum::<u64>(), 3 * LEN as u64);
            assert!(
                !machine::is_guest() || stats.rails.iter().all(|rail| rail.bytes != 0),
                "{stats:?}"
            );
        })
        .run();
}

#[test]
fn a_registered_buffer_is_read_while_its_sender_makes_no_call() {
    if !need_devices(1) {
        return;
    }
    apart(Job::new().without_service())
        .rank(|rank| {
            let peer = rank.greet(1);
            let message = rank.register(pattern::new(1, MIB)).unwrap();
            let send = rank.start_send(peer, 1, message);
            board::wait("received");
            rank.wait(send).unwrap();
        })
        .rank(|rank| {
            let peer = rank.greet(0);
            rank.get(peer, 1, MIB);
            board::announce("received");
        })
        .run();
}

#[test]
fn a_registration_ends_with_its_value_or_with_no_cache_its_message() {
    if !need_devices(1) {
        return;
    }
    const LEN: usize = 4 * MIB;
    let role = |rank: &mut Rank| {
        let peer = rank.greet(1 - rank.index);
        let before = pinned_bytes();
        // The allocator maps these afresh each time, mostly at the same address.
        for (seed, memory) in (0..).zip([Memory::Malloc, Memory::Heap].repeat(2)) {
            let mut bytes = memory.zeroed(&rank.context, LEN);
            if rank.index == 0 {
                pattern::fill(seed, &mut bytes);
                rank.send(peer, seed, &bytes).unwrap();
            } else {
                rank.recv((peer, seed), &mut bytes).unwrap();
                pattern::check(seed, &bytes);
            }
            assert_eq!(pinned_bytes() >= before + LEN, memory == Memory::Heap);
        }
        assert!(pinned_bytes() < before + LEN);
        let buffer = rank.register(rank.buffer(LEN).unwrap()).unwrap().into_inner();
        assert!(pinned_bytes() >= before + buffer.len(), "a buffer keeps its own");
    };
    // More rails would pin more slots as they open.
    let job = Job::new().env("NEARWIRE_DEVICES", &machine::devices()[0]);
    let job = job.env("NEARWIRE_REGISTRATION_CACHE", "0");
    remote(job).env("MALLOC_MMAP_THRESHOLD_", "65536").rank(role).rank(role).run();
}

#[test]
fn a_message_of_4088_bytes_is_read_where_the_device_put_it() {
    if !need_devices(1) {
        return;
    }
    apart(Job::new())
        .rank(|rank| {
            let peer = rank.greet(1);
            for seed in 0..20 {
                rank.send_with(peer, seed, 4088, |room| pattern::fill(seed, room)).unwrap();
                rank.get(peer, seed, 0);
            }
        })
        .rank(|rank| {
            let peer = rank.greet(0);
            let mut places = Vec::new();
            for seed in 0..20 {
                rank.recv_with(peer, |_, bytes| {
                    pattern::check(seed, bytes);
                    places.push(bytes.as_ptr().addr());
                })
                .unwrap();
                rank.put(peer, seed, 0);
            }
            // A copy would be in one staging buffer, or stored.
            places.dedup();
            assert_eq!((places.len(), rank.stats(peer).unwrap().unexpected_bytes), (20, 0));
            assert!(places.iter().filter(|place| *place % 64 == 0).count() >= 19);
        })
        .run();
}

#[test]
fn a_busy_peer_is_not_dead_even_with_all_its_slots_full() {
    if !need_devices(1) {
        return;
    }
    const COUNT: u64 = 1500;
    // Longer than a queue pair's retries and the timeout together. After the second, a software
    // queue pair is suspected of being stuck, and may be replaced.
    for busy in [11, 17] {
        apart(Job::case(busy).without_service())
            .env("NEARWIRE_RDMA_TIMEOUT", TIMEOUT)
            .rank(|rank| {
                let peer = rank.greet(1);
                (0..COUNT).for_each(|tag| rank.put(peer, tag, 100));
                assert!(board::has("awake"), "the flood was too small to be held up");
                let rails = rank.stats(peer).unwrap().rails;
                assert!(busy > 11 || rails.iter().all(|rail| rail.failures == 0));
            })
            .rank(|rank| {
                let peer = rank.greet(0);
                std::thread::sleep(Duration::from_secs(busy));
                board::announce("awake");
                (0..COUNT).for_each(|tag| rank.get(peer, tag, 100));
            })
            .run();
    }
}

#[test]
fn a_killed_peer_fails_its_endpoint_and_no_other() {
    if !need_devices(1) {
        return;
    }
    remote(Job::new())
        .env("NEARWIRE_RDMA_TIMEOUT", TIMEOUT)
        .rank(|rank| {
            let (victim, other) = (rank.greet(1), rank.greet(2));
            rank.put(victim, 1, 0);
            let error = rank.recv(victim, &mut []).unwrap_err();
            assert!(matches!(error, Error::Peer { cause: Loss::Unreachable(_), .. }), "{error}");
            rank.put(other, 1, MIB);
        })
        .rank(|rank| {
            let peer = rank.greet(0);
            rank.get(peer, 1, 0);
            system::die()
        })
        .rank(|rank| {
            let peer = rank.greet(0);
            rank.get(peer, 1, MIB);
        })
        .run();
}

/// Nothing arrives from a dead machine, so only the timers of the probes can end these sleeps.
#[test]
fn a_sleeper_of_every_kind_learns_of_a_killed_peer() {
    if !need_devices(1) {
        return;
    }
    for how in ["host", "shared", "future"] {
        let sleeper = |rank: &mut Rank| {
            let victim = rank.greet(1);
            rank.put(victim, 1, 0);
            let error = if how == "host" {
                let request = rank.start_recv(victim, Vec::new());
                Host::new(rank).finish(rank, request).unwrap_err()
            } else {
                let wait = |shared: &SharedWorker| {
                    let receive = shared.recv(victim, Vec::new());
                    #[cfg(feature = "tokio")]
                    if how == "future" {
                        let mut tokio = tokio::runtime::Builder::new_current_thread();
                        let tokio = tokio.enable_io().build().unwrap();
                        tokio.spawn(shared.drive_on_tokio());
                        return tokio.block_on(receive);
                    }
                    receive.wait()
                };
                rank.share(wait).unwrap().unwrap_err().error
            };
            assert!(matches!(error, Error::Peer { cause: Loss::Unreachable(_), .. }), "{error}");
        };
        let victim = |rank: &mut Rank| {
            let peer = rank.greet(0);
            rank.get(peer, 1, 0);
            // Until its last answers have been acknowledged.
            rank.serve_for(Duration::from_millis(200));
            system::die()
        };
        remote(Job::case(how))
            .env("NEARWIRE_RDMA_TIMEOUT", TIMEOUT)
            .rank(sleeper)
            .rank(victim)
            .run();
    }
}

#[test]
fn an_idle_peer_costs_one_link_and_no_buffer() {
    if !(need_guest() && need_devices(1)) {
        return;
    }
    const PEERS: usize = 12;
    remote(Job::new().without_service())
        .env("NEARWIRE_DEVICES", "rxe0,rxe1")
        .rank(|rank| {
            let mut pinned = 0;
            for index in 0..PEERS {
                let peer = rank.connect(&board::read(&format!("peer-{index}"))).unwrap();
                rank.put(peer, 1, 8);
                rank.get(peer, 1, 8);
                if index == 1 {
                    pinned = pinned_bytes();
                }
            }
            // Spare ones from a slow first call are destroyed after a moment.
            rank.serve_for(Duration::from_secs(1));
            // A software link has a second one, for its keepalives.
            assert_eq!(queue_pairs(), 2 * PEERS);
            // The other rail may have been given its slots, but no peer has any.
            assert!(pinned_bytes() <= 2 * pinned);
            board::announce("counted");
        })
        .process(|| {
            let context = Context::new().unwrap();
            let mut workers = Vec::from_iter((0..PEERS).map(|_| context.worker().unwrap()));
            for (index, worker) in workers.iter_mut().enumerate() {
                board::write(&format!("peer-{index}"), worker.address());
                let mut bytes = [0; 8];
                let status = worker.recv(1, &mut bytes).unwrap();
                worker.send(status.source, 1, &bytes).unwrap();
            }
            board::wait("counted");
        })
        .run();
}

#[test]
fn under_a_low_memlock_limit_large_messages_are_staged() {
    if !need_devices(1) {
        return;
    }
    for limited in 0..2 {
        let role = move |index: usize| {
            if index == limited {
                limit_memlock(MIB);
            }
            let rank = &mut Rank::new(index);
            let peer = rank.greet(1 - index);
            if index == 0 {
                rank.put(peer, 1, 2 * MIB);
            } else {
                rank.get(peer, 1, 2 * MIB);
                assert_eq!(rank.stats(peer).unwrap().moved(Mover::Ring).bytes, 2 * MIB as u64);
            }
            let refused = rank.register(vec![0; 2 * MIB]).err().map(|error| error.to_string());
            assert_eq!(refused.is_some_and(|why| why.contains("1024 KiB")), index == limited);
        };
        remote(Job::case(limited))
            .env("NEARWIRE_DEVICES", &machine::devices()[0])
            .process(move || role(0))
            .process(move || role(1))
            .run_then(|said| assert_eq!(said.matches("ulimit -l").count(), 1, "{said}"));
    }
}

#[test]
fn a_process_that_may_lock_any_memory_gets_all_its_slots_under_a_low_limit() {
    if !(need_guest() && need_devices(1)) {
        return;
    }
    let role = |index: usize| {
        let limit = Some(64 * KIB as u64);
        setrlimit(Resource::Memlock, Rlimit { current: limit, maximum: limit }).unwrap();
        let rank = &mut Rank::new(index);
        rank.greet(1 - index);
        assert!(pinned_bytes() >= 512 * 8 * KIB, "{} bytes", pinned_bytes());
    };
    let job = remote(Job::new()).env("NEARWIRE_DEVICES", "rxe0");
    let job = job.env("NEARWIRE_TRAFFIC_CLASS", "98").env("NEARWIRE_SL", "3");
    job.process(|| role(0)).process(|| role(1)).run();
}

#[test]
fn with_no_lockable_memory_a_local_job_is_silent_and_a_remote_peer_names_the_limit() {
    if !need_devices(1) {
        return;
    }
    let local = |index: usize| {
        limit_memlock(0);
        let rank = &mut Rank::new(index);
        let peer = rank.greet(1 - index);
        if index == 0 {
            rank.put(peer, 1, MIB)
        } else {
            rank.get(peer, 1, MIB)
        }

        let far = rank.connect(&Rank::address_of(2)).unwrap();
        let error = rank.send(far, 1, &[]).unwrap_err().to_string();
        assert!(error.contains("memlock limit is 0 KiB"), "{error}");
        let context =
            Context::with_config(Config::default().set("NEARWIRE_LANES", "rdma").unwrap());
        let error = context.unwrap().worker().unwrap_err().to_string();
        assert!(error.contains("ulimit -l"), "{error}");
    };
    let far = || {
        let context =
            Context::with_config(Config::default().set("NEARWIRE_LANES", "rdma").unwrap());
        board::write("address-2", context.unwrap().worker().unwrap().address());
    };
    let job = Job::new().process(|| local(0)).process(|| local(1)).process(far);
    job.run_then(|said| assert!(!said.contains("nearwire"), "{said}"));
}

#[test]
fn a_fork_in_the_middle_of_a_message_leaves_the_parent_unharmed() {
    if !need_devices(1) {
        return;
    }
    apart(Job::new())
        .rank(|rank| {
            let peer = rank.greet(1);
            (1..3).for_each(|tag| rank.put(peer, tag, MIB));
        })
        .process(|| {
            let mut rank = Rank::new(1);
            let peer = rank.greet(0);
            rank.await_arrival(peer, 1);
            let receive = rank.start_recv((peer, 1), vec![0; MIB]);
            let registered = rank.register(vec![0; MIB]).unwrap();
            let (child, (mut rank, mut registered)) =
                system::fork((rank, registered), |inherited| {
                    drop(inherited);
                    Context::new().unwrap().worker().unwrap();
                });
            let ended =
                rustix::process::waitpid(Some(child), rustix::process::WaitOptions::empty());
            assert_eq!(ended.unwrap().unwrap().1.exit_status(), Some(0));
            pattern::check(1, &rank.wait(receive).unwrap().1);
            rank.recv((peer, 2), &mut registered).unwrap();
            pattern::check(2, &registered);
            assert_eq!(rank.stats(peer).unwrap().moved(Mover::Rdma).messages, 2);
        })
        .run();
}

#[test]
fn devices_are_listed_chosen_and_refused_by_name() {
    if !(need_guest() && need_devices(3)) {
        return;
    }
    let config = |devices| Config::default().set("NEARWIRE_DEVICES", devices).unwrap();
    let ports = rdma::ports(&config(" RXE2:1, rxe0\r\n")).unwrap();
    let used = ports.iter().filter(|port| port.unused.is_none()).map(|port| {
        (port.device.as_str(), port.kind, port.addresses[0].to_string(), port.mtu, port.software)
    });
    let expected = [("rxe2", "10.77.0.3"), ("rxe0", "10.77.0.1")];
    assert!(
        used.eq(expected.map(|(name, ip)| (name, "RoCE v2", ip.into(), 4096, true))),
        "{ports:?}"
    );
    for wrong in ["mlx5_0", "rxe0:2"] {
        let error = Context::with_config(config(wrong)).unwrap_err().to_string();
        assert!(error.contains(&format!("there is no {wrong} (valid: rxe0:1, ")), "{error}");
    }
}
