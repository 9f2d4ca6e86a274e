//! How long a sink waits between tries. It never gives up.

use std::time::Duration;

const FIRST: Duration = Duration::from_millis(200);
const LONGEST: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Backoff(Duration);

impl Backoff {
    /// Doubles up to a cap, with jitter, so that the sinks of one destination do not all come back at once.
    pub fn next(&mut self, at_least: Duration) -> Duration {
        self.0 = (self.0 * 2).clamp(FIRST, LONGEST);
        self.0.mul_f64(rand::random_range(0.5..1.0)).max(at_least)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn w2_through_an_outage_of_a_day_tries_are_neither_rare_nor_a_flood() {
        let (mut backoff, mut waited, mut waits) = (Backoff::default(), Duration::ZERO, Vec::new());
        while waited < Duration::from_secs(86_400) {
            waits.push(backoff.next(Duration::ZERO));
            waited += waits[waits.len() - 1];
        }
        assert!(waits[0] <= FIRST);
        assert!(waits[8..].iter().all(|wait| (LONGEST / 2..=LONGEST).contains(wait)));
        assert_eq!(backoff.next(2 * LONGEST), 2 * LONGEST);
    }
}
