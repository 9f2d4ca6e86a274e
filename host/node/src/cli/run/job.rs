//! Watching a run's parts until its sink has all that it was asked for, or one of them halts.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use weir_runtime::{Handle, Level};
use weir_stream::{Order, Phase, Stream};

use crate::cli::progress::Progress;
use crate::cli::render;
use crate::graph::{Node, SinkRecord, Task};

const POLL: Duration = Duration::from_millis(50);

/// The three parts while they run.
pub struct Job<'a> {
    pub node: &'a Node,
    pub input: Stream,
    pub output: Stream,
    pub source: Task,
    pub plugin: Handle,
    pub sink_record: SinkRecord,
    pub sink: Option<Task>,
    pub stop_block: Option<u64>,
    pub json: bool,
    pub progress: Progress,
    pub next_log_line: u64,
    /// How long a halted plugin gets for a reorg to set it going again.
    pub grace: Duration,
}

impl Job<'_> {
    pub async fn finish(&mut self) -> Result<()> {
        // Stored blocks may have been orphaned since the last run, and must not be delivered as they are.
        while self.source.activity.report().state == Phase::Starting || !self.is_plugin_on_same_fork() {
            self.check_plugin_runs()?;
            self.tick(Duration::from_millis(5)).await;
        }
        let (sink, mut halted_at) = (self.start_sink()?, None);
        loop {
            if sink.has_ended() {
                return self.outcome(&sink);
            }
            self.check_plugin_runs()?;
            let (source, plugin) = (self.source.activity.report(), self.plugin.activity().report());
            halted_at = (plugin.state == Phase::Halted).then(|| halted_at.unwrap_or_else(Instant::now));
            let has_plugin_halted = halted_at.is_some_and(|at| self.source.has_ended() || at.elapsed() >= self.grace);
            let is_exhausted = self.source.has_ended() && self.has_plugin_caught_up();
            let has_enough = self.stop_block.is_some() && self.deliverable() >= self.stop_block;
            if (has_plugin_halted || is_exhausted) && !has_enough {
                // What is done is delivered first.
                let asked = self.stop_block;
                self.drain(sink).await?;
                return match (
                    plugin.error.filter(|_| has_plugin_halted),
                    source.error.filter(|_| source.state == Phase::Halted),
                    asked,
                ) {
                    (Some(error), ..) => Err(anyhow!(error).context("the plugin halted")),
                    (_, Some(error), _) => Err(anyhow!(error).context("the source halted")),
                    (.., Some(asked)) => Err(anyhow!(
                        "the source ended before block {asked} was there, or final where the sink needs that"
                    )),
                    _ => Ok(()),
                };
            }
            tokio::select! {
                () = sink.ended() => {}
                () = self.tick(POLL) => {}
            }
        }
    }

    fn start_sink(&mut self) -> Result<Task> {
        Ok(self.sink.insert(self.node.start_sink(self.sink_record.clone(), self.stop_block, self.json)?).clone())
    }

    fn outcome(&mut self, sink: &Task) -> Result<()> {
        self.show();
        let report = sink.activity.report();
        report
            .error
            .filter(|_| report.state == Phase::Halted)
            .map_or(Ok(()), |error| Err(anyhow!(error).context("the sink halted")))
    }

    fn check_plugin_runs(&self) -> Result<()> {
        ensure!(
            !self.plugin.has_ended(),
            "the plugin halted: {}",
            self.plugin.activity().report().error.unwrap_or_default()
        );
        Ok(())
    }

    fn is_plugin_on_same_fork(&self) -> bool {
        let inherited = self.output.status().inherited.clone();
        self.input.status().roots().iter().all(|root| inherited.contains(root))
    }

    fn has_plugin_caught_up(&self) -> bool {
        let (input, output) = (self.input.status(), self.output.status());
        let is_behind =
            input.progress.is_after(&output.progress) || input.finality.mark.is_after(&output.finality.mark);
        self.is_plugin_on_same_fork() && !is_behind && self.plugin.activity().report().position >= Some(input.length)
    }

    /// The last block that the sink can be given now.
    fn deliverable(&self) -> Option<u64> {
        let status = self.output.status();
        if weir_sinks::is_final_only(&self.sink_record.config) {
            status.finality.mark.number()
        } else {
            status.progress.number()
        }
    }

    /// Has the sink deliver all that there is, now that no more will come.
    async fn drain(&mut self, mut sink: Task) -> Result<()> {
        let status = self.output.status();
        self.stop_block = self
            .deliverable()
            .filter(|last| status.schema.order() == Order::Block && *last >= status.schema.first_block());
        // Only a stop makes a sink close its files. One that prints would start over, and needs none.
        if self.stop_block.is_some() && weir_sinks::is_external(&self.sink_record.config) {
            sink.stop().await;
            sink = self.start_sink()?;
            while !sink.has_ended() {
                self.tick(POLL).await;
            }
        }
        let end =
            if weir_sinks::is_final_only(&self.sink_record.config) { status.finality.position } else { status.length };
        while !sink.has_ended() && sink.activity.report().position.unwrap_or(0) < end {
            self.tick(POLL).await;
        }
        self.outcome(&sink)
    }

    async fn tick(&mut self, pause: Duration) {
        self.show();
        tokio::time::sleep(pause).await;
    }

    fn show(&mut self) {
        let plugin = self.plugin.activity().report();
        for line in self.plugin.logs().since(self.next_log_line) {
            self.next_log_line = line.number + 1;
            // The cause of a halt is shown as the error.
            let is_cause = line.level == Level::Error && plugin.state == Phase::Halted;
            if line.level != Level::Debug && !is_cause {
                self.progress.say(&render::printable(&render::log_line(&serde_json::json!(line))));
            }
        }
        let (source, sink) = (self.source.activity.report(), self.sink.as_ref().map(|sink| sink.activity.report()));
        let trouble = [Some(&source), Some(&plugin), sink.as_ref()]
            .into_iter()
            .flatten()
            .find_map(|report| report.error.as_deref());
        let status = self.output.status();
        // A sink that writes files confirms rarely, so the plugin's progress says more.
        self.progress.show(
            "blocks",
            status.schema.first_block(),
            status.progress.number(),
            self.stop_block.or(source.upstream_head),
            trouble,
        );
    }
}
