//! The cache keeps within its bound, and within the memlock limit.

use rustix::param::page_size;

use super::{replace::Pages, *};
use crate::rdma::cache::table::{MOST_ENTRIES, MOST_PASSED};

fn buffers<const COUNT: usize>() -> [Range<usize>; COUNT] {
    std::array::from_fn(|_| Pages::new(LEN).addresses())
}

#[test]
fn the_least_recently_used_entry_goes_first_and_none_goes_while_in_use() {
    alone(|| {
        let (device, [a, b, c]) = (Device::new(), buffers());
        let registry = device.registry(2 * LEN);
        let found = [&a, &b, &a, &c, &a, &b].map(|bytes| hits(&registry, bytes));
        assert_eq!((found, device.locked()), ([false, false, true, false, true, false], 2 * LEN));

        let held = [pin(&registry, &a), pin(&registry, &b)];
        assert!(registry.cached(c.start, LEN).is_none() && !hits(&registry, &c));
        drop(held);
        let long = Pages::new(3 * LEN).addresses();
        assert!(!hits(&registry, &long) && hits(&registry, &a) && hits(&registry, &b));
        drop(registry);
        assert_eq!(device.locked(), 0);
    });
}

#[test]
fn a_search_for_room_is_short_and_the_next_goes_on_from_there() {
    alone(|| {
        let registry = Device::new().registry((MOST_PASSED + 1) * LEN);
        let _held = buffers::<MOST_PASSED>().map(|bytes| pin(&registry, &bytes));
        let [idle, new] = buffers();
        pin(&registry, &idle);
        assert_eq!([(); 3].map(|()| hits(&registry, &new)), [false, false, true]);
    });
}

#[test]
fn an_entry_replaces_those_within_it_and_leaves_those_that_it_overlaps() {
    alone(|| {
        let (registry, start) = (registry(), Pages::new(5 * LEN).addresses().start);
        let part = |from: usize, to: usize| start + from * LEN..start + to * LEN;
        for bytes in [part(1, 2), part(2, 3), part(3, 5), part(0, 4)] {
            assert!(!hits(&registry, &bytes));
        }
        assert_eq!((registry.cache_stats().entries, registry.cache_stats().bytes), (2, 6 * LEN));
        assert!(hits(&registry, &part(2, 4)) && hits(&registry, &part(4, 5)));
        assert!(!hits(&registry, &part(2, 5)));
    });
}

#[test]
fn the_count_of_entries_is_bounded_too() {
    alone(|| {
        let (registry, bytes) = (registry(), Pages::new((MOST_ENTRIES + 9) * page_size()));
        bytes.addresses().step_by(page_size()).for_each(|at| drop(pin(&registry, &(at..at + 1))));
        assert_eq!(registry.cache_stats().entries, MOST_ENTRIES);
    });
}

#[test]
fn idle_entries_of_any_context_make_way_when_memlock_refuses() {
    alone(|| {
        let (device, [a, b, c, d]) = (Device { memlock: 2 * LEN, ..Device::new() }, buffers());
        let [one, other] = [(); 2].map(|()| device.registry(usize::MAX));
        let (_held, _) = (pin(&one, &a), hits(&one, &b));
        let _window = other.pin(c.start, LEN, Access::Window).unwrap();
        assert!(hits(&one, &a) && one.cover(d.start, LEN, Access::Source).is_err());
    });
}

#[test]
fn the_buffers_of_a_collective_stay_registered_after_its_call() {
    alone(|| {
        let (registry, mut pages) = (registry(), Pages::new(LEN));
        let start = pages.addresses().start;
        for _ in 0..3 {
            let _call = registry.register_for_call(pages.bytes(), Access::Buffer).unwrap();
            [start, start + LEN / 2].into_iter().for_each(|at| drop(pin(&registry, &(at..at + 9))));
        }
        assert_eq!((registry.cache_stats().misses, registry.cache_stats().hits), (1, 2));
    });
}

#[test]
fn with_a_bound_of_zero_or_no_service_thread_nothing_stays_registered() {
    for (name, value) in [("NEARWIRE_REGISTRATION_CACHE", "0"), ("NEARWIRE_SERVICE", "off")] {
        let (device, [bytes]) = (Device::new(), buffers());
        let registry =
            Registry::caching(device.clone(), &Config::default().set(name, value).unwrap());
        assert!(!hits(&registry, &bytes) && device.locked() == 0);
        assert!(registry.cache_stats().unused.unwrap().contains(&format!("{name} is {value}")));
    }
}

#[test]
fn a_gpu_driver_that_shares_ordinary_memory_is_noticed() {
    let modules = tempfile::tempdir().unwrap();
    let is_noticed = || super::super::gpus_may_share_memory(modules.path());
    assert!(!is_noticed());
    std::fs::create_dir(modules.path().join("nvidia")).unwrap();
    assert!(is_noticed());
    let parameters = modules.path().join("nvidia_uvm/parameters");
    std::fs::create_dir_all(&parameters).unwrap();
    for (switch, expected) in [("N\n", true), ("Y\n", false)] {
        std::fs::write(parameters.join("uvm_disable_hmm"), switch).unwrap();
        assert_eq!(is_noticed(), expected);
    }
}
