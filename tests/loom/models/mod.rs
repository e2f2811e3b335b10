//! The models. One that is left out of [`all`] is dead code, which the lints refuse.

mod boards;
mod claim;
mod doorbell;
mod lane;
mod ring;

use libtest_mimic::Trial;

macro_rules! trials {
    ($($module:ident::$model:ident,)*) => {
        vec![$(Trial::test(concat!(stringify!($module), "::", stringify!($model)), || {
            $module::$model();
            Ok(())
        })),*]
    };
}

pub(crate) fn all() -> Vec<Trial> {
    trials![
        ring::frames_arrive_whole_and_in_order,
        ring::a_full_ring_is_reused_line_by_line,
        ring::long_frames_wrap_and_leave_no_false_marks,
        ring::a_short_lap_wraps_early,
        ring::a_partial_mark_shows_no_frame,
        ring::bulk_frames_leave_no_false_marks,
        boards::a_step_is_read_whole_before_its_room_is_used_again,
        doorbell::news_is_visible_to_whoever_answers,
        doorbell::every_ring_wakes_the_owner,
        claim::every_chunk_is_copied_once,
        claim::a_chunk_that_is_given_back_is_copied_by_the_receiver,
        claim::a_cancelled_buffer_is_never_written_again,
        claim::a_late_helper_keeps_out_of_the_next_message,
        lane::a_frame_wakes_a_quiet_receiver,
        lane::a_frame_wakes_a_receiver_that_was_polling,
        lane::no_frame_is_missed_when_an_idle_lane_stops_being_polled,
        lane::no_frame_is_missed_when_a_lane_starts_being_polled,
        lane::room_wakes_a_blocked_sender,
        lane::a_frame_that_needs_two_releases_wakes_its_sender,
        lane::a_sender_and_a_receiver_never_both_stay_asleep,
        lane::a_wrap_mark_alone_wakes_the_receiver,
        lane::a_helper_that_lets_go_wakes_the_receiver,
        lane::a_copy_from_a_reused_buffer_sees_the_close,
    ]
}
