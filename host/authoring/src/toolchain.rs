//! Driving each language's tools, and installing those that are missing.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::Value;

use crate::embedded::{Sdk, short_digest, write};
use crate::project::Language;

const TARGET: &str = "wasm32-wasip2";
const NEEDS_RUST: &str = "install Rust 1.95 or later from https://rustup.rs";
const NEEDS_NODE: &str = "install Node.js 18 or later, with npm";
const NEEDS_PYTHON: &str = "install Python 3.9 or later, with its venv module (on Debian: apt install python3-venv)";
const SEE_ABOVE: &str = "its messages are above";

/// Where toolchains and built scripts are kept. All of it can be made again.
pub fn cache() -> Result<PathBuf> {
    let configured = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let base = configured.or_else(|| Some(std::env::home_dir()?.join(".cache")));
    Ok(base.context("there is no home folder to keep toolchains in\nhelp: set XDG_CACHE_HOME")?.join("weir"))
}

/// Returns the command's stdout. `missing` says how to get the program, and `failed` what to do if it fails.
fn run(command: &mut Command, missing: &str, failed: &str) -> Result<String> {
    let program = Path::new(command.get_program()).file_name().unwrap_or_default().display().to_string();
    let output =
        command.stdin(Stdio::null()).stderr(Stdio::inherit()).output().map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => anyhow!("`{program}` is not installed\nhelp: {missing}"),
            _ => anyhow!("cannot run `{program}`: {error}"),
        })?;
    ensure!(output.status.success(), "`{program}` failed\nhelp: {failed}");
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

pub fn cargo(manifest: &Path, folder: &Path) -> Result<PathBuf> {
    // In the project's folder, where its toolchain file and its cargo settings apply.
    let tool = |program: &str, arguments: &[&str], missing: &str, failed: &str| {
        run(Command::new(program).args(arguments).current_dir(folder), missing, failed)
    };
    let libraries = tool("rustc", &["--print", "target-libdir", "--target", TARGET], NEEDS_RUST, NEEDS_RUST)?;
    if !Path::new(libraries.trim()).exists() {
        let help = format!("install Rust's standard library for {TARGET}, as `rustup target add {TARGET}` does");
        tool("rustup", &["target", "add", TARGET], &help, &help)?;
    }
    let build = ["build", "--release", "--target", TARGET, "--message-format", "json-render-diagnostics"];
    let messages = tool("cargo", &build, NEEDS_RUST, SEE_ABOVE)?;
    let messages = messages.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let own = messages.filter(|message| message["manifest_path"].as_str().map(Path::new) == Some(manifest));
    let files = own.flat_map(|message| message["filenames"].as_array().cloned().unwrap_or_default());
    let mut modules = files.filter_map(|file| file.as_str().map(PathBuf::from));
    modules
        .find(|file| file.extension().is_some_and(|extension| extension == "wasm"))
        .context("cargo built no module\nhelp: a plugin's Cargo.toml needs `crate-type = [\"cdylib\"]` under `[lib]`")
}

pub fn typescript(entry: &Path, name: &str) -> Result<PathBuf> {
    let manifest = ("package.json", include_str!("../../../plugin-sdk/typescript/package.json"));
    let (_, sdk) = set_up(Language::Ts, manifest, |folder| {
        // Both tools come as prebuilt packages, and need no install scripts.
        let install = ["install", "--ignore-scripts", "--no-audit", "--no-fund", "--loglevel=error"];
        run(Command::new("npm").args(install).current_dir(folder), NEEDS_NODE, "check that npm reaches its registry")
    })?;
    script(Command::new("node").arg(sdk.join("plugin-sdk/typescript/build.js")), entry, name, NEEDS_NODE)
}

pub fn python(entry: &Path, name: &str) -> Result<PathBuf> {
    let manifest = ("requirements.txt", include_str!("../../../plugin-sdk/python/requirements.txt"));
    let (folder, sdk) = set_up(Language::Python, manifest, |folder| {
        run(
            Command::new("python3").args(["-m", "venv", "--clear", "venv"]).current_dir(folder),
            NEEDS_PYTHON,
            NEEDS_PYTHON,
        )?;
        let install = ["-m", "pip", "install", "--quiet", "--disable-pip-version-check", "-r", manifest.0];
        let mut pip = Command::new(folder.join("venv/bin/python"));
        run(pip.args(install).current_dir(folder), NEEDS_PYTHON, "check that pip reaches its index")
    })?;
    let mut command = Command::new(folder.join("venv/bin/python"));
    let help = format!("its Python is gone; delete {}, and build again", folder.display());
    script(command.arg(sdk.join("plugin-sdk/python/build.py")), entry, name, &help)
}

/// Holds a folder against other builds until the file is dropped.
fn lock(folder: &Path) -> Result<File> {
    let file = fs::create_dir_all(folder).and_then(|()| File::create(folder.join("lock")));
    file.and_then(|file| file.lock().map(|()| file)).with_context(|| format!("cannot use {}", folder.display()))
}

/// Installs what `manifest` lists, once. Returns that folder, and the SDK's within it.
fn set_up(
    language: Language,
    (manifest_name, manifest): (&str, &str),
    install: impl FnOnce(&Path) -> Result<String>,
) -> Result<(PathBuf, PathBuf)> {
    let folder = cache()?.join("toolchains").join(short_digest([manifest.as_bytes()]));
    let _lock = lock(&folder)?;
    let installed = folder.join("installed");
    if !installed.exists() {
        eprintln!("installing the toolchain in {}", folder.display());
        write(&folder.join(manifest_name), manifest)?;
        install(&folder)?;
        write(&installed, "")?;
    }
    let sdk = Sdk::of(language);
    let place = folder.join(sdk.digest());
    sdk.unpack(&place)?;
    Ok((folder, place))
}

fn script(builder: &mut Command, entry: &Path, name: &str, missing: &str) -> Result<PathBuf> {
    let folder = cache()?.join("scripts").join(short_digest([entry.as_os_str().as_encoded_bytes()]));
    let _lock = lock(&folder)?;
    let module = folder.join(format!("{name}.wasm"));
    run(builder.arg(entry).arg(name).arg(&module), missing, SEE_ABOVE)?;
    Ok(module)
}
