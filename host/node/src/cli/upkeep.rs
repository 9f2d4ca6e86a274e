//! `weir token`, `backup`, `restore` and `verify`.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use clap::Subcommand;
use serde_json::Value;

use super::Global;
use super::render::{self, text};
use crate::access::Rights;
use crate::command::Command;
use crate::graph::blocking;

#[derive(Subcommand)]
pub enum Token {
    /// Make a token, and print it this once
    Create {
        name: String,
        #[command(flatten)]
        rights: Rights,
    },
    /// List the tokens' names and rights
    List,
    /// Refuse a token from now on, and end its open reads
    Revoke { name: String },
}

impl Token {
    pub async fn execute(self, global: &Global) -> Result<()> {
        match self {
            Self::Create { name, rights } => {
                // A node on a public address needs a token before its first start.
                if global.node.is_none() && !global.data_dir.join("FORMAT").exists() {
                    drop(weir_stream::Store::open(&global.data_dir)?);
                }
                let render = |report: &Value| {
                    if report["is_first"] == true {
                        eprintln!("From now on the node asks every caller for a token, on loopback too.");
                    }
                    text(&report["token"])
                };
                global.report(Command::TokenCreate { name, rights }, render).await
            }
            Self::List => {
                let columns =
                    [("TOKEN", "/name"), ("SCOPES", "/scopes"), ("STREAMS", "/streams"), ("CREATED", "/created_at")];
                global.report(Command::TokenList, |tokens| render::table(tokens, &columns)).await
            }
            Self::Revoke { name } => {
                let render = |report: &Value| format!("revoked token `{}`", text(&report["name"]));
                global.report(Command::TokenRevoke { name }, render).await
            }
        }
    }
}

fn contents(manifest: &Value) -> String {
    render::table(&manifest["streams"], &[("STREAM", "/name"), ("HEAD", "/head"), ("DIGEST", "/digest")])
}

pub async fn backup(global: &Global, folder: &Path) -> Result<()> {
    ensure!(
        global.node.is_none() || folder.is_absolute(),
        "the backup is written on the node's machine\nhelp: give the full path of a folder there"
    );
    let render = |manifest: &Value| format!("{}backed up to {}", contents(manifest), folder.display());
    global.report(Command::Backup { folder: std::path::absolute(folder)? }, render).await
}

pub async fn restore(global: &Global, folder: &Path) -> Result<()> {
    ensure!(global.node.is_none(), "a restore makes a new data folder on this machine\nhelp: leave out --node");
    let (from, data) = (folder.to_owned(), global.data_dir.clone());
    let manifest = blocking(move || crate::backup::restore(&from, &data)).await;
    let manifest = manifest.with_context(|| format!("cannot restore {}", folder.display()))?;
    let data = global.data_dir.display();
    global.print(&manifest, |it| format!("{}restored {data} as it was at {}", contents(it), text(&it["taken_at"])))
}

pub async fn verify(global: &Global, streams: Vec<String>) -> Result<()> {
    let report = global.connect(true).await?.execute(&Command::Verify { streams }, Bytes::new()).await?;
    let columns = [("STREAM", "/name"), ("MESSAGES", "/checked"), ("ARCHIVED", "/archived"), ("RESULT", "/result")];
    global.print(&report, |report| render::table(report, &columns))?;
    let fault = |stream: &Value| Some(format!("`{}`: {}", text(&stream["name"]), stream["error"].as_str()?));
    let faults: Vec<String> = report.as_array().into_iter().flatten().filter_map(fault).collect();
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}
