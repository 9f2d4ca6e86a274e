//! The SDKs' sources, laid out as in the checkout.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use include_dir::{Dir, include_dir};
use weir_stream::Digest;

use crate::project::Language;

macro_rules! source {
    ($path:literal) => {
        (PathBuf::from($path), &include_bytes!(concat!("../../../", $path))[..])
    };
}

static ABI: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/../../plugin-sdk/abi/src");
static MACROS: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/../../plugin-sdk/macros/src");
static RUST: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/../../plugin-sdk/sdk/src");
static TYPESCRIPT: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/../../plugin-sdk/typescript/src");
static PYTHON: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/../../plugin-sdk/python/weir");

/// One language's SDK, as paths and contents.
pub struct Sdk(Vec<(PathBuf, &'static [u8])>);

impl Sdk {
    pub fn of(language: Language) -> Self {
        let mut sdk = Self(vec![source!("wit/plugin.wit")]);
        match language {
            Language::Rust => {
                sdk.0.extend([
                    source!("plugin-sdk/abi/Cargo.toml"),
                    source!("plugin-sdk/macros/Cargo.toml"),
                    source!("plugin-sdk/sdk/Cargo.toml"),
                ]);
                sdk.add("plugin-sdk/abi/src", &ABI);
                sdk.add("plugin-sdk/macros/src", &MACROS);
                sdk.add("plugin-sdk/sdk/src", &RUST);
            }
            Language::Ts => {
                sdk.0
                    .extend([source!("plugin-sdk/typescript/build.js"), source!("plugin-sdk/typescript/package.json")]);
                sdk.add("plugin-sdk/typescript/src", &TYPESCRIPT);
            }
            Language::Python => {
                sdk.0.push(source!("plugin-sdk/python/build.py"));
                sdk.add("plugin-sdk/python/weir", &PYTHON);
            }
        }
        sdk
    }

    fn add(&mut self, place: &str, folder: &'static Dir<'static>) {
        self.0.extend(folder.files().map(|file| (Path::new(place).join(file.path()), file.contents())));
        folder.dirs().for_each(|inner| self.add(place, inner));
    }

    pub fn digest(&self) -> String {
        short_digest(self.0.iter().map(|(_, contents)| *contents))
    }

    /// Leaves alone the files that are up to date, so that nothing is rebuilt for them.
    pub fn unpack(&self, folder: &Path) -> Result<()> {
        for (path, contents) in &self.0 {
            let path = folder.join(path);
            if fs::read(&path).ok().as_deref() != Some(contents) {
                write(&path, contents)?;
            }
        }
        Ok(())
    }
}

/// For a folder's name.
pub fn short_digest<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> String {
    const_hex::encode(&Digest::of(parts).0[..8])
}

/// Writes a file whole or not at all, and makes its folder.
pub fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    let unfinished = path.with_added_extension("new");
    let written = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(&unfinished, contents));
    written.and_then(|()| fs::rename(&unfinished, path)).with_context(|| format!("cannot write {}", path.display()))
}
