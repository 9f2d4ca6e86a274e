//! Commands on one session of one database, and sorting their errors.
//!
//! Everything runs on the session, so that a successor can end all that this writer left under way.

use std::time::Duration;

use anyhow::anyhow;
use futures::TryStreamExt;
use mongodb::bson::raw::{CStr, cstr};
use mongodb::bson::{Bson, Document, RawArrayBuf, RawBson, RawDocumentBuf, doc, rawdoc};
use mongodb::error::{
    Error, ErrorKind, SYSTEM_OVERLOADED_ERROR, TRANSIENT_TRANSACTION_ERROR, UNKNOWN_TRANSACTION_COMMIT_RESULT,
};
use mongodb::options::{
    ClientOptions, ConnectionString, ReadPreference, SelectionCriteria, ServerAddress, Tls, WriteConcern,
};
use mongodb::{Client, ClientSession, Database};
use weir_stream::secret;

use crate::fault::{Fault, Outcome, Remedy, halt};

/// The server takes 16 MiB and 100,000 items in a command. One item may be larger than this.
const COMMAND_BYTES: usize = 4 << 20;
const COMMAND_ITEMS: usize = 50_000;

/// Networks, time limits, elections, shutdowns, write conflicts, locks, killed sessions, overload and a full disk.
const PASSING: &[i32] = &[
    6, 7, 24, 43, 50, 64, 89, 91, 112, 133, 134, 189, 202, 237, 246, 251, 262, 290, 365, 402, 407, 433, 9001, 10058,
    10107, 11600, 11601, 11602, 13435, 13436, 14031,
];
const DUPLICATE_KEY: i32 = 11000;
const HELP: &str = "help: write mongodb://USER:PASSWORD@HOST:PORT/DATABASE, and percent-encode the password";

#[derive(Clone, Copy)]
pub enum Write {
    Insert,
    Update,
    Delete,
}

impl Write {
    fn words(self) -> (&'static CStr, &'static CStr) {
        match self {
            Self::Insert => (cstr!("insert"), cstr!("documents")),
            Self::Update => (cstr!("update"), cstr!("updates")),
            Self::Delete => (cstr!("delete"), cstr!("deletes")),
        }
    }
}

pub struct Session {
    database: Database,
    session: ClientSession,
    /// False on a standalone server.
    has_transactions: bool,
    is_in_transaction: bool,
    /// The item of the last [`Session::write`] that the server refused.
    pub refused: Option<usize>,
}

impl Session {
    pub async fn connect(url: &str) -> Outcome<Self> {
        let mut options = ClientOptions::parse(read_url(url)?).await.map_err(url_fault)?;
        let is_encrypted = secure(&mut options);
        options.app_name.get_or_insert_with(|| "weir".into());
        options.server_selection_timeout.get_or_insert(Duration::from_secs(5));
        options.selection_criteria = Some(SelectionCriteria::ReadPreference(ReadPreference::Primary));
        let mut durable = WriteConcern::majority();
        durable.journal = Some(true);
        options.write_concern = Some(durable);
        let client = Client::with_options(options)?;
        let Some(database) = client.default_database() else { halt!("the URL names no database\n{HELP}") };
        let hello = database.run_command(doc! {"hello": 1}).await.map_err(|error| match *error.kind {
            ErrorKind::ServerSelection { .. } if is_encrypted => Fault::passing(anyhow!(
                "no primary server answers over TLS\n\
                 help: check the URL, and tlsCAFile in it; for a server with no TLS on a network that you trust, add tls=false"
            )),
            _ => error.into(),
        })?;
        let has_transactions = hello.contains_key("setName") || hello.get_str("msg").is_ok_and(|msg| msg == "isdbgrid");
        let session = client.start_session().await?;
        Ok(Self { database, session, has_transactions, is_in_transaction: false, refused: None })
    }

    pub fn id(&self) -> Bson {
        self.session.id().into()
    }

    /// Aborts a session's transaction and stops its commands, which outlive a lost connection.
    pub async fn end(&self, session: &Bson) -> Outcome {
        self.database.client().database("admin").run_command(doc! {"killSessions": [session]}).await?;
        Ok(())
    }

    pub async fn begin(&mut self) -> Outcome {
        if self.has_transactions {
            self.session.start_transaction().await?;
            self.is_in_transaction = true;
        }
        Ok(())
    }

    pub async fn commit(&mut self) -> Outcome {
        if std::mem::take(&mut self.is_in_transaction) {
            self.session.commit_transaction().await?;
        }
        Ok(())
    }

    /// Runs a write, and waits until it is durable. In a transaction the commit does that.
    ///
    /// Waiting only for the last of several would not do: after a crash of the server between two of them, the driver
    /// goes on over a new connection with no error.
    pub async fn run(&mut self, mut command: RawDocumentBuf) -> Outcome<Document> {
        if !self.is_in_transaction {
            // Asked for a majority, a standalone server may answer before its journal is written, in spite of `j`.
            let copies = if self.has_transactions { RawBson::from("majority") } else { RawBson::from(1) };
            command.append(cstr!("writeConcern"), rawdoc! {"w": copies, "j": true, "wtimeout": 30_000});
        }
        let reply = self.database.run_raw_command(command).session(&mut self.session).await?;
        let refusal = reply.get_array("writeErrors").ok().and_then(|errors| errors.first()?.as_document());
        let Some(error) = refusal.or(reply.get_document("writeConcernError").ok()) else { return Ok(reply) };
        self.refused = error.get_i32("index").ok().map(|index| index as usize);
        Err(refusal_fault(error.get_i32("code").unwrap_or(0), error.get_str("errmsg").unwrap_or("no reason given")))
    }

