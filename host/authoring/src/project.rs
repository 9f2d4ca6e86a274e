//! What a path on the command line stands for.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, anyhow, bail};

use crate::embedded::Sdk;
use crate::toolchain;

/// A project's copy of the SDK. Cargo builds from it; for scripts it serves editors.
pub const SDK_FOLDER: &str = ".weir-sdk";
const ENTRIES: [&str; 4] = ["Cargo.toml", "plugin.ts", "plugin.js", "plugin.py"];
const MAX_WATCHED_DEPTH: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Language {
    Rust,
    /// TypeScript
    #[value(aliases = ["typescript"])]
    Ts,
    #[value(aliases = ["py"])]
    Python,
}

impl Language {
    fn of(entry: &Path) -> Option<Self> {
        match entry.extension()?.to_str()? {
            "ts" | "mts" | "js" | "mjs" => Some(Self::Ts),
            "py" => Some(Self::Python),
            _ => entry.ends_with("Cargo.toml").then_some(Self::Rust),
        }
    }
}

/// A project, a script, or a module that is already built.
#[derive(Clone)]
pub struct Project {
    /// Absolute.
    entry: PathBuf,
    folder: PathBuf,
}

impl Project {
    pub fn is_source(path: &Path) -> bool {
        path.is_dir() || Language::of(path).is_some()
    }

    pub fn find(path: &Path) -> Result<Self> {
        let mut entry = path.canonicalize().map_err(|error| {
            anyhow!("cannot open {}: {error}\nhelp: pass a project's folder, a script or a .wasm file", path.display())
        })?;
        if entry.is_dir() {
            let found: Vec<&str> = ENTRIES.into_iter().filter(|name| entry.join(name).is_file()).collect();
            match found[..] {
                [only] => entry.push(only),
                [] => bail!(
                    "{} holds no plugin: it has none of {}\nhelp: `weir plugin new NAME` writes one",
                    entry.display(),
                    ENTRIES.join(", ")
                ),
                _ => bail!("{} holds {}\nhelp: pass the one to use", entry.display(), found.join(" and ")),
            }
        }
        Ok(Self { folder: entry.parent().context("a plugin lies in a folder")?.into(), entry })
    }

    /// Whether its folder is all its own.
    fn has_folder(&self) -> bool {
        ENTRIES.iter().any(|name| self.entry.ends_with(name))
    }

    pub fn fixtures(&self) -> PathBuf {
        if self.has_folder() { self.folder.join("fixtures") } else { self.entry.with_extension("fixtures") }
    }

    /// Returns the module's path. The toolchain's messages go to stderr.
    pub fn build(&self) -> Result<PathBuf> {
        let Some(language) = Language::of(&self.entry) else { return Ok(self.entry.clone()) };
        let copy = self.folder.join(SDK_FOLDER);
        // A clone may have left the copy out.
        let is_named = || fs::read_to_string(&self.entry).is_ok_and(|manifest| manifest.contains(SDK_FOLDER));
        if copy.exists() || (language == Language::Rust && is_named()) {
            Sdk::of(language).unpack(&copy)?;
        }
        let name = if self.has_folder() { self.folder.file_name() } else { self.entry.file_stem() };
        let name = name.unwrap_or_default().to_string_lossy().replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        match language {
            Language::Rust => toolchain::cargo(&self.entry, &self.folder),
            Language::Ts => toolchain::typescript(&self.entry, &name),
            Language::Python => toolchain::python(&self.entry, &name),
        }
        .with_context(|| format!("cannot build {}", self.entry.display()))
    }

    /// Each file that may affect the output, with its time and size.
    pub fn watched(&self, fixtures: &Path) -> Vec<(PathBuf, Option<SystemTime>, u64)> {
        let mut files = Vec::new();
        let mut pending = vec![(self.folder.clone(), if self.has_folder() { MAX_WATCHED_DEPTH } else { 1 })];
        pending.push((fixtures.into(), 0));
        while let Some((folder, depth)) = pending.pop() {
            for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
                let (path, name) = (entry.path(), entry.file_name().to_string_lossy().into_owned());
                let is_ignored = name.starts_with('.') || ["target", "node_modules", "venv"].contains(&name.as_str());
                let extension = path.extension().unwrap_or_default();
                let is_input = Language::of(&path).is_some()
                    || ["rs", "json", "jsonl", "fixture"].iter().any(|kind| extension == *kind);
                match path.metadata() {
                    Ok(_) if is_ignored => {}
                    Ok(facts) if facts.is_dir() => pending.extend(depth.checked_sub(1).map(|depth| (path, depth))),
                    Ok(facts) if is_input || path == self.entry => {
                        files.push((path, facts.modified().ok(), facts.len()))
                    }
                    _ => {}
                }
            }
        }
        files.sort();
        files
    }
}
