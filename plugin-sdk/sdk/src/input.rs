//! An input, and the handlers of records. Those of a chain are in `chain`.

use serde::de::DeserializeOwned;
use weir_abi::wire::{Op, Record, records};

use crate::chain::Chain;
use crate::invalidation::unfit;
use crate::place::{self, Place};
use crate::row::{Declared, Keyed, Row};
use crate::{Context, Error, Result, wit};

type Handler = Box<dyn Fn(Record<'_>, bool, &mut Context<'_>) -> Result>;
type PayloadHandler = Box<dyn Fn(&[u8], &mut Context<'_>) -> Result>;

/// One stream that a plugin reads. Its handlers decide its kind: an EVM chain, records, or raw payloads.
pub struct Input {
    pub(crate) name: &'static str,
    pub(crate) chain: Chain,
    pub(crate) tables: Vec<Declared>,
    routes: Vec<JsonRoute>,
    payload: Option<(&'static str, PayloadHandler)>,
}

/// A handler of records. Only one of JSON has anything to set.
pub struct JsonRoute {
    table: u32,
    is_strict: bool,
    handler: Handler,
}

impl JsonRoute {
    /// Halts the plugin on an object that does not fit, instead of skipping it with a warning.
    pub fn strict(&mut self) -> &mut Self {
        self.is_strict = true;
        self
    }
}

/// Handlers of another plugin's records, and of pushed JSON.
impl Input {
    /// Handles each insert or upsert of the table that `R` names.
    ///
    /// Columns are matched by name, and `R` may leave out those it does not need.
    pub fn on_row<R: Row>(&mut self, handler: impl Fn(R, &mut Context<'_>) -> Result + 'static) -> &mut Self {
        self.route(Declared::Typed(R::table()), Declared::holds::<R>, move |record, _, cx| match record.op {
            Op::Delete => Ok(()),
            _ => handler(R::take(record.row).ok_or_else(|| unfit(R::table().name))?, cx),
        });
        self
    }

    /// Handles each delete from the keyed table that `R` names.
    pub fn on_delete<R: Keyed>(&mut self, handler: impl Fn(R::Key, &mut Context<'_>) -> Result + 'static) -> &mut Self {
        self.route(Declared::Typed(R::table()), Declared::holds::<R>, move |record, _, cx| match record.op {
            Op::Delete => handler(R::take_key(record.row).ok_or_else(|| unfit(R::table().name))?, cx),
            _ => Ok(()),
        });
        self
    }

    /// Handles each object of a stream with one JSON table, such as a `push` source.
    ///
    /// A push cannot be taken back, so an object that does not fit `T` is skipped with a warning.
    pub fn on_json<T: DeserializeOwned>(
        &mut self,
        handler: impl Fn(T, &mut Context<'_>) -> Result + 'static,
    ) -> &mut JsonRoute {
        self.on_json_table("", handler)
    }

    /// As [`on_json`](Self::on_json), for one JSON table among several.
    pub fn on_json_table<T: DeserializeOwned>(
        &mut self,
        table: &'static str,
        handler: impl Fn(T, &mut Context<'_>) -> Result + 'static,
    ) -> &mut JsonRoute {
        let is_same = |declared: &Declared| declared.holds_json(table);
        self.route(Declared::Json(table), is_same, move |record, is_strict, cx| {
            match serde_json::from_slice(record.row) {
                Ok(value) => handler(value, cx),
                Err(error) if is_strict => Err(Error::plain(format!("a JSON object does not fit: {error}"))),
                Err(error) => {
                    cx.warn(place::describe(&format!("skipped a JSON object that does not fit: {error}"), None));
                    Ok(())
                }
            }
        })
    }

    /// Handles each block of any chain, whole and as it is stored: a protobuf message of the type named.
    pub fn on_payload(
        &mut self,
        payload_type: &'static str,
        handler: impl Fn(&[u8], &mut Context<'_>) -> Result + 'static,
    ) {
        self.payload = Some((payload_type, Box::new(handler)));
    }

    fn route(
        &mut self,
        declared: Declared,
        is_same: impl Fn(&Declared) -> bool,
        handler: impl Fn(Record<'_>, bool, &mut Context<'_>) -> Result + 'static,
    ) -> &mut JsonRoute {
        let table = self.tables.iter().position(is_same).unwrap_or_else(|| {
            self.tables.push(declared);
            self.tables.len() - 1
        });
        self.routes.push_mut(JsonRoute { table: table as u32, is_strict: false, handler: Box::new(handler) })
    }

    pub(crate) fn new(name: &'static str) -> Self {
        Self { name, chain: Chain::default(), tables: Vec::new(), routes: Vec::new(), payload: None }
    }

    pub(crate) fn describe(&self) -> Result<wit::Input> {
        let chain = |payload_type: &str, filter| {
            wit::InputKind::Chain(wit::ChainInput { payload_type: payload_type.into(), filter })
        };
        let kind = match (self.chain.is_used(), self.tables.is_empty(), &self.payload) {
            (true, true, None) => chain(weir_abi::evm::PAYLOAD_TYPE, Some(self.chain.filter()?)),
            (false, false, None) => wit::InputKind::Rows(self.tables.iter().map(|table| table.to_wit()).collect()),
            (false, true, Some((payload_type, _))) => chain(payload_type, None),
            _ => {
                return Err(Error::plain(format!(
                    "input `{}` needs handlers of exactly one kind: chain, records or payload\n\
                     help: give each stream its own `plugin.input(NAME)`",
                    self.name
                )));
            }
        };
        Ok(wit::Input { name: self.name.into(), kind })
    }

    pub(crate) fn process(&self, item: &wit::Item, cx: &mut Context<'_>) -> Result {
        place::enter(Place::Step);
        if let Some((_, handler)) = &self.payload {
            return handler(&item.data, cx);
        }
        if self.routes.is_empty() {
            return self.chain.process(&item.data, cx);
        }
        for (index, record) in records(&item.data).enumerate() {
            place::enter(Place::Record { input: self.name, sequence: item.sequence, index });
            let record = record?;
            for route in self.routes.iter().filter(|route| route.table == record.table) {
                (route.handler)(record, route.is_strict, cx)?;
            }
        }
        Ok(())
    }
}
