//! Who reads whom: finding a plugin's inputs, and the readers of a stream.

use anyhow::{Context, Result, bail, ensure};
use weir_chain::evm::FilterSpec;
use weir_runtime::{Input, InputKind, Manifest, Record};
use weir_sources::Detail;
use weir_stream::{Store, Stream};

use super::{Entry, Node, SinkRecord, SourceRecord, blocking};
use crate::command::Kind;

/// The source or plugin that writes a stream.
pub fn owner(stream: &str) -> &str {
    stream.split_once('.').map_or(stream, |(owner, _)| owner)
}

/// The plugins and sinks that read what `name` writes, however far downstream.
/// Notices are never cut, so their readers count only `with_notices`.
pub fn readers(store: &Store, name: &str, with_notices: bool) -> Result<Vec<(Kind, String)>> {
    let plugins = Record::all(store)?;
    let mut owners = vec![name.to_owned()];
    let reads = |owners: &[String], input: &str| {
        owners.iter().any(|name| name == owner(input)) && (with_notices || input != Record::notices_of(owner(input)))
    };
    while let Some(next) = plugins
        .iter()
        .find(|plugin| !owners.contains(&plugin.name) && plugin.inputs().any(|input| reads(&owners, input)))
    {
        owners.push(next.name.clone());
    }
    let sinks = SinkRecord::all(store)?
        .into_iter()
        .filter(|sink| reads(&owners, &sink.input))
        .map(|sink| (Kind::Sink, sink.name));
    Ok(owners[1..].iter().map(|name| (Kind::Plugin, name.clone())).chain(sinks).collect())
}

pub fn list(parts: &[(Kind, String)]) -> String {
    parts.iter().map(|(kind, name)| format!("{kind} `{name}`")).collect::<Vec<_>>().join(", ")
}

/// The filter of an input that `eth_getLogs` alone can serve.
pub fn logs_filter(input: &Input) -> Option<&str> {
    match &input.kind {
        InputKind::Chain { filter: Some(json), .. }
            if FilterSpec::parse(json).is_ok_and(|filter| filter.needs_only_logs()) =>
        {
            Some(json)
        }
        _ => None,
    }
}

impl Node {
    /// The source that `stream` belongs to, if it keeps one stream per filter.
    fn logs_source(&self, stream: &str) -> Result<Option<SourceRecord>> {
        Ok(SourceRecord::find(&self.store, owner(stream))?
            .filter(|source| source.config.options.detail == Some(Detail::Logs)))
    }

    /// A stream for each input of plugin `name`: the one `given`, else the one it had, else the only one that fits.
    pub(super) fn choose_inputs(
        &self,
        name: &str,
        manifest: &Manifest,
        given: &[String],
        previous: &[String],
    ) -> Result<Vec<String>> {
        let names = || manifest.inputs.iter().map(|input| format!("`{}`", input.name)).collect::<Vec<_>>().join(", ");
        let mut chosen: Vec<Option<String>> = vec![None; manifest.inputs.len()];
        for (input, stream) in given.iter().filter_map(|text| text.split_once('=')) {
            let index = manifest.inputs.iter().position(|known| known.name == input);
            chosen[index.with_context(|| format!("it has no input `{input}`\nhelp: its inputs are {}", names()))?] =
                Some(stream.into());
        }
        for stream in given.iter().filter(|text| !text.contains('=')) {
            let free = chosen.iter_mut().find(|slot| slot.is_none());
            *free.with_context(|| {
                format!("more streams were given than it has inputs\nhelp: its inputs are {}", names())
            })? = Some(stream.clone());
        }
        let mut downstream: Vec<String> = readers(&self.store, name, true)?
            .into_iter()
            .filter(|(kind, _)| *kind == Kind::Plugin)
            .map(|(_, name)| name)
            .collect();
        downstream.push(name.into());
        let is_downstream = |stream: &str| downstream.iter().any(|name| name == owner(stream));

        let mut streams = Vec::new();
        for (index, (input, chosen)) in manifest.inputs.iter().zip(chosen).enumerate() {
            let kept = previous.get(index).filter(|_| previous.len() == manifest.inputs.len()).cloned();
            let stream = match chosen.or(kept) {
                Some(stream) => stream,
                None => self
                    .only_fit(input, self.store.streams().into_iter().filter(|stream| !is_downstream(stream.name())))?,
            };
            ensure!(
                !is_downstream(&stream),
                "reading `{stream}` would make a cycle, since that stream is made from `{name}`"
            );
            ensure!(
                !Record::is_shadow(&stream),
                "`{stream}` only lasts until its replay is done\nhelp: read the plugin's own stream"
            );
            streams.push(self.store.stream(&stream)?.name().into());
        }
        Ok(streams)
    }

