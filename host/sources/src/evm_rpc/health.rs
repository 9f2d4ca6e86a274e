//! How one endpoint has been doing, and so how hard it may be used. There is no I/O here.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::Instant;

/// After a fault, other endpoints are preferred for this long.
const SHUNNED_FOR: Duration = Duration::from_secs(60);
const LONGEST_BACKOFF: Duration = Duration::from_secs(15);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(86_400);
const FIRST_CONCURRENCY: usize = 4;
/// Larger batches are tried again after this many requests have gone well.
const BATCH_PROBATION: u64 = 200;

#[derive(Clone, Copy)]
pub struct Limits {
    pub concurrency: usize,
    pub batch: usize,
    /// Calls a second.
    pub rate: Option<f64>,
}

#[derive(Clone, PartialEq)]
pub enum Condition {
    Healthy,
    Throttled(String),
    Failing(String),
    /// It serves another chain.
    Refused(String),
}

pub struct Health {
    limits: Limits,
    pub condition: Condition,
    /// It has shown that it serves the right chain, and has not failed since.
    pub is_verified: bool,
    pub in_flight: usize,
    concurrency: f64,
    pub batch: usize,
    /// Nothing may be sent before this.
    pub not_before: Instant,
    pub shunned_until: Instant,
    /// When the rate limit next allows a call.
    next_call: Instant,
    /// Faults since the last success, and the time of the last one.
    faults: u32,
    last_fault: Instant,
    since_batch_change: u64,
    calls: BTreeMap<&'static str, u64>,
    requests: u64,
    errors: u64,
    pub bytes: u64,
}

/// Doubles from 100 ms, with jitter.
pub fn backoff(faults: u32) -> Duration {
    (Duration::from_millis(100) * 2u32.pow(faults.min(10))).min(LONGEST_BACKOFF).mul_f64(rand::random_range(0.5..1.0))
}

impl Health {
    pub fn new(mut limits: Limits) -> Self {
        // A batch must not burst past a second's allowance.
        limits.batch = limits.rate.map_or(limits.batch, |rate| limits.batch.min(rate as usize).max(1));
        let now = Instant::now();
        Self {
            limits,
            condition: Condition::Healthy,
            is_verified: false,
            in_flight: 0,
            concurrency: FIRST_CONCURRENCY.min(limits.concurrency) as f64,
            batch: limits.batch,
            not_before: now,
            shunned_until: now,
            next_call: now,
            faults: 0,
            last_fault: now,
            since_batch_change: 0,
            calls: BTreeMap::new(),
            requests: 0,
            errors: 0,
            bytes: 0,
        }
    }

    pub fn has_room(&self) -> bool {
        self.in_flight < self.concurrency as usize
    }

    /// Counts a request, and returns when the rate limit lets it go.
    pub fn book(&mut self, methods: impl ExactSizeIterator<Item = &'static str>) -> Instant {
        let start = self.next_call.max(Instant::now());
        if let Some(rate) = self.limits.rate {
            self.next_call = start + Duration::from_secs_f64(methods.len() as f64 / rate);
        }
        self.requests += 1;
        methods.for_each(|method| *self.calls.entry(method).or_default() += 1);
        start
    }

    pub fn succeed(&mut self, sent: Instant) {
        // A request from before the last fault says nothing of the present.
        if sent < self.last_fault {
            return;
        }
        (self.condition, self.faults) = (Condition::Healthy, 0);
        self.concurrency = (self.concurrency + 1.0 / self.concurrency).min(self.limits.concurrency as f64);
        self.since_batch_change += 1;
        if self.since_batch_change >= BATCH_PROBATION {
            self.set_batch(self.batch * 2);
        }
    }

    pub fn set_batch(&mut self, calls: usize) {
        (self.batch, self.since_batch_change) = (calls.clamp(1, self.limits.batch), 0);
    }

    pub fn throttle(&mut self, sent: Instant, reason: String, wait: Option<Duration>) {
        // The quota may be smaller than one batch, which waiting would never mend.
        if self.faults >= 2 && sent >= self.last_fault {
            self.set_batch(self.batch / 2);
        }
        self.back_off(sent, wait);
        self.condition = Condition::Throttled(reason);
    }

    pub fn fail(&mut self, sent: Instant, reason: String, wait: Option<Duration>) {
        self.back_off(sent, wait);
        self.shun();
        (self.condition, self.is_verified) = (Condition::Failing(reason), false);
    }

    pub fn refuse(&mut self, reason: String) {
        self.fail(Instant::now(), String::new(), Some(SHUNNED_FOR));
        self.condition = Condition::Refused(reason);
    }

    /// Forgets what it has shown of its chain, since the stored one may have been rewound.
    pub fn pardon(&mut self) {
        self.is_verified = false;
        if matches!(self.condition, Condition::Refused(_)) {
            (self.condition, self.not_before) = (Condition::Healthy, Instant::now());
        }
    }

    pub fn shun(&mut self) {
        self.shunned_until = Instant::now() + SHUNNED_FOR;
    }

    fn back_off(&mut self, sent: Instant, wait: Option<Duration>) {
        let now = Instant::now();
        self.errors += 1;
        // Requests that were under way together count as one fault.
        if sent >= self.last_fault {
            self.not_before = self.not_before.max(now + backoff(self.faults));
            self.concurrency = (self.concurrency / 2.0).max(1.0);
            (self.faults, self.last_fault) = (self.faults + 1, now);
        }
        self.not_before = self.not_before.max(now + wait.unwrap_or_default().min(LONGEST_RETRY_AFTER));
    }

    /// Why it is of no use just now. Being slowed down now and then is normal.
    pub fn trouble(&self) -> Option<&str> {
        let is_long = self.faults >= 4 || self.not_before > Instant::now() + LONGEST_BACKOFF;
        match &self.condition {
            Condition::Throttled(reason) if is_long => Some(reason),
            Condition::Failing(reason) | Condition::Refused(reason) => Some(reason),
            _ => None,
        }
    }

    pub fn report(&self, label: &str) -> Value {
        let (state, error) = match &self.condition {
            Condition::Healthy if self.requests == 0 => ("standby", None),
            Condition::Healthy => ("healthy", None),
            Condition::Throttled(reason) => ("throttled", Some(reason)),
            Condition::Failing(reason) => ("failing", Some(reason)),
            Condition::Refused(reason) => ("refused", Some(reason)),
        };
        json!({
            "url": label,
            "state": state,
            "error": error,
            "calls": self.calls.values().sum::<u64>(),
            "methods": self.calls,
            "requests": self.requests,
            "errors": self.errors,
            "bytes": self.bytes,
            "concurrency": self.concurrency as usize,
            "batch": self.batch,
        })
    }
}
