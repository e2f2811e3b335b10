//! Keeps a run's first panic for its report, in place of printing it. Shrinking has many runs, and reports one.

use std::{
    any::Any,
    backtrace::Backtrace,
    cell::RefCell,
    fmt, panic,
    sync::{Arc, Once},
};

#[derive(Clone)]
pub(super) struct Panic {
    pub(super) message: String,
    place: String,
    backtrace: Arc<Backtrace>,
    is_printed: bool,
}

thread_local! {
    /// `Some` during a run on this thread.
    static FIRST: RefCell<Option<Option<Panic>>> = const { RefCell::new(None) };
}

/// Makes a run, and gives its first panic. Every other goes to the hook that was there.
pub(super) fn capture<R>(run: impl FnOnce() -> R) -> (R, Option<Panic>) {
    static HOOKED: Once = Once::new();
    HOOKED.call_once(|| {
        let earlier = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            let is_first =
                |first: &RefCell<Option<Option<Panic>>>| matches!(*first.borrow(), Some(None));
            if FIRST.try_with(is_first) == Ok(true) {
                let place = info.location().map(ToString::to_string).unwrap_or_default();
                let backtrace = Backtrace::capture().into();
                FIRST.set(Some(Some(Panic {
                    message: message_of(info.payload()),
                    place,
                    backtrace,
                    is_printed: false,
                })));
            } else {
                // A second one may abort the process.
                print_first();
                earlier(info);
            }
        }));
    });
    let outer = FIRST.replace(Some(None));
    let result = panic::catch_unwind(panic::AssertUnwindSafe(run));
    if result.is_err() {
        print_first();
    }
    let first = FIRST.replace(outer).flatten();
    (result.unwrap_or_else(|payload| panic::resume_unwind(payload)), first)
}

/// For a run that may never get to its report.
pub(super) fn print_first() {
    _ = FIRST.try_with(|first| {
        for panic in first.borrow_mut().iter_mut().flatten().filter(|it| !it.is_printed) {
            eprintln!("a simulated rank panicked: {}\n{panic}", panic.message);
            panic.is_printed = true;
        }
    });
}

pub(super) fn message_of(payload: &(dyn Any + Send)) -> String {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("(with no message)").into()
}

/// Where it was, and the calls by which the rank had got there.
impl fmt::Display for Panic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "  at {}", self.place)?;
        // Each frame on one line. Those beneath the rank's own name whoever began the run, which a replay would change.
        let frames = self.backtrace.to_string().replace("\n             at ", " at ");
        frames
            .lines()
            .skip_while(|frame| !frame.contains("__rust_end_short_backtrace"))
            .take_while(|frame| !frame.contains("sim::runner") && !frame.contains("sim/runner.rs"))
            .filter(|frame| !frame.contains(" at /rustc/"))
            .try_for_each(|frame| write!(f, "\n{frame}"))
    }
}
