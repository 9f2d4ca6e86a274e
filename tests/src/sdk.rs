//! Plugin projects, made and driven as a user would.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

use serde_json::Value;

use crate::{checkout, failure, json_lines, succeed, tools_dir, weir};

/// Projects share one copy of the Rust SDK, which only one of them may bring up to date at a time.
static SHARED_SDK: Mutex<()> = Mutex::new(());

/// An empty folder to work in. Its path is the same in each run, so that unchanged scripts keep their modules.
pub struct Desk(pub PathBuf);

impl Desk {
    pub fn new(name: &str) -> Self {
        let folder = checkout().join("target/desks").join(name);
        let _ = fs::remove_dir_all(&folder);
        fs::create_dir_all(&folder).expect("a folder");
        Self(folder)
    }

    /// `weir`, in this folder.
    pub fn weir(&self, args: &[&str]) -> Command {
        let mut command = weir(&self.0.join(".weir"));
        command.args(args);
        self.prepare(command)
    }

    /// `cargo`, in one of this folder's projects.
    pub fn cargo(&self, project: &str, args: &[&str]) -> Command {
        let mut command = self.prepare(Command::new("cargo"));
        command.args(args).current_dir(self.0.join(project));
        command
    }

    /// All Rust projects share their dependencies' builds, and skip the slow link-time optimisation.
    fn prepare(&self, mut command: Command) -> Command {
        command.current_dir(&self.0).env_remove("CARGO_BUILD_BUILD_DIR").env("CARGO_PROFILE_RELEASE_LTO", "off");
        command.env("CARGO_TARGET_DIR", tools_dir().join("plugin-projects"));
        command
    }

    #[track_caller]
    pub fn ok(&self, args: &[&str]) -> String {
        succeed(&mut self.weir(args))
    }

    /// Runs a command that must fail with status 1, and returns its stderr.
    #[track_caller]
    pub fn fails(&self, args: &[&str]) -> String {
        failure(&mut self.weir(args))
    }

    /// `weir plugin new`. A Rust project's name must be unique among all tests.
    #[track_caller]
    pub fn create(&self, name: &str, language: &str, more: &[&str]) {
        succeed(self.weir(&["plugin", "new", name, "--lang", language]).args(more));
        if language == "rust" {
            let _alone = SHARED_SDK.lock();
            let (own, shared) = (self.0.join(name).join(".weir-sdk"), checkout().join("target/desks/sdk"));
            copy_changes(&own, &shared);
            fs::remove_dir_all(&own).expect("remove the project's SDK");
            std::os::unix::fs::symlink(shared, own).expect("link the shared SDK");
        }
    }

    pub fn read(&self, path: &str) -> String {
        fs::read_to_string(self.0.join(path)).unwrap_or_else(|error| panic!("cannot read {path}: {error}"))
    }

    pub fn write(&self, path: &str, contents: impl AsRef<[u8]>) {
        let path = self.0.join(path);
        fs::create_dir_all(path.parent().expect("a parent")).and_then(|()| fs::write(path, contents)).expect("write");
    }

    /// The records that `weir run PLUGIN --source SOURCE --to LAST` prints.
    #[track_caller]
    pub fn records(&self, plugin: &str, source: &str, last: u64) -> Vec<Value> {
        let printed = self.ok(&["run", plugin, "--source", source, "--to", &last.to_string(), "--final-only"]);
        records_of(&json_lines(&printed))
    }
}

/// The records of data events.
pub fn records_of(events: &[Value]) -> Vec<Value> {
    events.iter().filter_map(|event| event["records"].as_array()).flatten().cloned().collect()
}

/// Files that are alike keep their times, so that cargo does not build them again.
fn copy_changes(from: &Path, to: &Path) {
    if from.is_dir() {
        fs::create_dir_all(to).expect("a folder");
        for entry in fs::read_dir(from).expect("a listing").flatten() {
            copy_changes(&entry.path(), &to.join(entry.file_name()));
        }
    } else if fs::read(from).ok() != fs::read(to).ok() {
        fs::copy(from, to).expect("a copy");
    }
}

/// A script of `plugin-sdk/examples`.
pub fn script(name: &str) -> String {
    checkout().join("plugin-sdk/examples").join(name).display().to_string()
}
