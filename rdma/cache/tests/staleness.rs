//! A registration is never used once its addresses have other pages.

use std::{fs, sync::mpsc};

use memmap2::MmapOptions;
use rustix::{
    param::page_size,
    process::{Pid, WaitOptions, waitpid},
};

use super::{
    replace::{Pages, Way},
    *,
};
use crate::rdma::cache::{
    journal::{self, Journal},
    monitor::Monitor,
    refusals,
    userfaultfd::Probe,
};

fn cached(registry: &Registry, pages: &Pages) -> Range<usize> {
    let bytes = pages.addresses();
    assert_eq!([(); 2].map(|()| hits(registry, &bytes)), [false, true]);
    bytes
}

#[test]
fn memory_is_registered_again_whichever_way_its_pages_go() {
    alone(|| {
        for way in Way::ALL {
            let (registries, mut pages) = ([registry(), registry()], way.allocate(LEN));
            let [bytes, _] = registries.each_ref().map(|registry| cached(registry, &pages));
            way.replace(&mut pages);
            // The first has the new mapping watched, which must not make the second's entry valid.
            assert!(registries.iter().all(|registry| !hits(registry, &bytes)), "{way:?}");
            assert_eq!(hits(&registries[0], &bytes), way != Way::AttachOver, "{way:?}");
        }
    });
}

#[test]
fn a_mapping_that_replaces_another_with_no_event_does_not_revive_its_entries() {
    alone(|| {
        let (registry, mut pages) = (registry(), Pages::new(LEN));
        let Range { start, end } = pages.addresses();
        let (lower, upper) = (start..start + LEN / 2, start + LEN / 2..end);
        pin(&registry, &lower);
        Way::AttachAndDetach.replace(&mut pages);
        pin(&registry, &upper);
        assert!(!hits(&registry, &lower));
    });
}

#[test]
fn threads_that_discard_their_pages_at_once_never_find_the_old_ones() {
    alone(|| {
        let registry = registry();
        let work = || {
            let mut pages = Pages::new(LEN);
            for _ in 0..1000 {
                let old = pin(&registry, &pages.addresses());
                Way::DontNeed.replace(&mut pages);
                assert!(!Arc::ptr_eq(&old, &pin(&registry, &pages.addresses())));
            }
        };
        thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(work))));
    });
}

#[test]
fn an_address_that_is_reused_before_its_unmapping_is_read_does_not_pass_for_watched() {
    alone(|| {
        let (monitor, whole) = (Monitor::new().unwrap(), Pages::new(2 * LEN).addresses());
        let upper = whole.start + LEN..whole.end;
        monitor.watch(&whole).unwrap();
        // SAFETY: nothing uses the pages.
        let unmapper = thread::spawn(move || unsafe { libc::munmap(upper.start as *mut _, LEN) });
        // The lower half can grow as soon as the upper has gone, and the new pages are watched too.
        // SAFETY: as above.
        while unsafe { libc::mremap(whole.start as *mut _, LEN, 2 * LEN, 0) } == libc::MAP_FAILED {
            thread::yield_now();
        }
        assert_eq!(monitor.probe(&upper), Probe::EventPending);
        monitor.record_next();
        assert_eq!((unmapper.join().unwrap(), monitor.probe(&upper)), (0, Probe::Watched));
        let mut ranges = Vec::new();
        monitor.journal.since(0, |range| ranges.push(range));
        assert_eq!(ranges, [upper]);
    });
}

#[test]
fn a_reader_waits_for_an_event_that_has_been_read_but_not_recorded() {
    let (journal, (read, has_read), (resume, may_resume)) =
        (&Journal::new(), mpsc::channel(), mpsc::channel());
    thread::scope(move |scope| {
        scope.spawn(move || {
            journal.record(|| {
                read.send(()).unwrap();
                may_resume.recv().unwrap();
                [Some(1..2), None]
            })
        });
        has_read.recv().unwrap();
        journal.await_record(|| _ = resume.send(()));
        assert_eq!(journal.position(), 1);
    });
}

