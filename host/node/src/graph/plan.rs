//! Comparing the parts that a file declares with those that the node has. It changes nothing.

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde_json::Value;
use weir_runtime::{Record, Settings};

use super::update::settle_source;
use super::{Entry, Node, SinkRecord, SourceRecord, wiring};
use crate::command::{Declared, Kind, LoadOptions, Part, Step, Verdict};

/// The names of the fields that differ. Their values may be secret.
fn differences(old: &impl Serialize, new: &impl Serialize) -> Result<Vec<String>> {
    let (Value::Object(old), new) = (serde_json::to_value(old)?, serde_json::to_value(new)?) else {
        return Ok(Vec::new());
    };
    Ok(old.into_iter().filter(|(key, value)| new[key] != *value).map(|(key, _)| key.replace('_', "-")).collect())
}

fn named_if(name: &str, has_changed: bool) -> Option<String> {
    has_changed.then(|| name.into())
}

impl Node {
    /// A step for each of `declared`, in order, and then one for each other part, readers first.
    pub(super) async fn plan(&self, declared: &[Declared]) -> Result<Vec<Step>> {
        let mut steps = Vec::new();
        for Declared { name, part } in declared {
            let kind = part.kind();
            let changes = self.changes(name, part).await.with_context(|| format!("cannot change {kind} `{name}`"))?;
            let verdict = match &changes {
                None => Verdict::Add,
                Some(changes) if changes.is_empty() => Verdict::Same,
                Some(_) => Verdict::Change,
            };
            steps.push(Step { kind, name: name.clone(), verdict, changes: changes.unwrap_or_default() });
        }
        let mut others = Vec::new();
        for kind in [Kind::Sink, Kind::Plugin, Kind::Source] {
            for part in self.list(kind)? {
                let name = part["name"].as_str().unwrap_or_default().to_owned();
                if !steps.iter().any(|step| step.kind == kind && step.name == name) {
                    let readers = if kind == Kind::Sink { 0 } else { wiring::readers(&self.store, &name, true)?.len() };
                    others.push((readers, Step { kind, name, verdict: Verdict::Undeclared, changes: Vec::new() }));
                }
            }
        }
        others.sort_by_key(|(readers, _)| *readers);
        Ok(steps.into_iter().chain(others.into_iter().map(|(_, step)| step)).collect())
    }

    /// What differs, or `None` if the node has no such part.
    async fn changes(&self, name: &str, part: &Part) -> Result<Option<Vec<String>>> {
        let mut changes = Vec::new();
        match part {
            Part::Source(config) => {
                let Some(stored) = SourceRecord::find(&self.store, name)? else { return Ok(None) };
                let config = settle_source(&stored.config, config.clone())?;
                changes.extend(named_if("spec", stored.config.specs != config.specs));
                changes.extend(differences(&stored.config.options, &config.options)?);
            }
            Part::Sink { input, config } => {
                let Some(stored) = SinkRecord::find(&self.store, name)? else { return Ok(None) };
                ensure!(
                    stored.input == *input,
                    "it reads `{}`, and its place there means nothing in `{input}`\nhelp: give it another name",
                    stored.input
                );
                changes.extend(named_if("spec", stored.config.spec != config.spec));
                changes.extend(differences(&stored.config.options, &config.options)?);
            }
            Part::Plugin { digest, options } => {
                let Some(stored) = Record::find(&self.store, name)? else { return Ok(None) };
                let newest = stored.versions.iter().rfind(|version| version.rejected.is_none());
                let newest = newest.context("it has no version")?;
                let build = stored.shadow.as_ref().unwrap_or(&stored.live);
                changes.extend(named_if("module", newest.module != *digest));
                changes.extend(differences(&newest.settings, &options.over(Settings::default()))?);
                changes.extend(named_if("from", options.from.is_some() && options.from != build.from_block));
                changes.extend(named_if("input", !self.reads(name, options, &build.inputs).await.unwrap_or(false)));
            }
        }
        Ok(Some(changes))
    }

    /// Whether loading with `options` would leave the plugin with the inputs that it has.
    async fn reads(&self, name: &str, options: &LoadOptions, inputs: &[String]) -> Result<bool> {
        let manifest = self.plugin(name)?.with(|plugin| Ok(plugin.live().manifest().clone())).await?;
        let chosen = self.choose_inputs(name, &manifest, &options.inputs, inputs)?;
        // A `logs` source stands for its stream with the plugin's filter.
        let is_same = |(chosen, own): (&String, &String)| {
            chosen == own
                || (chosen == wiring::owner(own) && matches!(SourceRecord::find(&self.store, chosen), Ok(Some(_))))
        };
        Ok(chosen.len() == inputs.len() && chosen.iter().zip(inputs).all(is_same))
    }
}
