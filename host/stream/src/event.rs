//! What a subscription delivers.

use std::sync::Arc;

use crate::{Cursor, Cut, Mark, Message, Schema, Status, pb};

#[derive(Debug, Clone, PartialEq)]
pub enum EventKind {
    /// Opens each subscription, and precedes the first message that uses a change.
    Schema(Arc<Schema>),
    Data {
        message: Message,
        is_final: bool,
        /// On a filtered subscription, the sequence delivered before this one.
        previous: Option<u64>,
    },
    /// `below_final` is set if it removes what this reader was told is final.
    Invalidate(Cut),
    /// The messages below `position`, and progress through `mark`, are final.
    Finalize { position: u64, mark: Mark },
    /// The stream is complete through this mark.
    Heartbeat(Mark),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Event {
    pub kind: EventKind,
    /// Resumes just after this event.
    pub cursor: Cursor,
}

/// The events of one read, in the order: Invalidate, Schema, Data, Heartbeat, Finalize.
/// In the first read of a subscription the Schema comes first.
#[derive(Debug, Clone)]
pub struct Batch {
    pub events: Vec<Event>,
    /// The stream when it was read. The events may stop short of its head.
    pub status: Arc<Status>,
    /// Every cut since the last read, as one, even if it lies past this reader.
    pub cut: Option<Cut>,
}

impl From<Event> for pb::Event {
    fn from(event: Event) -> Self {
        use pb::event::Kind;
        let kind = match event.kind {
            EventKind::Schema(schema) => Kind::Schema(Arc::unwrap_or_clone(schema)),
            EventKind::Data { message, is_final, previous } => Kind::Data(pb::Data {
                sequence: message.sequence,
                mark: Some(message.mark),
                payload: message.payload,
                digest: message.digest.to_bytes(),
                r#final: is_final,
                previous,
                ..pb::Data::default()
            }),
            EventKind::Invalidate(Cut { sequence, kept, below_final }) => {
                Kind::Invalidate(pb::Invalidate { sequence, kept: Some(kept), below_final })
            }
            EventKind::Finalize { position, mark } => {
                Kind::Finalize(pb::Finalize { sequence: position.checked_sub(1), mark: Some(mark) })
            }
            EventKind::Heartbeat(progress) => Kind::Heartbeat(pb::Heartbeat { progress: Some(progress) }),
        };
        Self { cursor: String::from(&event.cursor), kind: Some(kind) }
    }
}

impl From<pb::event::Kind> for EventKind {
    fn from(kind: pb::event::Kind) -> Self {
        use pb::event::Kind;
        match kind {
            Kind::Schema(schema) => Self::Schema(Arc::new(schema)),
            Kind::Data(data) => Self::Data {
                message: Message {
                    sequence: data.sequence,
                    mark: data.mark.unwrap_or_default(),
                    digest: crate::Digest::from_slice(&data.digest).unwrap_or_default(),
                    payload: data.payload,
                    view: data.matches,
                },
                is_final: data.r#final,
                previous: data.previous,
            },
            Kind::Invalidate(pb::Invalidate { sequence, kept, below_final }) => {
                Self::Invalidate(Cut { sequence, kept: kept.unwrap_or_default(), below_final })
            }
            Kind::Finalize(pb::Finalize { sequence, mark }) => Self::Finalize {
                position: sequence.map_or(0, |last| last.saturating_add(1)),
                mark: mark.unwrap_or_default(),
            },
            Kind::Heartbeat(heartbeat) => Self::Heartbeat(heartbeat.progress.unwrap_or_default()),
        }
    }
}