#[test]
fn an_event_counts_though_later_ones_have_overwritten_it() {
    alone(|| {
        let (registry, mut pages, mut other) = (registry(), Pages::new(LEN), Pages::new(LEN));
        let (bytes, _) = (cached(&registry, &pages), cached(&registry, &other));
        Way::DontNeed.replace(&mut pages);
        (0..2 * journal::CAPACITY).for_each(|_| Way::DontNeed.replace(&mut other));
        assert!(!hits(&registry, &bytes));
    });
}

#[test]
fn pages_that_go_while_they_are_being_registered_are_not_kept() {
    alone(|| {
        let (device, mut pages) = (Device::new(), Pages::new(LEN));
        let cache = crate::rdma::cache::Cache::new(&Config::default(), &device).unwrap();
        let start = pages.addresses().start;
        let made = cache.add(start, LEN, |_| {
            let pinned = device.pin(start, LEN, Access::Buffer, 0).unwrap();
            Way::DontNeed.replace(&mut pages);
            // As another thread would, once the event is in the journal.
            cache.process.monitor().unwrap().journal.await_record(thread::yield_now);
            cache.sweep();
            Some(Arc::new(pinned))
        });
        assert!(made.is_some() && cache.find(start, LEN).is_none());
    });
}

#[test]
fn only_entries_that_overlap_the_lost_pages_go_and_a_sweep_deregisters_them() {
    alone(|| {
        let (device, whole) = (Device::new(), Pages::new(3 * LEN).addresses());
        let registry = device.registry(usize::MAX);
        let thirds = [0, 1, 2].map(|at| whole.start + at * LEN..whole.start + (at + 1) * LEN);
        thirds.iter().for_each(|third| drop(pin(&registry, third)));
        // SAFETY: nothing uses the pages.
        assert_eq!(unsafe { libc::munmap(thirds[1].start as *mut _, LEN) }, 0);
        while device.locked() != 2 * LEN {
            registry.sweep();
        }
        assert!(hits(&registry, &thirds[0]) && hits(&registry, &thirds[2]));
    });
}

#[test]
fn files_shared_memory_and_read_only_pages_are_registered_for_each_message() {
    alone(|| {
        let (registry, file) = (registry(), rustix::fs::MemfdFlags::CLOEXEC);
        let file = fs::File::from(rustix::fs::memfd_create("test", file).unwrap());
        file.set_len(LEN as u64).unwrap();
        let options = MmapOptions::new();
        // SAFETY: nothing else has the file.
        let (shared, private) =
            unsafe { (options.map_mut(&file).unwrap(), options.map_copy(&file).unwrap()) };
        let read_only = MmapOptions::new().len(LEN).map_anon().unwrap().make_read_only().unwrap();
        let starts = [shared.as_ptr(), private.as_ptr(), read_only.as_ptr()].map(|it| it.addr());
        for start in starts.repeat(2) {
            assert!(!hits(&registry, &(start..start + LEN)));
        }

        // Ordinary memory that takes such a place is cached before long.
        let bytes = starts[2]..starts[2] + LEN;
        let _writable = read_only.make_mut().unwrap();
        assert!((0..=refusals::USES).any(|_| hits(&registry, &bytes)));
    });
}

#[test]
fn a_buffer_may_span_mappings_and_a_cached_part_does_not_split_one() {
    alone(|| {
        let (registry, whole) = (registry(), Pages::new(4 * LEN).addresses());
        let (start, upper) = (whole.start, whole.start + 2 * LEN);
        // SAFETY: the advice changes no byte.
        assert_eq!(unsafe { libc::madvise(upper as *mut _, 2 * LEN, libc::MADV_DONTDUMP) }, 0);
        let middle = start + LEN + 1..upper + LEN - 1;
        assert_eq!([(); 2].map(|()| hits(&registry, &middle)), [false, true]);
        assert!(hits(&registry, &(start + LEN..upper + page_size())));
        // SAFETY: nothing uses the pages.
        let moved =
            unsafe { libc::mremap(start as *mut _, 2 * LEN, 8 * LEN, libc::MREMAP_MAYMOVE) };
        assert_ne!(moved, libc::MAP_FAILED, "{}", io::Error::last_os_error());
    });
}