    fn only_fit(&self, input: &Input, streams: impl Iterator<Item = Stream>) -> Result<String> {
        let (mut fitting, mut reasons) = (Vec::new(), String::new());
        for stream in streams.filter(|stream| !Record::is_shadow(stream.name())) {
            let name = stream.name();
            match self.logs_source(name)? {
                Some(source) if source.name != name => {}
                Some(_) if logs_filter(input).is_some() => fitting.push(name.to_owned()),
                _ => match input.filter(&stream.status().schema, &self.environment.chains) {
                    Ok(_) => fitting.push(name.to_owned()),
                    Err(error) => {
                        reasons += &format!("\n  `{name}`: {}", format!("{error:#}").lines().next().unwrap_or_default())
                    }
                },
            }
        }
        // What `weir run` left in the folder is paused, and is rarely what is meant.
        let mut live = Vec::new();
        for stream in &fitting {
            let source = SourceRecord::find(&self.store, owner(stream))?.map(|source| source.paused);
            let is_paused = source.or(Record::find(&self.store, owner(stream))?.map(|plugin| plugin.paused));
            live.extend((is_paused != Some(true)).then(|| stream.clone()));
        }
        let fitting = if live.is_empty() { fitting } else { live };
        match &fitting[..] {
            [only] => Ok(only.clone()),
            [] => bail!(
                "no stream fits its input `{}`{reasons}\nhelp: first add the source or the plugin that it reads",
                input.name
            ),
            _ if fitting.contains(&input.name) => Ok(input.name.clone()),
            _ => bail!(
                "several streams fit its input `{}`: {}\nhelp: pass --input {0}=STREAM",
                input.name,
                fitting.join(", ")
            ),
        }
    }

    /// Replaces each `logs` source among `streams` with its stream for that input's filter.
    /// Returns the streams that this created, which [`Node::settle_new_streams`] must be given.
    pub async fn narrow_inputs(&self, manifest: &Manifest, streams: &mut [String]) -> Result<Vec<String>> {
        let mut created = Vec::new();
        for (input, stream) in manifest.inputs.iter().zip(streams) {
            let (Some(source), Some(filter)) = (self.logs_source(stream)?, logs_filter(input)) else { continue };
            let known = self.streams_of(&source.name);
            let (store, filter) = (self.store.clone(), filter.to_owned());
            *stream = blocking(move || weir_sources::stream_for(&store, &source.name, &source.config, &filter)).await?;
            if known.iter().all(|known| known.name() != stream) {
                created.push(stream.clone());
            }
        }
        Ok(created)
    }

    /// Has the sources fill the streams that a load created, or removes those if the load failed.
    pub async fn settle_new_streams(&self, created: &[String], keep: bool) -> Result<()> {
        for stream in created {
            let was_running = self.stop_source(owner(stream)).await;
            if !keep {
                let mut txn = self.store.begin();
                self.store.stream(stream)?.writer()?.remove(&mut txn);
                blocking(move || Ok(txn.commit()?)).await?;
            }
            if was_running {
                self.start_source(SourceRecord::get(&self.store, owner(stream))?);
            }
        }
        Ok(())
    }
}
