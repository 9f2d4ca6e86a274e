//! The one error type of handlers.

use std::fmt;
use std::panic::Location;

/// What a handler returns.
pub type Result<T = (), E = Error> = std::result::Result<T, E>;

/// Ends the step, keeps nothing from it, and halts the plugin.
///
/// Any standard error converts to it with `?`, which records the source line.
pub struct Error(Box<Cause>);

struct Cause {
    message: String,
    location: Option<&'static Location<'static>>,
}

impl Error {
    /// An error at the caller's source line.
    #[cold]
    #[track_caller]
    pub fn new(message: impl fmt::Display) -> Self {
        Self(Box::new(Cause { message: message.to_string(), location: Some(Location::caller()) }))
    }

    /// An error that no line of the plugin caused.
    #[cold]
    pub(crate) fn plain(message: impl fmt::Display) -> Self {
        Self(Box::new(Cause { message: message.to_string(), location: None }))
    }

    /// The text that the host shows: the message, where it arose, then any help.
    pub(crate) fn report(&self) -> String {
        let message = &self.0.message;
        let (message, help) = message.split_at(message.find("\nhelp: ").unwrap_or(message.len()));
        crate::place::describe(message, self.0.location) + help
    }
}

impl<E: std::error::Error> From<E> for Error {
    #[cold]
    #[track_caller]
    fn from(error: E) -> Self {
        Self::new(error)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.report())
    }
}

/// Returns an [`Error`] with a formatted message.
#[macro_export]
macro_rules! bail {
    ($($format:tt)*) => {
        return ::std::result::Result::Err($crate::Error::new(::std::format_args!($($format)*)))
    };
}
