//! Diagnostics, for the host's logger or else on standard error.

use std::{cell::Cell, fmt};

use ::log::Level;

thread_local! {
    /// Set on the service thread. A logger may wait for a lock of the owner's, who is waiting for that thread.
    pub(crate) static AVOIDS_LOGGER: Cell<bool> = const { Cell::new(false) };
}

/// How much to say. Each level includes those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Log {
    Off,
    Error,
    #[default]
    Warn,
    Info,
    Debug,
}

impl Log {
    /// Why a call has failed, for a caller that gets only a code.
    pub(crate) fn error(self, message: fmt::Arguments<'_>) {
        self.say(Self::Error, Level::Error, "error", message);
    }

    /// Something that the user should fix, though the work goes on.
    pub(crate) fn warn(self, message: fmt::Arguments<'_>) {
        self.say(Self::Warn, Level::Warn, "warning", message);
    }

    /// A decision that explains what the user sees.
    pub(crate) fn info(self, message: fmt::Arguments<'_>) {
        self.say(Self::Info, Level::Info, "info", message);
    }

    /// A step that helps to find a fault.
    pub(crate) fn debug(self, message: fmt::Arguments<'_>) {
        self.say(Self::Debug, Level::Debug, "debug", message);
    }

    fn say(self, level: Self, theirs: Level, label: &str, message: fmt::Arguments<'_>) {
        if theirs <= ::log::max_level()
            && !AVOIDS_LOGGER.get()
            && ::log::log_enabled!(target: "nearwire", theirs)
        {
            ::log::log!(target: "nearwire", theirs, "{}", one_line(message));
        } else if level <= self {
            print(&line(label, message));
        }
    }
}

/// Lines that the user has asked for, whatever the level.
pub(crate) fn print_all(label: &str, text: &str) {
    print(&String::from_iter(text.lines().map(|text| line(label, format_args!("{text}")))));
}

/// For a misuse after which memory would not be safe. A panic could be caught.
#[cold]
pub(crate) fn abort(why: &str) -> ! {
    print(&format!("nearwire: {why}; aborting\n"));
    std::process::abort()
}

fn print(lines: &str) {
    // One write, so that ranks which share a terminal do not mix their lines. It takes no lock, since the owner for
    // whom the service thread speaks may hold that. If it fails there is nowhere left to complain.
    _ = rustix::io::write(std::io::stderr(), lines.as_bytes());
}

#[cold]
fn line(label: &str, message: fmt::Arguments<'_>) -> String {
    format!("nearwire: {label}: {}\n", one_line(message))
}

/// A message may quote a peer or the environment.
fn one_line(message: fmt::Arguments<'_>) -> String {
    message.to_string().replace(char::is_control, " ")
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_message_stays_on_one_line() {
        assert_eq!(super::line("warning", format_args!("a\nb")), "nearwire: warning: a b\n");
    }
}