#[test]
fn a_forked_child_has_its_own_cache_and_does_not_hold_up_its_parent() {
    alone(|| {
        let (inherited, mut pages) = (registry(), Pages::new(LEN));
        let (bytes, (mut ended, parent)) = (cached(&inherited, &pages), io::pipe().unwrap());
        // SAFETY: the other threads wait, and hold no lock.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let test = std::panic::AssertUnwindSafe(|| {
                drop(parent);
                assert!(!hits(&inherited, &bytes) && !hits(&inherited, &bytes));
                let own = registry();
                cached(&own, &pages);
                Way::DontNeed.replace(&mut pages);
                assert!(!hits(&own, &bytes));
                io::copy(&mut ended, &mut io::sink()).unwrap();
            });
            // SAFETY: ending the process breaks no invariant.
            unsafe { libc::_exit(std::panic::catch_unwind(test).is_err().into()) }
        }
        assert!(hits(&inherited, &bytes));
        drop(inherited);
        Way::Munmap.replace(&mut pages);
        drop(parent);
        let status = waitpid(Pid::from_raw(child), WaitOptions::empty()).unwrap().unwrap().1;
        assert_eq!(status.exit_status(), Some(0));
    });
}

#[test]
fn memory_that_the_program_has_given_its_own_userfaultfd_is_not_cached() {
    alone(|| {
        let (registry, bytes) = (registry(), Pages::new(LEN).addresses());
        let own = Userfaultfd::open().unwrap();
        own.register(&bytes).unwrap();
        assert!(!hits(&registry, &bytes) && !hits(&registry, &bytes));
    });
}

#[test]
fn a_program_that_closes_the_descriptor_loses_the_cache_and_nothing_else() {
    let descriptors = || {
        let links = fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
        let is_one =
            |link: &_| fs::read_link(link).is_ok_and(|it| it.ends_with("anon_inode:[userfaultfd]"));
        let number = |link: std::path::PathBuf| link.file_name()?.to_str()?.parse::<i32>().ok();
        Vec::from_iter(links.filter(is_one).filter_map(number))
    };
    alone(|| {
        let (reader, writer) = io::pipe().unwrap();
        let (registry, mut pages, other) = (registry(), Pages::new(LEN), Pages::new(LEN));
        let (bytes, [ours]) = (cached(&registry, &pages), descriptors()[..].try_into().unwrap());
        // The monitor has kept no copy of the program's files.
        drop(writer);
        io::copy(&mut &reader, &mut io::sink()).unwrap();

        // The number goes to a userfaultfd of the program's, which would accept every call of ours.
        let _own = Userfaultfd::open().unwrap();
        let theirs = descriptors().into_iter().find(|&it| it != ours).unwrap();
        // SAFETY: the cache is meant to survive this.
        assert_eq!(unsafe { libc::dup2(theirs, ours) }, ours);
        (0..2).for_each(|_| Way::DontNeed.replace(&mut pages));
        for bytes in [other.addresses(), other.addresses(), bytes] {
            assert!(!hits(&registry, &bytes));
        }
    });
}

#[test]
fn there_is_no_cache_if_registered_pages_would_be_missing_in_a_child() {
    alone(|| {
        let registry = Device { dont_fork: true, ..Device::new() }.registry(usize::MAX);
        assert!(registry.cache_stats().unused.unwrap().contains("RDMAV_FORK_SAFE"));
    });
}
