//! `weir.toml`: the sources, plugins and sinks that a node should have.

mod table;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use clap::Args;
use toml::de::DeTable;
use weir_sinks::{SinkConfig, SinkOptions};
use weir_sources::{SourceConfig, SourceOptions};

use crate::command::{Declared, Kind, LoadOptions, Part};
use crate::graph::owner;
use table::{Table, Text, suggest};

const MAX_FILE_BYTES: u64 = 16 << 20;
const SECTIONS: [(&str, Kind); 3] = [("sources", Kind::Source), ("plugins", Kind::Plugin), ("sinks", Kind::Sink)];

#[derive(Args)]
struct SourceKeys {
    #[arg(long, required = true)]
    spec: Vec<String>,
    #[command(flatten)]
    options: SourceOptions,
}

#[derive(Args)]
struct PluginKeys {
    #[arg(long)]
    module: PathBuf,
    #[command(flatten)]
    options: LoadOptions,
}

#[derive(Args)]
struct SinkKeys {
    #[arg(long)]
    spec: String,
    #[arg(long)]
    input: String,
    #[command(flatten)]
    options: SinkOptions,
}

pub struct Item {
    pub declared: Declared,
    /// Empty except for a plugin.
    pub module: Bytes,
    /// The file and the line of its table.
    pub place: String,
    /// The file and the line of its `input`.
    input_place: String,
}

impl Item {
    /// The streams that it names.
    fn inputs(&self) -> Vec<&str> {
        let inputs = match &self.declared.part {
            Part::Source(_) => &[],
            Part::Plugin { options, .. } => &options.inputs[..],
            Part::Sink { input, .. } => std::slice::from_ref(input),
        };
        inputs.iter().map(|input| input.split_once('=').map_or(&input[..], |(_, stream)| stream)).collect()
    }

    fn writes(&self, stream: &str) -> bool {
        self.declared.name == stream && self.declared.part.kind() != Kind::Sink
    }
}

/// A file's parts, each after those that it reads.
pub struct Config(pub Vec<Item>);

impl Config {
    /// Reads the file and the modules that it names. No other thread may depend on the working folder meanwhile.
    pub fn read(path: &Path) -> Result<Self> {
        let read = || {
            anyhow::ensure!(path.metadata()?.len() <= MAX_FILE_BYTES, "it is over {} MiB", MAX_FILE_BYTES >> 20);
            Ok(std::fs::read_to_string(path)?)
        };
        let content = read().map_err(|error: anyhow::Error| {
            anyhow!("cannot read {}: {error}\nhelp: name a TOML file, saved as UTF-8", path.display())
        })?;
        // Paths in the file start from its folder, and each kind of part knows best which are paths.
        let working = std::env::current_dir()?;
        std::env::set_current_dir(std::path::absolute(path)?.parent().context("the file has no folder")?)?;
        let items = parse(&Text { path, content: &content });
        std::env::set_current_dir(working)?;
        ordered(items?).map(Self)
    }

    /// Refuses an input that neither the file nor the node, with its `streams`, has.
    pub fn check_inputs(&self, streams: &[&str]) -> Result<()> {
        let mut known: Vec<String> = streams.iter().map(|name| name.to_string()).collect();
        for Declared { name, part } in self.0.iter().map(|item| &item.declared) {
            known.extend((part.kind() != Kind::Sink).then(|| name.clone()));
            known.extend((part.kind() == Kind::Plugin).then(|| weir_runtime::Record::notices_of(name)));
        }
        for item in &self.0 {
            if let Some(input) = item.inputs().into_iter().find(|input| !known.iter().any(|name| name == input)) {
                let help = suggest(input, known.iter().map(String::as_str).filter(|name| !item.writes(owner(name))));
                return Err(anyhow!("{}: there is no stream `{input}`\nhelp: {help}", item.input_place));
            }
        }
        Ok(())
    }
}

fn parse(text: &Text<'_>) -> Result<Vec<Item>> {
    let root = DeTable::parse(text.content).map_err(|error| {
        let help = "write each line as [table.name] or key = value, with text in quotes and plain spaces between";
        text.mistake(error.span().unwrap_or_default().start, error.message(), help)
    })?;
    let mut items: Vec<Item> = Vec::new();
    for (section, parts) in table::in_order(root.get_ref()) {
        let (at, section) = (section.span().start, section.get_ref());
        let Some((_, kind)) = SECTIONS.into_iter().find(|(name, _)| name == section) else {
            let help = suggest(section, SECTIONS.map(|(name, _)| name));
            return Err(text.mistake(at, &format!("`{section}` is not a section"), &help));
        };
        let shapeless = |at| text.mistake(at, &format!("each {kind} needs a name"), &format!("write [{section}.NAME]"));
        for (name, keys) in table::in_order(parts.get_ref().as_table().ok_or_else(|| shapeless(at))?) {
            let at = name.span().start;
            let table = Table { text, kind, at, keys: keys.get_ref().as_table().ok_or_else(|| shapeless(at))? };
            let (name, place) = (name.get_ref().to_string(), text.place(at));
            weir_stream::check_name(&name).context(place.clone())?;
            if kind != Kind::Sink && items.iter().any(|item| item.writes(&name)) {
                let what = format!("a source and a plugin are both called `{name}`");
                return Err(text.mistake(at, &what, "rename one, as each writes a stream of its name"));
            }
            let (part, module) = part(&table)?;
            items.push(Item { declared: Declared { name, part }, module, place, input_place: table.place_of("input") });
        }
    }
    Ok(items)
}

fn part(table: &Table<'_>) -> Result<(Part, Bytes)> {
    let part = match table.kind {
        Kind::Source => {
            let SourceKeys { spec, options } = table.parse()?;
            Part::Source(SourceConfig { specs: spec, options }.anchored().context(table.place_of("spec"))?)
        }
        Kind::Sink => {
            let SinkKeys { spec, input, options } = table.parse()?;
            Part::Sink { input, config: SinkConfig { spec, options }.anchored().context(table.place_of("spec"))? }
        }
        Kind::Plugin => {
            let PluginKeys { module, mut options } = table.parse()?;
            let module = crate::cli::read_module(&module).context(table.place_of("module"))?;
            options.settings.replace = true;
            return Ok((Part::Plugin { digest: weir_runtime::module_digest(&module), options }, module));
        }
    };
    Ok((part, Bytes::new()))
}

/// Sources, then plugins, then sinks, and otherwise in the file's order as far as inputs allow.
fn ordered(mut waiting: Vec<Item>) -> Result<Vec<Item>> {
    waiting.sort_by_key(|item| item.declared.part.kind());
    let mut items = Vec::new();
    while let Some(first) = waiting.first() {
        let is_ready =
            |item: &Item| item.inputs().iter().all(|input| !waiting.iter().any(|it| it.writes(owner(input))));
        let next = waiting.iter().position(is_ready).with_context(|| {
            format!(
                "{}: these inputs lead round in a circle\nhelp: a plugin cannot read what is made from it",
                first.input_place
            )
        })?;
        items.push(waiting.remove(next));
    }
    Ok(items)
}
