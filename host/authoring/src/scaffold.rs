//! `weir plugin new`.

use std::fs;
use std::path::PathBuf;

use alloy_primitives::Address;
use anyhow::{Context, Result, ensure};

use crate::abi::{self, Contract};
use crate::embedded::{Sdk, write};
use crate::fixture::Fixture;
use crate::project::{Language, SDK_FOLDER};
use crate::rehearsal::say;

#[derive(clap::Args)]
pub struct New {
    /// The folder to create. Its name is the plugin's
    name: PathBuf,
    #[arg(long, value_enum, default_value = "rust")]
    lang: Language,
    /// Index each event of this ABI: a bare array, a Hardhat or Foundry artifact, or an Etherscan reply
    #[arg(long, value_name = "FILE")]
    abi: Option<PathBuf>,
    /// Only this contract's events; repeat it for several [default: any contract's]
    #[arg(long, requires = "abi", value_delimiter = ',', value_parser = |text: &str| text.trim().parse::<Address>())]
    address: Vec<Address>,
    /// The first block to read, such as the one that created the contract
    #[arg(long, requires = "abi", value_name = "BLOCK")]
    from: Option<u64>,
}

impl New {
    pub fn execute(self) -> Result<()> {
        let folder = std::path::absolute(&self.name)?;
        let name = folder.file_name().unwrap_or_default().to_string_lossy();
        ensure!(
            weir_stream::check_name(&name).is_ok() && name.starts_with(|first: char| first.is_ascii_alphabetic()),
            "`{name}` cannot name a plugin\nhelp: use up to 64 letters, digits, `_` and `-`, starting with a letter"
        );
        ensure!(
            !folder.exists() || fs::read_dir(&folder).is_ok_and(|mut entries| entries.next().is_none()),
            "{} already exists\nhelp: choose another name, or an empty folder",
            self.name.display()
        );
        let read = |path: &PathBuf| {
            Contract::read(path, self.address.clone(), self.from)
                .with_context(|| format!("cannot use {} as an ABI", path.display()))
        };
        let contract = self.abi.as_ref().map(read).transpose()?;
        let files = self.files(&name, contract.as_ref())?;
        if let Some(contract) = &contract {
            abi::sample(contract)?.save(&Fixture::path(&folder.join("fixtures"), "chain"))?;
        }
        files.iter().try_for_each(|(path, contents)| write(&folder.join(path), contents))?;
        Sdk::of(self.lang).unpack(&folder.join(SDK_FOLDER))?;

        let tables = contract.map_or_else(|| vec!["transfers".into()], Contract::into_tables);
        let source = if self.abi.is_some() { "evm-rpc:URL" } else { "demo" };
        say(format_args!("wrote {}, with the tables {}", self.name.join(files[0].0).display(), tables.join(", ")))?;
        say(format_args!("next: weir plugin test {0}\n      weir run {0} --source {source}", self.name.display()))
    }

    /// The plugin's source comes first.
    fn files(&self, name: &str, contract: Option<&Contract>) -> Result<Vec<(&'static str, String)>> {
        let source =
            |generate: fn(&Contract) -> Result<String>, example: &str| contract.map_or(Ok(example.into()), generate);
        let mut files = match self.lang {
            Language::Rust => vec![
                ("src/lib.rs", source(abi::rust, include_str!("../../../plugins/erc20_transfers/src/lib.rs"))?),
                ("Cargo.toml", include_str!("../templates/Cargo.toml.in").replace("{name}", name)),
                // It starts the project on the versions that the SDK is tested with.
                ("Cargo.lock", include_str!("../../../plugin-sdk/Cargo.lock").into()),
            ],
            Language::Ts => vec![
                (
                    "plugin.ts",
                    source(abi::typescript, include_str!("../../../plugin-sdk/examples/erc20_transfers.ts"))?,
                ),
                ("tsconfig.json", include_str!("../templates/tsconfig.json.in").into()),
            ],
            Language::Python => vec![
                ("plugin.py", source(abi::python, include_str!("../../../plugin-sdk/examples/erc20_transfers.py"))?),
                ("pyproject.toml", include_str!("../templates/pyproject.toml.in").into()),
            ],
        };
        files.push((".gitignore", "/target\n/.weir\n".into()));
        Ok(files)
    }
}
