//! A kernel never waits for what cannot come, and the host says why.

use nearwire::{
    Config, Context, Error, PutEntry, PutList, Result, WindowError, WindowKey,
    cuda::{Gpu, GpuList},
};

use crate::{
    LEVELS,
    common::{MIB, Rank, board, skip},
    exchange::{Device, Role, Route, Shape, Side, Traffic, meet},
    is_on_gpu, job,
};

/// More than the queue holds.
fn flood(level: &'static str) -> Traffic {
    Traffic { rounds: 1, ..Traffic::new(Role::Multi, Shape(level, 33, 2), &[3 * MIB]) }
}

#[test]
fn a_peer_that_leaves_fails_a_full_queue_a_flush_and_a_wait_at_every_level() {
    let waits = [(Route::Queue, Role::Multi), (Route::Host, Role::Receiver)];
    for (level, (route, part)) in LEVELS.into_iter().flat_map(|level| waits.map(|it| (level, it))) {
        let traffic = flood(level);
        let role = |rank: &mut Rank| {
            let (device, peer) = (Device::open(0), rank.peer(1 - rank.index));
            let side = Side::new(&device, rank, peer, route, &traffic);
            if rank.index == 1 {
                return board::wait("launched");
            }
            let faults = side.play_with(part, |gpu| {
                board::announce("launched");
                crate::exchange::serve(gpu, rank);
            });
            assert!(faults.contains(&"failed"));
            assert!(matches!(side.list.check(rank), Err(Error::Peer { .. })));
            assert!(matches!(side.list.flush(rank), Err(Error::Peer { .. })));
        };
        route.job(level).rank(role).rank(role).run();
    }
}

#[test]
fn a_dropped_window_fails_the_list_and_not_the_endpoint() {
    for route in [Route::Host, Route::Queue] {
        let traffic = flood("grid");
        let role = |rank: &mut Rank| {
            let (device, peer) = (Device::open(0), rank.peer(1 - rank.index));
            let side = Side::new(&device, rank, peer, route, &traffic);
            let side = (rank.index == 0).then_some(side);
            meet(rank, peer);
            if let Some(side) = side {
                assert_eq!(side.play(rank, Role::Multi), ["failed"]);
                assert!(matches!(side.list.check(rank), Err(Error::Window(WindowError::Stale))));
            }
            meet(rank, peer);
        };
        route.job(()).rank(role).rank(role).run();
    }
}

#[test]
fn a_flush_with_no_add_finds_that_its_mapped_window_has_gone() {
    let role = |rank: &mut Rank| {
        let mut traffic = Traffic::new(Role::Multi, Shape("warp", 32, 1), &[16]);
        traffic.parts.truncate(1);
        let (device, peer) = (Device::open(0), rank.peer(1 - rank.index));
        let side = Some(Side::new(&device, rank, peer, Route::Host, &traffic));
        let side = side.filter(|_| rank.index == 0);
        meet(rank, peer);
        // With no bad part, a misuser only flushes.
        side.inspect(|side| assert_eq!(side.play(rank, Role::Misuser), ["failed"]));
        meet(rank, peer);
    };
    Route::Host.job(()).rank(role).rank(role).run();
}

#[test]
fn dropping_memory_under_a_kernel_that_waits_is_an_error_and_no_hang() {
    let role = |rank: &mut Rank| {
        let (device, traffic, own) = (Device::open(0), flood("block"), rank.peer(0));
        let side = Side::new(&device, rank, own, Route::Gpu, &traffic);
        let memory = device.gpu.memory(8).unwrap();
        assert!(side.play_with(Role::Receiver, |_| drop(memory)).contains(&"failed"));
        assert_says(side.list.check(rank), "dropped under a kernel");
    };
    job(()).rank(role).run();
}

#[test]
fn so_it_is_under_a_kernel_on_another_stream() {
    let role = |rank: &mut Rank| {
        let (device, traffic, own) = (Device::open(0), flood("block"), rank.peer(0));
        let side = Side::new(&device, rank, own, Route::Gpu, &traffic);
        let memory = Gpu::open(0).unwrap().memory(8).unwrap();
        assert!(side.play_with(Role::Receiver, |_| drop(memory)).contains(&"failed"));
    };
    job(()).rank(role).run();
}