    pub async fn query(&mut self, command: RawDocumentBuf) -> Outcome<Vec<RawDocumentBuf>> {
        let cursor = self.database.run_raw_cursor_command(command).session(&mut self.session).await?;
        Ok(cursor.with_type::<RawDocumentBuf>().stream(&mut self.session).try_collect().await?)
    }

    /// Applies the items in order, in as many commands as they need.
    pub async fn write(&mut self, write: Write, collection: &str, items: &[RawDocumentBuf]) -> Outcome {
        let (verb, field) = write.words();
        let mut done = 0;
        for part in parts(items) {
            let mut command = RawDocumentBuf::new();
            command.append(verb, collection);
            command.append(field, part.iter().collect::<RawArrayBuf>());
            if let Err(fault) = self.run(command).await {
                self.refused = self.refused.map(|index| done + index);
                return Err(fault);
            }
            done += part.len();
        }
        Ok(())
    }

    /// Deletes the documents that match.
    pub async fn delete(&mut self, collection: &str, filter: RawDocumentBuf) -> Outcome {
        self.write(Write::Delete, collection, &[rawdoc! {"q": filter, "limit": 0}]).await
    }
}

pub fn read_url(url: &str) -> Outcome<ConnectionString> {
    // The driver panics, and quotes the password, if a character straddles the end of what would be an escape.
    if url.split('%').skip(1).any(|rest| !rest.is_char_boundary(rest.len().min(2))) {
        return Err(invalid_url());
    }
    ConnectionString::parse(url).map_err(url_fault)
}

fn invalid_url() -> Fault {
    anyhow!("the URL is not valid, or has an unknown option\n{HELP}").into()
}

fn url_fault(error: Error) -> Fault {
    // This kind of error may quote a part of the password.
    if matches!(*error.kind, ErrorKind::InvalidArgument { .. }) { invalid_url() } else { error.into() }
}

/// Turns TLS on for another machine, unless the URL speaks of it. Says whether it is on.
fn secure(options: &mut ClientOptions) -> bool {
    let is_remote =
        |server: &ServerAddress| matches!(server, ServerAddress::Tcp { host, .. } if !secret::is_loopback(host));
    if options.hosts.iter().any(is_remote) {
        options.tls.get_or_insert_with(|| Tls::Enabled(Default::default()));
    }
    matches!(options.tls, Some(Tls::Enabled(_)))
}

/// Splits items into runs that each fit in a command.
pub fn parts(mut items: &[RawDocumentBuf]) -> impl Iterator<Item = &[RawDocumentBuf]> {
    std::iter::from_fn(move || {
        let mut size = 0;
        let fits = items.iter().take(COMMAND_ITEMS).take_while(|item| {
            size += item.as_bytes().len();
            size <= COMMAND_BYTES
        });
        let count = fits.count().max(1);
        items.split_off(..count)
    })
}

fn refusal_fault(code: i32, message: &str) -> Fault {
    // Only a writer that this one replaced can have used its ids, and opening clears what that one left.
    let is_passing = PASSING.contains(&code) || (code == DUPLICATE_KEY && message.contains("index: _id_ "));
    Fault { remedy: if is_passing { Remedy::Retry(Duration::ZERO) } else { Remedy::Halt }, error: anyhow!("{message}") }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        let labels = [SYSTEM_OVERLOADED_ERROR, TRANSIENT_TRANSACTION_ERROR, UNKNOWN_TRANSACTION_COMMIT_RESULT];
        match &*error.kind {
            ErrorKind::ServerSelection { .. } => {
                Self::passing(anyhow!("no primary server answers\nhelp: check the URL, and that the server runs"))
            }
            kind if labels.iter().any(|label| error.contains_label(label)) => Self::passing(anyhow!("{kind}")),
            ErrorKind::Command(refusal) => refusal_fault(refusal.code, &refusal.message),
            kind @ (ErrorKind::Io(_) | ErrorKind::ConnectionPoolCleared { .. } | ErrorKind::DnsResolve { .. }) => {
                Self::passing(anyhow!("{kind}"))
            }
            kind @ ErrorKind::Authentication { .. } => {
                anyhow!("{kind}\nhelp: check the user, the password and authSource in the URL").into()
            }
            kind => anyhow!("{kind}").into(),
        }
    }
}

impl From<mongodb::bson::error::Error> for Fault {
    fn from(error: mongodb::bson::error::Error) -> Self {
        anyhow!("a document that weir keeps is damaged: {error}\nhelp: `weir sink reset` writes the destination again")
            .into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_a_server_on_this_machine_goes_without_tls_unasked() {
        for (place, is_encrypted) in
            [("127.0.0.1:1/app", false), ("localhost,db.example/app", true), ("db.example/app?tls=false", false)]
        {
            let mut options = ClientOptions::parse(format!("mongodb://{place}")).await.unwrap();
            assert_eq!(secure(&mut options), is_encrypted, "{place}");
        }
    }
}
