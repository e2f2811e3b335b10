//! loom runs the shipped lock-free code in every order that the memory model allows.
//!
//! The shipped files are mounted by path, under the names that they have in the library. Only what
//! the kernel provides is swapped: see [`shm`]. Every load of a word may return any value that is
//! not ruled out, a race on plain bytes panics, and so does a sleep that nobody ends.

mod models;
mod race;
#[allow(dead_code, reason = "the models use part of it")]
#[path = "../../src/transport/local/rings.rs"]
mod rings;
#[allow(dead_code, unused_imports, reason = "the models use part of it, and none of its tests")]
mod shm;

/// The names that `rings` takes from the rest of the library.
#[allow(dead_code, reason = "the models send short frames")]
mod protocol {
    #[derive(Clone, Copy, Debug)]
    pub(crate) struct PeerId(pub(crate) u32);

    impl PeerId {
        pub(crate) fn index(self) -> usize {
            self.0 as usize
        }
    }

    pub(crate) mod wire {
        pub(crate) enum Head {
            Short([u8; 24]),
            Long([u8; 56]),
        }

        impl Head {
            pub(crate) fn bytes(&self) -> &[u8] {
                match self {
                    Self::Short(bytes) => bytes,
                    Self::Long(bytes) => bytes,
                }
            }
        }
    }
}

fn main() {
    libtest_mimic::run(&libtest_mimic::Arguments::from_args(), models::all()).exit()
}
