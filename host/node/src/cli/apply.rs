//! `weir apply`: making a node's graph what a file declares, with the commands that a person would use.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use clap::Args;
use serde_json::{Value, json};

use super::Global;
use super::connection::Connection;
use super::plugin::wait_for_switch;
use super::render;
use crate::command::{Command, Kind, Part, Replay, Step, Verdict};
use crate::config::{Config, Item};

#[derive(Args, Default)]
pub struct Apply {
    /// The file that declares the sources, plugins and sinks
    #[arg(default_value = "weir.toml")]
    file: PathBuf,
    /// Show the plan, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Also remove the parts that the file does not declare, with all that the node stores for them
    #[arg(long)]
    delete: bool,
    #[command(flatten)]
    replay: Replay,
}

impl Apply {
    pub async fn execute(self, global: &Global) -> Result<()> {
        let config = Config::read(&self.file)?;
        ensure!(
            !self.delete || !config.0.is_empty(),
            "{} declares nothing, so --delete would remove everything\nhelp: check that it is the right file",
            self.file.display()
        );
        let node = global.connect(false).await?;
        let steps = plan(&node, &config).await?;
        let say = |line: String| if global.json { Ok(()) } else { global.print(&Value::Null, |_| line) };
        steps.iter().try_for_each(|step| say(self.describe(step)))?;
        let mut report = json!({"plan": steps, "applied": 0});
        if !self.dry_run {
            report["applied"] = self.carry_out(&node, &config, &steps, say).await?.into();
        }
        global.print(&report, |report| match report["applied"].as_u64() {
            _ if self.dry_run => "nothing was changed, as this is a dry run".into(),
            Some(0) => "nothing to change".into(),
            Some(1) => "made 1 change".into(),
            _ => format!("made {} changes", report["applied"]),
        })
    }

    /// For `serve --config`, which logs what it does, and never deletes or replays.
    pub async fn at_start(node: &Connection, config: &Config) -> Result<()> {
        let (apply, steps) = (Self::default(), plan(node, config).await?);
        for step in steps.iter().filter(|step| step.verdict != Verdict::Same) {
            tracing::info!("{}", apply.describe(step));
        }
        let log = |line: String| {
            tracing::info!("{line}");
            Ok(())
        };
        apply.carry_out(node, config, &steps, log).await.map(drop)
    }

    fn describe(&self, Step { kind, name, verdict, changes }: &Step) -> String {
        let changes = changes.join(", ");
        match verdict {
            Verdict::Add => format!("+ add {kind} `{name}`"),
            Verdict::Same => format!("  keep {kind} `{name}`"),
            Verdict::Change if *kind != Kind::Plugin => format!("~ change {kind} `{name}`: {changes}"),
            Verdict::Change if self.replay.replay => format!("~ replay plugin `{name}`: {changes}"),
            Verdict::Change => format!("~ swap plugin `{name}`: {changes}"),
            Verdict::Undeclared if self.delete => format!("- remove {kind} `{name}`"),
            Verdict::Undeclared => {
                format!("  keep {kind} `{name}`, which is not in the file (`apply --delete` removes it)")
            }
        }
    }

    /// Stops at the first step that fails. Returns how many it took.
    async fn carry_out(
        &self,
        node: &Connection,
        config: &Config,
        steps: &[Step],
        say: impl Fn(String) -> Result<()>,
    ) -> Result<usize> {
        let removals = steps.iter().filter(|step| self.delete && step.verdict == Verdict::Undeclared);
        // A sink goes first, to free its destination. The rest go last, once nothing reads them.
        let (sinks, others): (Vec<_>, Vec<_>) = removals.partition(|step| step.kind == Kind::Sink);
        let remove = async |steps: &[&Step]| {
            for Step { kind, name, .. } in steps {
                let report = node.execute(&Command::Remove { kind: *kind, name: name.clone() }, Bytes::new()).await?;
                report["warning"].as_str().map_or(Ok(()), |warning| say(format!("warning: {warning}")))?;
            }
            anyhow::Ok(steps.len())
        };
        let mut count = remove(&sinks).await?;
        for (item, step) in config.0.iter().zip(steps).filter(|(_, step)| step.verdict != Verdict::Same) {
            let report = self.set(node, item, step.verdict == Verdict::Add).await;
            let report = report.with_context(|| format!("{}: {} `{}`", item.place, step.kind, step.name))?;
            if step.kind == Kind::Plugin && step.verdict == Verdict::Change {
                say(render::load(&report))?;
            }
            count += 1;
        }
        Ok(count + remove(&others).await?)
    }

    async fn set(&self, node: &Connection, item: &Item, is_new: bool) -> Result<Value> {
        let name = item.declared.name.clone();
        let command = match item.declared.part.clone() {
            Part::Source(config) if is_new => Command::SourceAdd { name, config },
            Part::Source(config) => Command::SourceUpdate { name, config },
            Part::Sink { input, config } if is_new => Command::SinkAdd { name, input, config },
            Part::Sink { config, .. } => Command::SinkUpdate { name, config },
            Part::Plugin { options, .. } => Command::PluginLoad { name: Some(name), options, replay: self.replay },
        };
        let mut report = node.execute(&command, item.module.clone()).await?;
        // What comes next may read this plugin's new tables.
        if report["action"] == "replaying" {
            let switch = wait_for_switch(node, item.declared.name.clone(), &report["version"]).await?;
            report["action"] = "replayed".into();
            report["invalidated_from"] = switch["invalidated_from"].clone();
        }
        Ok(report)
    }
}

async fn plan(node: &Connection, config: &Config) -> Result<Vec<Step>> {
    let streams = node.execute(&Command::StreamList, Bytes::new()).await?;
    let names: Vec<&str> = streams.as_array().into_iter().flatten().filter_map(|it| it["name"].as_str()).collect();
    config.check_inputs(&names)?;
    let declared = config.0.iter().map(|item| item.declared.clone()).collect();
    Ok(serde_json::from_value(node.execute(&Command::Plan { declared }, Bytes::new()).await?)?)
}
