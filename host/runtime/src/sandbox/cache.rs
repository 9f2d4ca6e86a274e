//! wasmtime's cache of compiled code, with checksums.
//!
//! It stores zstd frames that have none, so a flipped bit would run as machine code. But it does compare the checksum
//! of a frame that has one, and compiles again if that fails. So each file is packed anew once it is written.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result};
use wasmtime::{Cache, CacheConfig};

/// In the byte after a frame's magic number.
const HAS_CHECKSUM: u8 = 0b100;

pub fn open(folder: &Path) -> Result<Cache> {
    let mut config = CacheConfig::new();
    config.with_directory(std::path::absolute(folder)?);
    // Packing a popular file tighter would drop its checksum.
    config.with_optimized_compression_usage_counter_threshold(u64::MAX);
    let cache = Cache::new(config).map_err(anyhow::Error::from);
    let cache = cache.with_context(|| format!("cannot use {} as the compile cache", folder.display()))?;
    // A kill may have come just after a compilation.
    add_checksums(&cache);
    Ok(cache)
}

pub fn add_checksums(cache: &Cache) {
    let list = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let files = list(&cache.directory().join("modules")).flat_map(|version| list(&version).collect::<Vec<_>>());
    for path in files.filter(|path| path.extension().is_none()) {
        // The cache only saves time.
        if add_checksum(&path).is_err() {
            let _ = fs::remove_file(path);
        }
    }
}

fn add_checksum(path: &Path) -> io::Result<()> {
    let (mut file, mut header) = (File::open(path)?, [0; 5]);
    file.read_exact(&mut header)?;
    if header[4] & HAS_CHECKSUM != 0 {
        return Ok(());
    }
    // wasmtime's own clearing up removes a file of this name that a kill has left.
    let unfinished = path.with_extension(format!("wip-checksum-{}", rand::random::<u64>()));
    let mut packer = zstd::Encoder::new(File::create(&unfinished)?, 0)?;
    packer.include_checksum(true)?;
    zstd::stream::copy_decode(header.chain(file), &mut packer)?;
    packer.finish()?;
    fs::rename(unfinished, path)
}
