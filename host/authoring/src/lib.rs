//! Creates, builds and tests plugin projects. The SDKs are embedded, so none of it needs a checkout.

mod abi;
mod embedded;
mod fixture;
mod project;
mod record;
mod rehearsal;
mod scaffold;
mod toolchain;

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Subcommand;
use weir_client::Client;
use weir_stream::blocking;

use project::Project;

#[derive(Subcommand)]
pub enum Command {
    /// Write a plugin project, from an example or from a contract's ABI
    New(scaffold::New),
    /// Build a project or a script, and print the module's path
    Build {
        /// A project's folder, or a .ts, .js or .py script
        #[arg(default_value = ".")]
        path: PathBuf,
    },
    /// Run a plugin on its fixtures, compare with its snapshot, and check restarts and forks
    Test(rehearsal::Test),
    /// Rebuild on each change, and show what changed in the output
    Dev(rehearsal::Dev),
    /// Save a range of a stream or of a source as a fixture
    Record(record::Record),
}

/// Runs a command. `node` is awaited only by those that read a stored stream.
pub async fn execute(command: Command, node: impl Future<Output = Result<Client>>) -> Result<()> {
    match command {
        Command::New(new) => new.execute(),
        Command::Build { path } => {
            let module = blocking(move || Project::find(&path)?.build()).await?;
            rehearsal::say(module.display())
        }
        Command::Test(test) => blocking(move || test.execute()).await,
        Command::Dev(dev) => dev.execute(node).await,
        Command::Record(record) => record.execute(node).await,
    }
}

/// The module that `path` stands for: a script or a project is built, and any other file is itself. It blocks.
pub fn module_for(path: &Path) -> Result<PathBuf> {
    if Project::is_source(path) { Project::find(path)?.build() } else { Ok(path.into()) }
}
