//! A subject, and the JetStream stream that holds it alone.

use std::error::Error as _;

use anyhow::{anyhow, ensure};
use async_nats::jetstream::context::{GetStreamByNameErrorKind, PublishError, PublishErrorKind};
use async_nats::jetstream::message::{PublishMessage, StreamMessage};
use async_nats::jetstream::stream::{Config, RawMessageErrorKind, Stream};
use async_nats::jetstream::{self, ErrorCode};
use weir_queue::Address;

use crate::fault::{Fault, Outcome, Remedy, halt};

const MAX_SUBJECT_BYTES: usize = 200;

pub struct Subject {
    name: String,
    context: jetstream::Context,
}

/// The end of a JetStream stream.
pub struct Tail {
    pub sequence: u64,
    /// `None` if there never was a message, or retention has taken it.
    pub message: Option<StreamMessage>,
}

/// One message, and what to call it in an error.
pub struct Letter {
    pub id: String,
    pub message: PublishMessage,
    pub label: String,
}

fn passing(what: &str, error: impl std::fmt::Display) -> Fault {
    Fault::passing(anyhow!("cannot {what}: {error}\nhelp: check that the server has JetStream (`nats-server -js`)"))
}

impl Subject {
    pub async fn connect(url: &str, stream: &str) -> Outcome<Self> {
        let (address, name) = read_url(url, stream)?;
        Ok(Self { name, context: jetstream::new(address.connect().await.map_err(Fault::passing)?) })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    async fn find(&self) -> Outcome<Option<Stream>> {
        let name = match self.context.stream_by_subject(&self.name).await {
            Err(error) if error.kind() == GetStreamByNameErrorKind::NotFound => return Ok(None),
            found => found.map_err(|error| passing("look for the subject's stream", error))?,
        };
        let stream = self.context.get_stream(&name).await.map_err(|error| passing("read the stream", error))?;
        let config = &stream.cached_info().config;
        // The stream's last sequence is what keeps messages in order, and a second writer out.
        if config.subjects != [self.name.clone()] || config.sources.is_some() || config.no_ack {
            halt!(
                "the JetStream stream `{name}` takes more than `{}`, or sends no acks\n\
                 help: choose a subject that no stream takes, or make a stream for that subject alone",
                self.name
            );
        }
        Ok(Some(stream))
    }

    pub async fn create(&self) -> Outcome {
        if self.find().await?.is_none() {
            let name = self.name.replace('_', "__").replace('.', "_");
            let config = Config { name, subjects: vec![self.name.clone()], ..Config::default() };
            self.context.create_stream(config).await.map_err(|error| passing("create the stream", error))?;
        }
        Ok(())
    }

    pub async fn tail(&self) -> Outcome<Tail> {
        let Some(stream) = self.find().await? else { return Ok(Tail { sequence: 0, message: None }) };
        let state = &stream.cached_info().state;
        let message = match state.messages {
            0 => None,
            _ => match stream.get_raw_message(state.last_sequence).await {
                Err(error) if error.kind() == RawMessageErrorKind::NoMessageFound => None,
                found => Some(found.map_err(|error| passing("read the last message", error))?),
            },
        };
        Ok(Tail { sequence: state.last_sequence, message })
    }

    pub async fn purge(&self) -> Outcome {
        let Some(stream) = self.find().await? else { return Ok(()) };
        stream.purge().await.map(drop).map_err(|error| passing("empty the stream", error))
    }

    /// Sends all at once, to follow the stream's sequence `last`. The server takes none after one that it lacks.
    pub async fn publish(&self, last: u64, letters: Vec<Letter>) -> Outcome {
        let (mut acks, mut previous, mut unsent) = (Vec::new(), None, Ok(()));
        for (Letter { id, message, label }, before) in letters.into_iter().zip(last..) {
            let mut message = message.message_id(&id).expected_last_sequence(before);
            if let Some(previous) = previous.replace(id) {
                message = message.expected_last_message_id(previous);
            }
            match self.context.send_publish(self.name.clone(), message).await {
                Ok(ack) => acks.push((ack, before + 1, label)),
                Err(error) => {
                    unsent = Err(refusal(&label, &error));
                    break;
                }
            }
        }
        for (ack, sequence, label) in acks {
            if ack.await.map_err(|error| refusal(&label, &error))?.sequence != sequence {
                return Err(Fault::passing(anyhow!("the server has {label} in another place")));
            }
        }
        unsent
    }
}

/// The server and the subject.
pub fn read_url(url: &str, stream: &str) -> anyhow::Result<(Address, String)> {
    let address = Address::parse(url)?;
    let subject = address.path().unwrap_or_else(|| format!("weir.{stream}"));
    let is_plain = |token: &str| {
        !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
    };
    ensure!(
        subject.len() <= MAX_SUBJECT_BYTES && subject.split('.').all(is_plain),
        "the URL's path is not a subject\nhelp: use up to {MAX_SUBJECT_BYTES} letters, digits, `_` and `-`, with `.` between words"
    );
    Ok((address, subject))
}

fn refusal(label: &str, error: &PublishError) -> Fault {
    let code = error.source().and_then(|cause| cause.downcast_ref()).map(jetstream::Error::error_code);
    if error.kind() == PublishErrorKind::MaxPayloadExceeded || code == Some(ErrorCode::STREAM_MESSAGE_EXCEEDS_MAXIMUM) {
        let help = "help: raise the server's max_payload or the stream's max_msg_size, then `weir sink resume`";
        return Fault { remedy: Remedy::Narrow, error: anyhow!("{label} is too large: {error}\n{help}") };
    }
    Fault::passing(anyhow!("cannot publish {label}: {error}"))
}
