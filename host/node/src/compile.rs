//! Compiling modules without risk to the node.
//!
//! A module of a few kilobytes can take the compiler gigabytes, and nothing in the module shows that beforehand. So a
//! new one is first compiled into the cache by a process of its own, which gives up past a limit.

use std::fs;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use weir_runtime::{Engine, Loader, Program, Settings};

use crate::monitor::resident_bytes;

/// A plugin in Python takes about 400.
const DEFAULT_MAX_MIB: u64 = 2048;
const MAX_MIB_VARIABLE: &str = "WEIR_COMPILE_MIB";
const MAX_TIME: Duration = Duration::from_secs(600);
const WATCH_INTERVAL: Duration = Duration::from_millis(5);
/// Each thread holds the function that it works on, so the limit would otherwise depend on the machine.
const MOST_THREADS: usize = 4;

/// An engine that is made when the first module is loaded, since many commands load none.
pub struct LazyEngine {
    cache: Option<PathBuf>,
    engine: OnceLock<Result<Engine, String>>,
    /// Held during a trial, so that their memory does not add up.
    trying: Mutex<()>,
}

fn engine(cache: Option<&Path>) -> Result<Engine> {
    Engine::new(cache.map(|cache| cache.join("compiled")).as_deref())
}

impl LazyEngine {
    /// The compile cache is `WEIR_CACHE_DIR`, or else in `data`. With neither, modules are compiled with no trial.
    pub fn new(data: Option<&Path>) -> Self {
        let cache = std::env::var_os("WEIR_CACHE_DIR").map(PathBuf::from).or(data.map(|data| data.join("cache")));
        Self { cache, engine: OnceLock::new(), trying: Mutex::default() }
    }

    fn try_compiling(&self, module: &[u8], cache: &Path) -> Result<()> {
        let folder = cache.join("tried");
        let passed = folder.join(const_hex::encode(Sha256::digest(module)));
        if passed.exists() {
            return Ok(());
        }
        let _alone = self.trying.lock();
        let threads = std::thread::available_parallelism().map_or(1, |cores| cores.get().min(MOST_THREADS));
        // This path still leads to the running program after an upgrade has replaced its file.
        let mut command = Command::new("/proc/self/exe");
        command.args(["compile", "--"]).arg(cache).env("RAYON_NUM_THREADS", threads.to_string());
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn();
        let mut child = child.context("cannot start the compiler")?;
        // If it has ended early, its status says why.
        let _ = child.stdin.take().map(|mut stdin| stdin.write_all(module));
        let output = child.wait_with_output()?;
        let cause = match String::from_utf8_lossy(&output.stdout).trim() {
            "" => format!("the compiler ended with {}", output.status),
            said => said.into(),
        };
        ensure!(output.status.success(), "{cause}\nhelp: build it with optimisation, and split its largest functions");
        // Without this the trial is only made again.
        let _ = fs::create_dir_all(folder).and_then(|()| fs::write(passed, ""));
        Ok(())
    }
}

impl Loader for LazyEngine {
    fn load(&self, module: &[u8], settings: &Settings) -> Result<Arc<dyn Program>> {
        let engine = self.engine.get_or_init(|| engine(self.cache.as_deref()).map_err(|error| format!("{error:#}")));
        let engine = engine.as_ref().map_err(|error| anyhow!("cannot start the WebAssembly engine: {error}"))?;
        self.cache.iter().try_for_each(|cache| self.try_compiling(module, cache))?;
        engine.load(module, settings)
    }
}

/// The trial itself, on the module that stdin holds. It watches its own limits, in case the node is killed meanwhile.
pub fn run_trial(cache: &Path) -> Result<()> {
    // The version that it will replace is still running, and comes first.
    let _ = rustix::process::nice(5);
    let mut module = Vec::new();
    std::io::stdin().read_to_end(&mut module)?;
    let most_mib = std::env::var(MAX_MIB_VARIABLE).ok().and_then(|text| text.parse().ok()).unwrap_or(DEFAULT_MAX_MIB);
    let start = Instant::now();
    std::thread::spawn(move || {
        while resident_bytes().unwrap_or(0) >> 20 < most_mib && start.elapsed() <= MAX_TIME {
            std::thread::sleep(WATCH_INTERVAL);
        }
        let limit = if start.elapsed() > MAX_TIME {
            format!("{MAX_TIME:?}")
        } else {
            format!("{most_mib} MiB ({MAX_MIB_VARIABLE})")
        };
        let _ = writeln!(std::io::stdout(), "compiling it takes more than the limit of {limit}");
        std::process::exit(1);
    });
    // The node meets the same error, and explains it.
    let _ = engine(Some(cache))?.compile(&module);
    Ok(())
}
