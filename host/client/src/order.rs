//! Checks that a server's sequences have no gap or repeat.

use weir_stream::EventKind;

use crate::{Start, SubscribeRequest};

pub struct OrderCheck {
    /// The next sequence, once it is known.
    next: Option<u64>,
    /// Sequences below this were not asked for.
    first_wanted: u64,
    is_filtered: bool,
    has_started: bool,
}

impl OrderCheck {
    pub fn new(request: &SubscribeRequest) -> Self {
        let (next, has_started) = match request.start {
            None => (Some(0), true),
            Some(Start::Sequence(sequence)) => (Some(sequence), sequence == 0),
            Some(Start::Block(_)) => (None, false),
            Some(Start::Cursor(_)) => (None, true),
        };
        Self { next, first_wanted: next.unwrap_or(0), is_filtered: !request.filter.is_empty(), has_started }
    }

    /// Whether a cursor now says as much as the request's start did.
    pub fn has_started(&self) -> bool {
        self.has_started
    }

    pub fn accept(&mut self, event: &EventKind) -> Result<(), String> {
        match event {
            EventKind::Data { message, previous, .. } => {
                let sequence = message.sequence;
                let follows = |next: u64| match self.is_filtered {
                    true => sequence >= next && previous.is_none_or(|previous| previous < next),
                    // After a cut below the start, a new connection goes on from the cut.
                    false => sequence == next || (next < self.first_wanted && sequence == self.first_wanted),
                };
                if let Some(next) = self.next.filter(|next| !follows(*next)) {
                    return Err(format!("sequence {sequence} came where {next} was due"));
                }
                (self.next, self.has_started) = (Some(sequence.saturating_add(1)), true);
            }
            EventKind::Invalidate(cut) => self.next = self.next.map(|next| next.min(cut.sequence)),
            EventKind::Schema(_) | EventKind::Finalize { .. } | EventKind::Heartbeat(_) => {}
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use weir_stream::{Cut, Message};

    use super::*;

    fn data(sequence: u64, previous: Option<u64>) -> EventKind {
        let (mark, digest, payload, view) = Default::default();
        EventKind::Data { message: Message { sequence, mark, digest, payload, view }, is_final: false, previous }
    }

    fn accepts(filter: &str, events: &[EventKind]) -> bool {
        let mut check = OrderCheck::new(&SubscribeRequest { filter: filter.into(), ..Default::default() });
        events.iter().all(|event| check.accept(event).is_ok())
    }

    #[test]
    fn a_gap_or_a_repeat_is_found() {
        let cut = EventKind::Invalidate(Cut { sequence: 1, ..Cut::default() });
        assert!(accepts("", &[data(0, None), data(1, None), cut.clone(), data(1, None)]));
        assert!(!accepts("", &[data(0, None), data(2, None)]));
        assert!(!accepts("", &[data(0, None), data(0, None)]));
        assert!(!accepts("", &[data(0, None), data(1, None), cut, data(2, None)]));
        assert!(accepts("{}", &[data(3, None), data(9, Some(3))]));
        assert!(!accepts("{}", &[data(3, None), data(9, Some(5))]));
    }
}
