//! One stream's folder in the archive, for callers that block.
//!
//! Streams are read from any thread, async or not, so requests run on a small runtime of their own.

use std::ops::Range;
use std::sync::{Arc, LazyLock, mpsc};

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use futures::TryStreamExt;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt, PutMode, PutPayload};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::runtime::{Builder, Runtime};
use weir_chain::objects;

use super::leftovers::Leftovers;
use super::stamped::{self, Magic};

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

pub fn link_name(base: u64) -> String {
    format!("links/{base:010}.link")
}

/// A stream's folder, as a job names it. `${VAR}` in the place is not expanded.
#[derive(Clone, Serialize, Deserialize)]
pub struct Location {
    pub place: String,
    pub folder: String,
}

impl Location {
    pub fn open(&self) -> Result<Folder> {
        Folder::open(&self.place, &self.folder, false)
    }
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

/// A bucket's client is kept, with its connections and its credentials.
fn open_store(place: &str, create: bool) -> Result<Arc<dyn ObjectStore>> {
    static BUCKETS: Mutex<Vec<(String, Arc<dyn ObjectStore>)>> = Mutex::new(Vec::new());
    if let Some((_, store)) = BUCKETS.lock().iter().find(|(known, _)| known == place) {
        return Ok(store.clone());
    }
    let store = if create { objects::open(place)? } else { objects::open_existing(place)? };
    BUCKETS.lock().extend(objects::local_path(place).is_none().then(|| (place.into(), store.clone())));
    Ok(store)
}

impl Folder {
    pub(super) fn open(place: &str, folder: &str, create: bool) -> Result<Self> {
        let shown = format!("{}/{folder}", objects::describe(place).trim_end_matches('/'));
        let leftovers = objects::local_path(place).map(|root| Arc::new(Leftovers::new(root)));
        Ok(Self { store: open_store(place, create)?, folder: folder.into(), shown, leftovers })
    }

    /// With no secret in it.
    pub fn shown(&self) -> &str {
        &self.shown
    }

    pub fn file(&self, name: &str) -> File {
        let (path, name) = (format!("{}/{name}", self.folder).into(), format!("{}/{name}", self.shown));
        File { store: self.store.clone(), path, name, leftovers: self.leftovers.clone() }
    }

    /// The names of the files in `inner` that sort after `after`, in no order.
    pub(super) async fn list(&self, inner: &str, after: &str) -> Result<Vec<String>> {
        let inner = Path::from(format!("{}/{inner}", self.folder));
        let listed = self.store.list_with_offset(Some(&inner), &format!("{inner}/{after}").into());
        let names = listed.map_ok(|meta| meta.location.filename().unwrap_or_default().to_owned());
        names.try_collect().await.map_err(|error| anyhow!("cannot list {}: {error}", self.shown))
    }

    /// The names of all the streams' folders in this one's archive.
    pub(super) async fn siblings(&self) -> Result<Vec<String>> {
        let listed = self.store.list_with_delimiter(None).await;
        let listed = listed.map_err(|error| anyhow!("cannot list the folders beside {}: {error}", self.shown))?;
        Ok(listed.common_prefixes.iter().map(ToString::to_string).collect())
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
        self.find().await?.ok_or_else(|| self.missing())
    }

    async fn find(&self) -> Result<Option<Bytes>> {
        self.if_there(async { self.store.get(&self.path).await?.bytes().await }.await)
    }

    /// What [`stamped::encode`] wrote, if the file exists.
    pub async fn find_stamped<T: prost::Message + Default>(&self, magic: Magic) -> Result<Option<T>> {
        let decode = |content| {
            stamped::decode(magic, &content).with_context(|| {
                format!("{} is damaged, or another weir wrote it\nhelp: restore or remove it", self.name)
            })
        };
        self.find().await?.map(decode).transpose()
    }

    pub async fn exists(&self) -> Result<bool> {
        Ok(self.if_there(self.store.head(&self.path).await)?.is_some())
    }

    /// Says whether it wrote, which it does not if the file exists.
    pub async fn create(&self, content: Bytes) -> Result<bool> {
        self.create_from(vec![content]).await
    }

    /// As [`File::create`], with the content in parts.
    pub async fn create_from(&self, parts: Vec<Bytes>) -> Result<bool> {
        self.put(parts.into_iter().collect(), PutMode::Create).await
    }

    /// Puts a file of the bundle at `base` if it is absent. One that is there must agree, unless it may be replaced.
    /// Says whether it wrote.
    pub(super) async fn put_agreeing(
        &self,
        base: u64,
        content: &Bytes,
        may_replace: bool,
        agrees: impl FnOnce(&Bytes) -> bool,
    ) -> Result<bool> {
        if self.create(content.clone()).await? {
            return Ok(true);
        }
        let theirs = self.whole().await?;
        if theirs == content || agrees(&theirs) {
            return Ok(false);
        }
        ensure!(
            may_replace,
            "{} is damaged, or holds other blocks than this stream\n\
             help: find out which is right, then remove that file or `weir source rewind` to before block {base}",
            self.name
        );
        self.put(content.clone().into(), PutMode::Overwrite).await
    }

    async fn put(&self, content: PutPayload, mode: PutMode) -> Result<bool> {
        let has_written = match self.store.put_opts(&self.path, content, mode.into()).await {
            Ok(_) => Ok(true),
            Err(object_store::Error::AlreadyExists { .. }) => Ok(false),
            Err(error) => Err(anyhow!("cannot write {}: {error}", self.name)),
        };
        let Some(leftovers) = self.leftovers.clone() else { return has_written };
        let path = self.path.clone();
        let synced =
            tokio::task::spawn_blocking(move || (leftovers.after_put(path.as_ref(), &has_written), has_written));
        let (synced, has_written) = synced.await?;
        synced.with_context(|| format!("cannot write {}", self.name)).and(has_written)
    }

    pub(super) fn is_remote(&self) -> bool {
        self.leftovers.is_none()
    }

    fn if_there<T>(&self, outcome: object_store::Result<T>) -> Result<Option<T>> {
        match outcome {
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            other => other.map(Some).map_err(|error| self.failure(error)),
        }
    }

    fn failure(&self, error: object_store::Error) -> anyhow::Error {
        match error {
            object_store::Error::NotFound { .. } => self.missing(),
            other => anyhow!("cannot read {}: {other}", self.name),
        }
    }

    pub fn missing(&self) -> anyhow::Error {
        anyhow!("{} is missing\nhelp: put it back, or pass the --archive that has it", self.name)
    }

    pub fn damaged(&self) -> String {
        format!("{} is damaged\nhelp: restore it from a copy, or `weir source rewind` to before it", self.name)
    }
}
