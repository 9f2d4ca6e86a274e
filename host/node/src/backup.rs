//! Backups. One is a folder:
//!
//! ```text
//! store.zst      every entry of the store at one moment
//! archive/       the data folder's own bundles
//! backup.json    the format and the streams; written last, so a folder without it is unfinished
//! ```

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, ErrorKind};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use weir_firehose::archive::DEFAULT_FOLDER as ARCHIVE;
use weir_stream::Store;
use weir_stream::disk::{self, sync};

const FORMAT: &str = "weir-backup-1";
const MANIFEST: &str = "backup.json";
const ENTRIES: &str = "store.zst";
/// Where a restore works, inside the data folder, since that may be a mount point.
const UNFINISHED: &str = "restoring";

/// Makes a folder for its owner alone, or takes an empty one.
fn claim(folder: &Path) -> Result<()> {
    disk::create_folder(folder, 0o700)?;
    for entry in fs::read_dir(folder)? {
        let name = entry?.file_name();
        ensure!(name == "lost+found" || name == UNFINISHED, "it is not empty\nhelp: name a new folder");
    }
    Ok(())
}

/// Refuses a data folder that a restore was making when it was killed, which would otherwise start empty.
pub fn check_restored(data: &Path) -> Result<()> {
    ensure!(
        !data.join(UNFINISHED).exists() || data.join("store").exists(),
        "a restore into {} has not finished\nhelp: if it was cut short, delete that folder and restore again",
        data.display()
    );
    Ok(())
}

/// Returns how many bytes it copied.
fn copy_folder(from: &Path, to: &Path) -> io::Result<u64> {
    if !from.exists() {
        return Ok(0);
    }
    fs::create_dir(to)?;
    let mut bytes = 0;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (from, to) = (entry.path(), to.join(entry.file_name()));
        if from.is_dir() {
            bytes += copy_folder(&from, &to)?;
        } else if !entry.file_name().as_encoded_bytes().contains(&b'#') {
            // A name with `#` is that of a file which is still being written.
            bytes += match fs::copy(&from, &to) {
                // Its blocks had been pruned, and now it is gone too.
                Err(_) if !from.exists() => continue,
                copied => copied?,
            };
            sync(&to)?;
        }
    }
    sync(to).map(|()| bytes)
}

/// It blocks. The node goes on meanwhile, but nothing may be rewound or removed.
pub fn write(store: &Store, folder: &Path) -> Result<Value> {
    let archive = store.path().join(ARCHIVE);
    ensure!(
        !folder.starts_with(std::path::absolute(store.path())?),
        "it lies in the data folder\nhelp: name one outside"
    );
    claim(folder)?;
    let fill = || {
        let mut packer = zstd::Encoder::new(File::create(folder.join(ENTRIES))?, 1)?;
        packer.include_checksum(true)?;
        let mut out = BufWriter::with_capacity(1 << 20, packer);
        let streams = store.dump(&mut out)?;
        let file = out.into_inner().map_err(io::IntoInnerError::into_error)?.finish()?;
        file.sync_all()?;
        // Blocks leave the store only once their bundle is durable, so the bundles are copied second.
        let archive_bytes = copy_folder(&archive, &folder.join(ARCHIVE))?;
        let streams = streams.iter().map(|(name, status)| {
            json!({"name": name, "head": status.length.checked_sub(1), "digest": status.digest.to_string()})
        });
        let manifest = json!({
            "format": FORMAT,
            "taken_at": weir_stream::Value::Timestamp(weir_stream::now_micros()).to_string(),
            "bytes": file.metadata()?.len() + archive_bytes,
            "archive_bytes": archive_bytes,
            "streams": streams.collect::<Value>(),
        });
        // A power cut must not leave the manifest without the rest.
        sync(folder)?;
        fs::write(folder.join(MANIFEST), format!("{manifest:#}\n"))?;
        sync(&folder.join(MANIFEST))?;
        sync(folder)?;
        anyhow::Ok(manifest)
    };
    fill().inspect_err(|_| {
        let _ = [ENTRIES, MANIFEST].map(|name| fs::remove_file(folder.join(name)));
        let _ = fs::remove_dir_all(folder.join(ARCHIVE));
    })
}

/// Makes the data folder `data` from a backup. It blocks, and leaves nothing if it fails.
pub fn restore(folder: &Path, data: &Path) -> Result<Value> {
    let manifest: Value = match fs::read(folder.join(MANIFEST)) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            bail!(
                "it has no {MANIFEST}, so it is no backup or was never finished\nhelp: name a folder that `weir backup` wrote"
            )
        }
        read => serde_json::from_slice(&read?).with_context(|| format!("its {MANIFEST} is damaged"))?,
    };
    ensure!(manifest["format"] == FORMAT, "it has the format {}\nhelp: use the weir that wrote it", manifest["format"]);
    claim(data).with_context(|| format!("cannot use {} as the --data-dir", data.display()))?;
    let work = data.join(UNFINISHED);
    let _ = fs::remove_dir_all(&work);
    let fill = || {
        let entries = File::open(folder.join(ENTRIES)).and_then(zstd::Decoder::new);
        let entries = entries.with_context(|| format!("cannot read its {ENTRIES}"))?;
        Store::load(&work, &mut BufReader::with_capacity(1 << 20, entries))?;
        let bytes = copy_folder(&folder.join(ARCHIVE), &work.join(ARCHIVE))?;
        ensure!(manifest["archive_bytes"] == bytes, "its archive is not as it was written\nhelp: use another backup");
        let mut names = fs::read_dir(&work)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
        // The store comes last, so that it never appears without its bundles.
        names.sort();
        for name in names {
            fs::rename(work.join(&name), data.join(name))?;
            sync(data)?;
        }
        anyhow::Ok(())
    };
    let outcome = fill();
    let _ = fs::remove_dir_all(&work);
    outcome.map(|()| manifest)
}
