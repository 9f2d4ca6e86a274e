//! Tokens, and what each lets its bearer do. The store holds only their hashes.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio_util::sync::CancellationToken;
use weir_stream::{Area, Store, check_name};

use crate::graph::{blocking, owner};

const PREFIX: &str = "token/";
/// Set with the first token and never removed, so that revoking the last one opens nothing.
const CLOSED: &str = "tokens-required";
const MIN_GIVEN_BYTES: usize = 24;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Scope {
    /// Read streams and plugin state
    Read,
    /// Send events to push sources
    Push,
    /// Anything, which includes running programs as the node's user
    Admin,
}

#[derive(Debug, Clone, clap::Args, Serialize, Deserialize)]
pub struct Rights {
    /// What it may do
    #[arg(long = "scope", value_name = "SCOPE", required = true, value_delimiter = ',')]
    pub scopes: Vec<Scope>,
    /// Limit it to this source or plugin, with the streams that it writes [default: all]
    #[arg(long = "stream", value_name = "STREAM", value_delimiter = ',')]
    pub streams: Vec<String>,
}

/// Who makes a request.
#[derive(Clone)]
pub struct Caller {
    pub rights: Arc<Rights>,
    /// Ends the responses that are still open.
    pub revoked: CancellationToken,
}

/// Why a caller may not do something.
pub struct Denied(pub String);

impl From<Denied> for tonic::Status {
    fn from(denied: Denied) -> Self {
        Self::permission_denied(denied.0)
    }
}

impl Caller {
    pub fn with_scopes(scopes: &[Scope]) -> Self {
        Self::new(Rights { scopes: scopes.to_vec(), streams: Vec::new() })
    }

    fn new(rights: Rights) -> Self {
        Self { rights: Arc::new(rights), revoked: CancellationToken::new() }
    }

    pub fn check_scope(&self, scope: Scope) -> Result<(), Denied> {
        if self.rights.scopes.iter().any(|own| [scope, Scope::Admin].contains(own)) {
            return Ok(());
        }
        let scope = format!("{scope:?}").to_lowercase();
        Err(Denied(format!(
            "this needs a token with the scope `{scope}`\nhelp: `weir token create NAME --scope {scope}` makes one"
        )))
    }

    pub fn check(&self, scope: Scope, stream: &str) -> Result<(), Denied> {
        self.check_scope(scope)?;
        let streams = &self.rights.streams;
        match streams.is_empty() || streams.iter().any(|own| own == stream || own == owner(stream)) {
            true => Ok(()),
            false => Err(self.limited()),
        }
    }

    /// For what tells of every stream, such as metrics.
    pub fn check_overview(&self) -> Result<(), Denied> {
        self.check_scope(Scope::Read)?;
        if self.rights.streams.is_empty() { Ok(()) } else { Err(self.limited()) }
    }

    fn limited(&self) -> Denied {
        Denied(format!("this token is limited to `{}`", self.rights.streams.join("`, `")))
    }
}

#[derive(Serialize, Deserialize)]
struct Stored {
    name: String,
    sha256: String,
    rights: Rights,
    created_at: i64,
}

impl Stored {
    fn report(&self) -> Value {
        let created_at = weir_stream::Value::Timestamp(self.created_at).to_string();
        json!({"name": self.name, "scopes": self.rights.scopes, "streams": self.rights.streams, "created_at": created_at})
    }
}

pub struct Tokens {
    store: Store,
    /// By hash, so that the time of a look-up tells nothing of a token.
    callers: RwLock<HashMap<String, Caller>>,
    is_closed: AtomicBool,
}

fn hash(token: &str) -> String {
    const_hex::encode(Sha256::digest(token.trim().as_bytes()))
}

fn stored(store: &Store) -> Result<Vec<Stored>> {
    store.scan(Area::Meta, PREFIX.as_bytes()).map(|entry| Ok(serde_json::from_slice(&entry?.1)?)).collect()
}

impl Tokens {
    pub fn open(store: Store) -> Result<Self> {
        let callers = stored(&store)?.into_iter().map(|token| (token.sha256, Caller::new(token.rights))).collect();
        let is_closed = store.get(Area::Meta, CLOSED.as_bytes())?.is_some().into();
        Ok(Self { store, callers: RwLock::new(callers), is_closed })
    }

    /// Takes a token for as long as this process runs.
    pub fn admit(&self, token: &str, scope: Scope) -> Result<()> {
        ensure!(
            token.trim().len() >= MIN_GIVEN_BYTES && token.trim().bytes().all(|byte| byte.is_ascii_graphic()),
            "it needs {MIN_GIVEN_BYTES} or more ASCII characters, and no space\nhelp: `openssl rand -hex 32` makes one"
        );
        self.callers.write().insert(hash(token), Caller::with_scopes(&[scope]));
        self.is_closed.store(true, Ordering::SeqCst);
        Ok(())
    }

    pub fn find(&self, token: &str) -> Option<Caller> {
        self.callers.read().get(&hash(token)).cloned()
    }

    pub fn is_empty(&self) -> bool {
        self.callers.read().is_empty()
    }

    /// Whether callers on loopback need a token too.
    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::SeqCst)
    }

    pub fn list(&self) -> Result<Value> {
        Ok(stored(&self.store)?.iter().map(Stored::report).collect())
    }

    /// The report is the only place where the token itself ever appears.
    pub async fn create(&self, name: String, rights: Rights) -> Result<Value> {
        check_name(&name)?;
        rights.streams.iter().try_for_each(|stream| check_name(owner(stream)))?;
        ensure!(
            rights.streams.is_empty() || !rights.scopes.contains(&Scope::Admin),
            "an admin token cannot be limited to streams, since it could make itself another\nhelp: leave out --stream"
        );
        ensure!(
            stored(&self.store)?.iter().all(|token| token.name != name),
            "a token `{name}` already exists\nhelp: choose another name, or revoke that one"
        );
        let token = format!("weir_{}", const_hex::encode(rand::random::<[u8; 24]>()));
        let record = Stored { name, sha256: hash(&token), rights, created_at: weir_stream::now_micros() };
        let mut txn = self.store.begin();
        txn.put(Area::Meta, format!("{PREFIX}{}", record.name), serde_json::to_vec(&record)?);
        txn.put(Area::Meta, CLOSED, "yes");
        blocking(move || Ok(txn.commit()?)).await?;
        let mut report = record.report();
        report["token"] = token.into();
        report["is_first"] = (!self.is_closed.swap(true, Ordering::SeqCst)).into();
        self.callers.write().insert(record.sha256, Caller::new(record.rights));
        Ok(report)
    }

    pub async fn revoke(&self, name: &str) -> Result<Value> {
        let record = stored(&self.store)?.into_iter().find(|token| token.name == name);
        let record =
            record.with_context(|| format!("there is no token `{name}`\nhelp: `weir token list` shows them"))?;
        let mut txn = self.store.begin();
        txn.delete(Area::Meta, format!("{PREFIX}{name}"));
        blocking(move || Ok(txn.commit()?)).await?;
        if let Some(caller) = self.callers.write().remove(&record.sha256) {
            caller.revoked.cancel();
        }
        Ok(record.report())
    }
}
