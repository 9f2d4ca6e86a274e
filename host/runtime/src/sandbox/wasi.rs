//! The WASI that a guest sees: no files, network or environment, the step's time as
//! its clock, randomness seeded by the step, and stdout and stderr as its log.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{SeedableRng, TryRng};
use wasmtime::component::{Linker, Resource};
use wasmtime_wasi::cli::{IsTerminal, StdoutStream};
use wasmtime_wasi::p2::{DynPollable, OutputStream, Pollable, StreamError, StreamResult};
use wasmtime_wasi::{HostMonotonicClock, HostWallClock, WasiCtx};

use super::host::Host;
use crate::{Fault, Level, LogLine};

/// What one step may log, counting a little for each line.
const MAX_LOG_BYTES: usize = 4 << 20;
const LINE_BYTES: usize = 64;

pub fn add_to_linker(linker: &mut Linker<Box<Host>>) -> wasmtime::Result<()> {
    wasmtime_wasi::p2::add_to_linker_sync(linker)?;
    // A guest asleep in the host could not be interrupted.
    let mut clock = linker.allow_shadowing(true).instance("wasi:clocks/monotonic-clock@0.2.12")?;
    for name in ["subscribe-instant", "subscribe-duration"] {
        clock.func_wrap(name, |_, (_,): (u64,)| -> wasmtime::Result<(Resource<DynPollable>,)> {
            Err(Fault::Failed("it tried to sleep, but a plugin's clock stands still within a step".into()).into())
        })?;
    }
    Ok(())
}

/// What WASI shows of the current step, and what it has collected.
#[derive(Default)]
pub struct Surroundings(Mutex<Current>);

#[derive(Default)]
struct Current {
    time: Duration,
    seed: u64,
    random: Option<Xoshiro256PlusPlus>,
    log_bytes: usize,
    lines: Vec<LogLine>,
    /// The unfinished last lines of stdout and stderr.
    partial: [Vec<u8>; 2],
}

const LEVELS: [Level; 2] = [Level::Info, Level::Error];

impl Current {
    fn charge(&mut self, bytes: usize) -> Result<(), Fault> {
        self.log_bytes += bytes;
        match self.log_bytes {
            0..=MAX_LOG_BYTES => Ok(()),
            _ => Err(Fault::Failed(format!("it logged more than {} MiB in one step", MAX_LOG_BYTES >> 20))),
        }
    }

    fn end_line(&mut self, stream: usize) {
        let line = std::mem::take(&mut self.partial[stream]);
        if !line.trim_ascii().is_empty() {
            self.lines.push(LogLine::new(LEVELS[stream], String::from_utf8_lossy(&line).trim_end()));
        }
    }
}

impl Surroundings {
    pub fn wasi(self: &Arc<Self>) -> WasiCtx {
        WasiCtx::builder()
            .stdout(Output(self.clone(), 0))
            .stderr(Output(self.clone(), 1))
            .wall_clock(Shared(self.clone()))
            .monotonic_clock(Shared(self.clone()))
            .secure_random(Shared(self.clone()))
            .insecure_random(Shared(self.clone()))
            .insecure_random_seed(0)
            .max_random_size(1 << 20)
            .allow_tcp(false)
            .allow_udp(false)
            .allow_ip_name_lookup(false)
            .build()
    }

    pub fn begin(&self, micros: i64, seed: u64) {
        *self.0.lock() = Current { time: Duration::from_micros(micros.max(0) as u64), seed, ..Current::default() };
    }

    pub fn log(&self, level: Level, message: &str) -> Result<(), Fault> {
        let mut current = self.0.lock();
        current.charge(LINE_BYTES + message.len())?;
        current.lines.push(LogLine::new(level, message));
        Ok(())
    }

    pub fn take_lines(&self) -> Vec<LogLine> {
        let mut current = self.0.lock();
        current.end_line(0);
        current.end_line(1);
        std::mem::take(&mut current.lines)
    }
}

struct Shared(Arc<Surroundings>);

impl Shared {
    fn with_random<T>(&self, draw: impl FnOnce(&mut Xoshiro256PlusPlus) -> T) -> T {
        let Current { seed, random, .. } = &mut *self.0.0.lock();
        draw(random.get_or_insert_with(|| Xoshiro256PlusPlus::seed_from_u64(*seed)))
    }
}

impl HostWallClock for Shared {
    fn resolution(&self) -> Duration {
        Duration::from_micros(1)
    }

    fn now(&self) -> Duration {
        self.0.0.lock().time
    }
}

impl HostMonotonicClock for Shared {
    fn resolution(&self) -> u64 {
        1000
    }

    fn now(&self) -> u64 {
        HostWallClock::now(self).as_nanos() as u64
    }
}

impl TryRng for Shared {
    type Error = Infallible;

    fn try_next_u32(&mut self) -> Result<u32, Infallible> {
        self.with_random(TryRng::try_next_u32)
    }

    fn try_next_u64(&mut self) -> Result<u64, Infallible> {
        self.with_random(TryRng::try_next_u64)
    }

    fn try_fill_bytes(&mut self, bytes: &mut [u8]) -> Result<(), Infallible> {
        self.with_random(|random| random.try_fill_bytes(bytes))
    }
}

/// Stdout (0) or stderr (1).
#[derive(Clone)]
struct Output(Arc<Surroundings>, usize);

impl IsTerminal for Output {
    fn is_terminal(&self) -> bool {
        false
    }
}

impl StdoutStream for Output {
    fn p2_stream(&self) -> Box<dyn OutputStream> {
        Box::new(self.clone())
    }

    /// Only WASI 0.3 would write here, and it is not linked.
    fn async_stream(&self) -> Box<dyn tokio::io::AsyncWrite + Send + Sync> {
        Box::new(tokio::io::sink())
    }
}

#[wasmtime_wasi::async_trait]
impl Pollable for Output {
    async fn ready(&mut self) {}
}

impl OutputStream for Output {
    fn write(&mut self, bytes: Bytes) -> StreamResult<()> {
        let mut current = self.0.0.lock();
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            let ends_line = piece.ends_with(b"\n");
            let cost = piece.len() + if ends_line { LINE_BYTES } else { 0 };
            current.charge(cost).map_err(|fault| StreamError::Trap(fault.into()))?;
            current.partial[self.1].extend_from_slice(piece);
            if ends_line {
                current.end_line(self.1);
            }
        }
        Ok(())
    }

    fn flush(&mut self) -> StreamResult<()> {
        Ok(())
    }

    fn check_write(&mut self) -> StreamResult<usize> {
        Ok(64 << 10)
    }
}
