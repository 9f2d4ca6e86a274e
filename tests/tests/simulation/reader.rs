//! A client that keeps what it is sent, checks each event against the promises, and resumes from saved cursors.

use rand::RngExt;
use weir_stream::{Error, Event, EventKind, Mark, Options, Order, Result, Start, Store, Subscription};

use crate::logic::Row;
use crate::oracle::Content;
use crate::world::Random;

#[derive(Clone, Default)]
struct Held {
    cursor: Option<String>,
    content: Content,
    progress: Mark,
    final_position: u64,
    final_mark: Mark,
}

pub struct Reader {
    pub stream: String,
    final_only: bool,
    subscription: Option<Subscription>,
    held: Held,
    saved: Vec<Held>,
    /// Rows that it had, and was told are void.
    pub voided: Vec<Row>,
}

impl Reader {
    pub fn new(stream: String, final_only: bool) -> Self {
        Self {
            stream,
            final_only,
            subscription: None,
            held: Held::default(),
            saved: vec![Held::default()],
            voided: Vec::new(),
        }
    }

    pub fn disconnect(&mut self) {
        self.subscription = None;
    }

    /// Goes back to any event that it once saved.
    pub fn restore(&mut self, random: &mut Random) {
        self.held = self.saved[random.random_range(0..self.saved.len())].clone();
        self.disconnect();
    }

    /// Says whether there was anything. Final data may only go if an operator `has_cut_final`.
    pub fn read(&mut self, store: &Store, random: &mut Random, has_cut_final: bool) -> Result<bool> {
        let subscription = match &mut self.subscription {
            Some(subscription) => subscription,
            none => none.insert(
                store.stream(&self.stream)?.subscribe(Options {
                    start: self
                        .held
                        .cursor
                        .as_ref()
                        .map_or(Start::Sequence(0), |cursor| Start::Cursor(cursor.parse().unwrap())),
                    final_only: self.final_only,
                    batch_bytes: random.random_range(1..4000),
                    ..Options::default()
                })?,
            ),
        };
        let batch = match subscription.poll() {
            Err(Error::FinalityRevoked { .. }) if has_cut_final && self.final_only => {
                (self.held, self.subscription) = (Held::default(), None);
                return Ok(true);
            }
            batch => batch?,
        };
        let has_any = !batch.events.is_empty();
        for event in batch.events {
            self.apply(event, batch.status.schema.order(), has_cut_final);
            if random.random_ratio(1, 6) {
                self.saved.push(self.held.clone());
            }
        }
        Ok(has_any)
    }

    fn apply(&mut self, event: Event, order: Order, has_cut_final: bool) {
        let (held, name) = (&mut self.held, &self.stream);
        held.cursor = Some(event.cursor.to_string());
        match event.kind {
            EventKind::Schema(_) => {}
            EventKind::Data { message, is_final, .. } => {
                assert_eq!(message.sequence, held.content.len() as u64, "{name} has a gap or a repeat");
                assert!(is_final || !self.final_only);
                let reached = message.mark.as_progress(order);
                match order {
                    Order::Block => {
                        assert!(reached.is_after(&held.progress), "{name} was complete through {}", held.progress)
                    }
                    Order::Time => {
                        assert!(!held.progress.is_after(&reached), "{name} was complete through {}", held.progress)
                    }
                    Order::Arrival => {}
                }
                held.progress.raise(&reached);
                held.content.push((message.mark, Row::decode(&message.payload)));
                if is_final {
                    held.final_position = message.sequence + 1;
                }
            }
            EventKind::Invalidate(cut) => {
                assert!(!self.final_only && cut.sequence <= held.content.len() as u64);
                let cuts_final = cut.sequence < held.final_position || held.final_mark.is_after(&cut.kept);
                assert!(!cuts_final || (cut.below_final && has_cut_final), "{name} lost final data to {cut:?}");
                self.voided.extend(held.content.drain(cut.sequence as usize..).map(|(_, row)| row));
                held.final_position = held.final_position.min(cut.sequence);
                held.progress.lower(&cut.kept);
                held.final_mark.lower(&cut.kept);
            }
            EventKind::Finalize { position, mark } => {
                assert!(
                    (held.final_position..=held.content.len() as u64).contains(&position),
                    "{name} finalized {position}"
                );
                assert!(!held.final_mark.is_after(&mark) && !mark.is_after(&held.progress), "{name} finalized {mark}");
                (held.final_position, held.final_mark) = (position, mark);
            }
            EventKind::Heartbeat(progress) => {
                assert!(!held.progress.is_after(&progress), "{name} went back to {progress} with no invalidation");
                held.progress = progress;
            }
        }
    }

    pub fn assert_holds(&self, expected: &Content) {
        assert_eq!(&self.held.content, expected, "a reader of {}", self.stream);
        assert_eq!(self.held.final_position, expected.len() as u64, "{} is not all final", self.stream);
    }
}
