//! Why a stream could not be opened, read or written.

use std::path::PathBuf;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the data folder {} is in use by another weir process\nhelp: stop that process, or pass another --data-dir", .0.display())]
    Locked(PathBuf),
    #[error("the data folder {} has format `{found}`, which this weir cannot read\nhelp: use the weir that wrote it, or a newer one", .path.display())]
    Format { path: PathBuf, found: String },
    #[error("cannot use the data folder {}: {cause}\nhelp: pass a --data-dir that you can write to", .path.display())]
    Folder { path: PathBuf, cause: std::io::Error },
    #[error("the store failed: {0}\nhelp: check the disk's health and free space, then restart weir")]
    Storage(String),
    #[error(
        "the store is damaged: {0}\nhelp: move the data folder aside; then `weir restore` a backup, or add the sources again, and the sinks with --take-over"
    )]
    Damaged(String),
    #[error("cannot read the archive: {0:#}")]
    Archive(anyhow::Error),
    #[error("cannot filter message {sequence}: {cause:#}")]
    Filter { sequence: u64, cause: anyhow::Error },

    #[error("there is no stream `{0}`\nhelp: `weir stream list` shows the streams")]
    NotFound(String),
    #[error("a stream `{0}` already exists\nhelp: choose another name")]
    Exists(String),
    #[error("`{0}` is not a valid name\nhelp: use 1 to 64 letters, digits, `_` and `-`, and do not start with `-`")]
    BadName(String),
    #[error("stream `{0}` already has a writer")]
    Busy(String),
    #[error("stream `{0}` was removed")]
    Removed(String),
    #[error("a message of {0} bytes is over the limit of {max} bytes", max = crate::MAX_MESSAGE_BYTES)]
    TooLarge(usize),
    #[error("stream `{0}` cannot drop data that is final\nhelp: `weir source rewind` does so on purpose")]
    BelowFinal(String),
    #[error("stream `{stream}` is at {at}, and cannot take a message for {got}")]
    OutOfOrder { stream: String, at: crate::Mark, got: crate::Mark },

    #[error("the cursor is garbled\nhelp: pass a cursor exactly as an event carried it")]
    CursorGarbled,
    #[error(
        "the cursor belongs to another stream than `{0}`\nhelp: check the stream's name, or start again without a cursor"
    )]
    CursorForeign(String),
    #[error(
        "the cursor is from a copy of `{0}` whose final messages differ, such as a rebuilt store\nhelp: discard what you read, and start again without a cursor"
    )]
    CursorDiverged(String),
    #[error(
        "the cursor is past the head of `{stream}`, which has {length} messages\nhelp: the data folder was replaced by an older copy; discard what you read, and start again without a cursor"
    )]
    CursorAhead { stream: String, length: u64 },
    #[error("sequence {wanted} of `{stream}` was pruned; the oldest is {oldest}\nhelp: start from sequence {oldest}")]
    Pruned { stream: String, wanted: u64, oldest: u64 },
    #[error(
        "stream `{stream}` was cut at sequence {sequence}, below data that this final-only reader has\nhelp: discard what you read from there on, and start from that sequence"
    )]
    FinalityRevoked { stream: String, sequence: u64 },
    #[error("stream `{stream}` does not cover that: {reason}")]
    NotCovered { stream: String, reason: String },
}

impl From<fjall::Error> for Error {
    fn from(error: fjall::Error) -> Self {
        match error {
            fjall::Error::Io(io) | fjall::Error::Storage(fjall::LsmError::Io(io)) => io.into(),
            fjall::Error::Poisoned => Self::Storage("an earlier write or compaction failed".into()),
            fjall::Error::Storage(fjall::LsmError::ChecksumMismatch { .. }) => {
                Self::Damaged("one of its tables or blob files has a wrong checksum".into())
            }
            // fjall's `Display` is its `Debug`.
            other => Self::Damaged(format!("one of its files cannot be parsed ({other:?})")),
        }
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        match error.kind() {
            std::io::ErrorKind::UnexpectedEof => Self::Damaged("one of its files is cut short".into()),
            _ => Self::Storage(error.to_string()),
        }
    }
}

impl From<prost::DecodeError> for Error {
    fn from(error: prost::DecodeError) -> Self {
        Self::Damaged(error.to_string())
    }
}

impl From<weir_abi::wire::Malformed> for Error {
    fn from(_: weir_abi::wire::Malformed) -> Self {
        Self::Damaged("a stored message is malformed".into())
    }
}

impl Error {
    /// A stable word for programs, sent as the `weir-reason` gRPC trailer.
    pub fn reason(&self) -> (tonic::Code, &'static str) {
        use tonic::Code;
        match self {
            Self::NotFound(_) | Self::Removed(_) => (Code::NotFound, "no-stream"),
            Self::CursorGarbled => (Code::InvalidArgument, "cursor-garbled"),
            Self::CursorForeign(_) => (Code::InvalidArgument, "cursor-foreign"),
            Self::CursorDiverged(_) => (Code::FailedPrecondition, "cursor-diverged"),
            Self::CursorAhead { .. } => (Code::FailedPrecondition, "cursor-ahead"),
            Self::Pruned { .. } => (Code::OutOfRange, "pruned"),
            Self::NotCovered { .. } => (Code::OutOfRange, "not-covered"),
            Self::FinalityRevoked { .. } => (Code::Aborted, "finality-revoked"),
            Self::Damaged(_) => (Code::DataLoss, "damaged"),
            Self::Archive(_) | Self::Storage(_) => (Code::Unavailable, "storage"),
            _ => (Code::FailedPrecondition, "refused"),
        }
    }
}

impl From<Error> for tonic::Status {
    fn from(error: Error) -> Self {
        let (code, reason) = error.reason();
        let mut status = Self::new(code, error.to_string());
        status.metadata_mut().insert("weir-reason", tonic::metadata::MetadataValue::from_static(reason));
        status
    }
}
