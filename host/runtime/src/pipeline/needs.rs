//! How much of its inputs a stored pipeline may still read.

use anyhow::{Context, Result};
use weir_stream::Store;

use super::commit::Checkpoint;
use crate::Build;

impl Build {
    /// For each input, the lowest sequence that a restart or an invalidation could take it back to.
    /// It is safe beside the running pipeline, but may then fail, and can be asked again.
    pub fn needs(&self, store: &Store) -> Result<Vec<u64>> {
        let Some(checkpoint) = Checkpoint::read(store, self.space)? else { return Ok(vec![0; self.inputs.len()]) };
        let mut oldest = vec![None; self.inputs.len()];
        // A cut in one input has the others' messages run again, final or not.
        if self.inputs.len() > 1 {
            for entry in checkpoint.journal.entries(store, self.space) {
                entry?.used().for_each(|(input, sequence)| _ = oldest[input].get_or_insert(sequence));
                if oldest.iter().all(Option::is_some) {
                    break;
                }
            }
        }
        let mut needs = Vec::new();
        for (index, input) in self.inputs.iter().enumerate() {
            let place = checkpoint.places.get(index).context("a checkpoint lacks an input")?;
            // A cut that it has not applied may send it back to the start.
            if place.epoch != store.stream(input)?.status().epoch {
                return Ok(vec![0; self.inputs.len()]);
            }
            needs.push(oldest[index].unwrap_or(place.position));
        }
        Ok(needs)
    }
}
