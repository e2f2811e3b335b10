//! One owner posts steps, and another reads them.

use std::os::fd::AsFd;

use crate::{
    race::explore,
    shm::{
        FIRST_MARK, LINE, boards,
        segment::{Segment, create_file},
    },
};

type Boards = boards::Boards<2, { 2 * LINE }>;

/// The third needs the first's slot, and the fourth goes round the ring and needs the third's bytes.
const LENS: [usize; 4] = [8, LINE, LINE, 2 * LINE];

pub(super) fn a_step_is_read_whole_before_its_room_is_used_again() {
    explore(Some(3), |race| {
        // The stand-in counts its lines from where a ring's would start.
        let len = FIRST_MARK + 2 * Boards::LEN;
        let file = create_file("boards", len as u64).unwrap();
        let [mut writer, mut reader] =
            [0, 1].map(|own| Boards::new(Segment::map(file.as_fd(), 0, len).unwrap(), own, 2));
        let write = move || {
            for (len, byte) in LENS.into_iter().zip(1..) {
                let step = writer.begin(len);
                while writer.look_for_room().is_some() {
                    loom::thread::yield_now();
                }
                let room = writer.room(step).unwrap();
                writer.post(room, byte.into(), |room| room.fill(byte));
                writer.finish(step);
            }
        };
        let read = move || {
            for (len, byte) in LENS.into_iter().zip(1..) {
                let step = reader.begin(len);
                while !reader.is_posted(0, step.number()) {
                    loom::thread::yield_now();
                }
                assert_eq!(reader.peek(0, step, byte.into()).unwrap(), vec![byte; len]);
                reader.finish(step);
            }
        };
        race.run(write, read);
    });
}
