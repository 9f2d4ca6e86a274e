//! Why a sink failed, and what the driver should do about it.

use std::time::Duration;

use anyhow::anyhow;
use weir_stream::{Error, RowError};

use crate::{Context, describe};

pub type Outcome<T = ()> = Result<T, Fault>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Remedy {
    /// It may pass. Connect again, after at least this long.
    Retry(Duration),
    /// As `Retry`, but this connection got something through first, so the backoff starts over.
    RetryAfresh(Duration),
    /// The destination refuses some row. Smaller batches will bring the sink up to it.
    Narrow,
    /// It needs an operator.
    Halt,
}

#[derive(Debug)]
pub struct Fault {
    pub remedy: Remedy,
    /// It holds no secret.
    pub error: anyhow::Error,
}

impl Fault {
    pub fn passing(error: anyhow::Error) -> Self {
        Self { remedy: Remedy::Retry(Duration::ZERO), error }
    }

    pub fn in_doing(self, what: &str, cx: &Context) -> anyhow::Error {
        self.error.context(format!("{what} {}", describe(&cx.config)))
    }
}

/// Returns a fault that halts the sink.
macro_rules! halt {
    ($($message:tt)*) => {
        return Err(anyhow::anyhow!($($message)*).into())
    };
}
pub(crate) use halt;

impl From<anyhow::Error> for Fault {
    fn from(error: anyhow::Error) -> Self {
        Self { remedy: Remedy::Halt, error }
    }
}

impl From<RowError> for Fault {
    fn from(error: RowError) -> Self {
        anyhow!(error).into()
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        match error {
            Error::Archive(_) => Self::passing(error.into()),
            _ => anyhow!(error).into(),
        }
    }
}