#[test]
fn dropping_the_worker_ends_a_kernels_wait() {
    let role = || {
        let mut worker = Context::new().unwrap().worker().unwrap();
        let own = worker.connect(&worker.address()).unwrap();
        let (device, traffic) = (Device::open(0), flood("block"));
        let side = Side::new(&device, &mut worker, own, Route::Gpu, &traffic);
        let faults = side.play_with(Role::Receiver, |gpu| {
            drop(worker);
            while !gpu.is_idle().unwrap() {}
        });
        assert!(faults.contains(&"failed"));
    };
    job(()).process(role).run();
}

#[track_caller]
fn assert_says<T>(result: Result<T>, text: &str) {
    let error = result.map(drop).unwrap_err().to_string();
    assert!(error.contains(text), "{error}");
}

fn list_between(rank: &mut Rank, from: u32, to: u32, entry: PutEntry, at: usize) -> Result<()> {
    let (from, to) = (Gpu::open(from)?, Gpu::open(to)?);
    let (source, window) = (from.memory(16)?, to.memory(32)?);
    let key = window.key(rank)?;
    // SAFETY: the list is dropped first.
    unsafe { GpuList::to_gpu(&from, rank, &key, [entry], at, source.span()) }.map(drop)
}

const ENTRY: PutEntry = PutEntry { local: 0, remote: 16, len: 16 };

#[test]
fn a_list_that_cannot_work_is_refused_with_the_cause() {
    let role = |rank: &mut Rank| {
        assert_says(list_between(rank, 0, 999, ENTRY, 0), "CUDA: there is no GPU 999");
        assert_says(list_between(rank, 0, 0, PutEntry { local: 1, ..ENTRY }, 0), "source ends");
        assert_says(list_between(rank, 0, 0, PutEntry { remote: 17, ..ENTRY }, 0), "past the end");
        assert_says(list_between(rank, 0, 0, ENTRY, 4), "misaligned");
        let gpu = Gpu::open(0).unwrap();
        assert_says(gpu.memory(1 << 50), "CUDA: cannot allocate");
        assert_says(gpu.memory(8).unwrap().write(1, &[0; 8]), "past the end");
    };
    job(()).rank(role).run();
}

#[test]
fn a_key_that_claims_a_longer_window_is_never_mapped() {
    let role = |rank: &mut Rank| {
        let (gpu, window) = (Gpu::open(0).unwrap(), rank.window(32).unwrap());
        let mut key = window.key().to_bytes();
        let (body, sum) = key.split_last_chunk_mut().unwrap();
        // The second byte of the length.
        body[14] = 0x20;
        *sum = crc32fast::hash(body).to_le_bytes();
        let remote = rank.attach(&WindowKey::from_bytes(&key).unwrap()).unwrap();
        let list = PutList::new(&remote, [PutEntry { remote: 4096, ..ENTRY }], 0).unwrap();
        let source = gpu.memory(16).unwrap();
        assert_says(GpuList::to_window(&gpu, rank, &list, source.span()), "stale");
    };
    job(()).rank(role).run();
}

#[test]
fn another_gpus_memory_needs_a_link_with_atomics() {
    if is_on_gpu() {
        return skip("it needs the stand-in's three devices");
    }
    let role = |rank: &mut Rank| {
        list_between(rank, 0, 1, ENTRY, 0).unwrap();
        assert_says(list_between(rank, 0, 2, ENTRY, 0), "no atomics");
    };
    job(()).rank(role).run();
}

#[test]
fn the_same_holds_of_a_gpu_that_is_hidden() {
    if is_on_gpu() {
        return skip("it needs the stand-in's three devices");
    }
    let role = || {
        let config = Config::default().set("NEARWIRE_SERVICE", "off").unwrap();
        let mut worker = Context::with_config(config).unwrap().worker().unwrap();
        let (gpu, windows) =
            (Gpu::open(0).unwrap(), [1, 2].map(|it| Gpu::open(it).unwrap().memory(32).unwrap()));
        let source = gpu.memory(16).unwrap();
        // SAFETY: no other thread reads the environment, and each list is dropped first.
        let [near, far] = unsafe {
            std::env::set_var("CUDA_VISIBLE_DEVICES", "0");
            let keys = windows.each_ref().map(|window| window.key(&worker).unwrap());
            keys.map(|key| {
                GpuList::to_gpu(&gpu, &mut worker, &key, [ENTRY], 0, source.span()).map(drop)
            })
        };
        near.unwrap();
        assert_says(far, "no atomics");
    };
    job(()).process(role).run();
}
