//! `null`: reads a stream and keeps nothing, so that a run measures all but its sink.

use async_trait::async_trait;

use crate::fault::Outcome;
use crate::sink::{Batch, Sink, Written};

pub struct Null;

#[async_trait]
impl Sink for Null {
    async fn write(&mut self, _: &Batch<'_>) -> Outcome<Written> {
        Ok(Written::Committed)
    }
}
