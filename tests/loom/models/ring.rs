//! The ring alone, with no fence that could make up for a weak ordering.

use std::sync::atomic::Ordering::Relaxed;

use crate::{
    race::{Race, Reached, explore},
    shm::{
        FIRST_MARK, LINE,
        ring::{self, Consumer, Producer, PushError},
    },
};

/// Frame `number`, of so many lines. Each of its words would pass for the mark of a short frame.
fn frame(number: usize, lines: usize) -> Vec<u8> {
    (1 << 32 | number as u64).to_ne_bytes().repeat(lines * LINE / 8 - 1)
}

struct Writer {
    end: Producer,
    lines: &'static [usize],
    pushed: usize,
}

impl Writer {
    fn try_push(&mut self) {
        let Some(&lines) = self.lines.get(self.pushed) else { return };
        let frame = frame(self.pushed, lines);
        let pushed = match frame.split_first_chunk() {
            Some((head, body)) if self.pushed.is_multiple_of(2) => {
                self.end.push_aligned(head, body)
            }
            _ => self.end.push(&frame),
        };
        match pushed {
            Ok(()) => self.pushed += 1,
            Err(error) => assert_eq!(error, PushError::Full),
        }
    }
}

struct Reader {
    end: Consumer,
    lines: &'static [usize],
    popped: usize,
}

impl Reader {
    fn try_pop(&mut self) {
        if let Some(found) = self.end.peek().unwrap() {
            assert_eq!(found, frame(self.popped, self.lines[self.popped]));
            self.end.pop();
            self.popped += 1;
        }
    }
}

/// A ring that is to carry frames of these numbers of lines.
fn ends(capacity: usize, lines: &'static [usize]) -> (Writer, Reader) {
    let (mut producer, consumer) = ring::channel(capacity).unwrap();
    producer.uses_strings = false;
    (Writer { end: producer, lines, pushed: 0 }, Reader { end: consumer, lines, popped: 0 })
}

/// Races some tries of each end. Nobody spins, so every schedule is finite.
fn contend(race: Race, ends: (Writer, Reader), pushes: usize, pops: usize) -> (Writer, Reader) {
    let (mut writer, mut reader) = ends;
    race.run(
        move || {
            (0..pushes).for_each(|_| writer.try_push());
            writer
        },
        move || {
            (0..pops).for_each(|_| reader.try_pop());
            reader
        },
    )
}

/// Whatever state the race left, the remaining frames arrive, and then nothing.
fn finish((mut writer, mut reader): (Writer, Reader)) {
    for _ in 0..=writer.lines.len() {
        writer.try_push();
        reader.try_pop();
    }
    assert_eq!(reader.popped, reader.lines.len());
    assert_eq!(reader.end.peek(), Ok(None));
}

pub(super) fn frames_arrive_whole_and_in_order() {
    explore(None, |race| finish(contend(race, ends(512, &[1, 2, 2]), 3, 4)));
}

pub(super) fn a_full_ring_is_reused_line_by_line() {
    static REUSED: Reached = Reached::never();
    explore(None, |race| {
        let (mut writer, reader) = ends(256, &[1; 6]);
        (0..4).for_each(|_| writer.try_push());
        let ends = contend(race, (writer, reader), 2, 6);
        REUSED.note(ends.1.popped == 6);
        finish(ends);
    });
    REUSED.check();
}

/// Seven of eight lines are used, so the next frame wraps. The marks of the second lap then fall on
/// lines that began with payload in the first.
pub(super) fn long_frames_wrap_and_leave_no_false_marks() {
    static WRAPPED: Reached = Reached::never();
    explore(Some(3), |race| {
        let (mut writer, mut reader) = ends(512, &[1, 2, 2, 2, 2, 2]);
        (0..4).for_each(|_| writer.try_push());
        (0..2).for_each(|_| reader.try_pop());
        let ends = contend(race, (writer, reader), 2, 5);
        WRAPPED.note(ends.1.popped == 6);
        finish(ends);
    });
    WRAPPED.check();
}

pub(super) fn a_short_lap_wraps_early() {
    static EARLY: Reached = Reached::never();
    explore(None, |race| {
        let (mut writer, reader) = ends(512, &[2, 1, 2, 1]);
        writer.end.set_span(4 * LINE);
        writer.end.let_wrap();
        (0..2).for_each(|_| writer.try_push());
        let ends = contend(race, (writer, reader), 2, 5);
        EARLY.note(ends.1.end.position() > 512);
        finish(ends);
    });
    EARLY.check();
}

pub(super) fn a_partial_mark_shows_no_frame() {
    static PARTIAL: Reached = Reached::never();
    explore(None, |race| {
        let (mut writer, mut reader) = ends(32 << 10, &[100]);
        finish(race.run(
            move || {
                writer.try_push();
                writer
            },
            move || {
                let marked = reader.end.segment().word(FIRST_MARK).load(Relaxed) != 0;
                (0..2).for_each(|_| reader.try_pop());
                PARTIAL.note(marked && reader.popped == 0);
                reader
            },
        ));
    });
    PARTIAL.check();
}

/// The mark after the second bulk frame falls on the first one's payload, which its reader has left as it was.
pub(super) fn bulk_frames_leave_no_false_marks() {
    static LAPPED: Reached = Reached::never();
    explore(Some(2), |race| {
        let (mut writer, mut reader) = ends(64 << 10, &[250, 250, 250, 250, 129, 1]);
        writer.end.uses_strings = true;
        (0..4).for_each(|_| (writer.try_push(), reader.try_pop()).1);
        reader.try_pop();
        let ends = contend(race, (writer, reader), 2, 4);
        LAPPED.note(ends.1.popped == 6);
        finish(ends);
    });
    LAPPED.check();
}
