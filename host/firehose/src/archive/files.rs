//! One stream's folder in the archive, for callers that block.
//!
//! Streams are read from any thread, async or not, so requests run on a small runtime of their own.

use std::ops::Range;
use std::sync::{Arc, LazyLock, mpsc};

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt, PutMode};
use tokio::runtime::{Builder, Runtime};
use weir_chain::objects;

use super::leftovers::Leftovers;

static RUNTIME: LazyLock<std::io::Result<Runtime>> = LazyLock::new(|| {
    let threads = std::thread::available_parallelism().map_or(1, |cores| cores.get().min(8));
    Builder::new_multi_thread().worker_threads(threads).thread_name("archive").enable_all().build()
});

/// Work that has started.
pub struct Pending<T>(mpsc::Receiver<Result<T>>);

impl<T: Send + 'static> Pending<T> {
    pub fn start(work: impl Future<Output = Result<T>> + Send + 'static) -> Self {
        let (done, result) = mpsc::channel();
        match &*RUNTIME {
            Ok(runtime) => drop(runtime.spawn(async move { _ = done.send(work.await) })),
            Err(error) => _ = done.send(Err(anyhow!("cannot start a thread: {error}"))),
        }
        Self(result)
    }

    pub fn wait(self) -> Result<T> {
        self.0.recv().context("the archive's thread failed")?
    }
}

/// Checks a place, and makes a folder's path hold from any working directory.
pub fn anchored(place: &str) -> Result<String> {
    objects::open(place).context("cannot open the archive")?;
    if place.contains("://") || place.starts_with("${") {
        return Ok(place.into());
    }
    Ok(std::path::absolute(place)?.display().to_string())
}

pub fn bundle_name(base: u64) -> String {
    format!("merged-blocks/{base:010}.dbin.zst")
}

pub fn side_name(base: u64) -> String {
    format!("side/{base:010}.side")
}

/// One file, which its errors name.
#[derive(Clone)]
pub struct File {
    store: Arc<dyn ObjectStore>,
    path: Path,
    pub name: String,
    leftovers: Option<Arc<Leftovers>>,
}

#[derive(Clone)]
pub struct Folder {
    store: Arc<dyn ObjectStore>,
    folder: String,
    shown: String,
    leftovers: Option<Arc<Leftovers>>,
}

impl Folder {
    pub fn open(place: &str, folder: &str, create: bool) -> Result<Self> {
        let store = if create { objects::open(place)? } else { objects::open_existing(place)? };
        let shown = format!("{}/{folder}", objects::describe(place).trim_end_matches('/'));
        let leftovers = objects::local_path(place).map(|root| Arc::new(Leftovers::new(root)));
        Ok(Self { store, folder: folder.into(), shown, leftovers })
    }

    pub fn file(&self, name: &str) -> File {
        let path = format!("{}/{name}", self.folder).into();
        File {
            store: self.store.clone(),
            path,
            name: format!("{}/{name}", self.shown),
            leftovers: self.leftovers.clone(),
        }
    }
}

impl File {
    /// A range that runs past the end is cut there.
    pub async fn range(&self, range: Range<u64>) -> Result<Bytes> {
        self.store.get_range(&self.path, range).await.map_err(|error| self.failure(error))
    }

    pub async fn ranges(&self, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        self.store.get_ranges(&self.path, ranges).await.map_err(|error| self.failure(error))
    }

    pub async fn whole(&self) -> Result<Bytes> {
        async { self.store.get(&self.path).await?.bytes().await }.await.map_err(|error| self.failure(error))
    }

    /// Says whether it wrote, which it does not if the file exists and `mode` is [`PutMode::Create`].
    pub fn put(&self, content: &Bytes, mode: PutMode) -> Result<bool> {
        let (file, content) = (self.clone(), content.clone());
        let put = async move {
            match file.store.put_opts(&file.path, content.into(), mode.into()).await {
                Ok(_) => Ok(true),
                Err(object_store::Error::AlreadyExists { .. }) => Ok(false),
                Err(error) => Err(anyhow!("cannot write {}: {error}", file.name)),
            }
        };
        let has_written = Pending::start(put).wait();
        if let Some(leftovers) = &self.leftovers {
            let synced = leftovers.after_put(self.path.as_ref(), &has_written);
            synced.with_context(|| format!("cannot write {}", self.name))?;
        }
        has_written
    }

    fn failure(&self, error: object_store::Error) -> anyhow::Error {
        match error {
            object_store::Error::NotFound { .. } => {
                anyhow!("{} is missing\nhelp: put it back, or pass the --archive that has it", self.name)
            }
            other => anyhow!("cannot read {}: {other}", self.name),
        }
    }

    pub fn damaged(&self) -> String {
        format!("{} is damaged\nhelp: restore it from a copy, or `weir source rewind` to before it", self.name)
    }
}
