//! The handlers of an EVM input, and which rows each one gets.
//!
//! The host sends the union of all handlers' filters. A row that only one handler could want is that handler's,
//! so filters (and the params behind them) are evaluated in a step only to tell rivals apart.

use std::cell::{Cell, OnceCell};

use alloy_primitives::{Address, B256};
use alloy_sol_types::SolEvent;
use serde::Serialize;

use crate::evm::{Block, Call, Change, Log, Transaction};
use crate::filter::{CallFilter, LogFilter, TransactionFilter};
use crate::host::{self, Level};
use crate::place::{self, Place};
use crate::state::{Map, Stored};
use crate::{Context, Error, Input, Result};

enum Outcome {
    Handled,
    /// Not from a child of the factory.
    Foreign,
    Mismatch,
}

type LogHandler = Box<dyn Fn(Log<'_>, &mut Context<'_>) -> Result<Outcome>>;
type TransactionHandler = Box<dyn Fn(Transaction<'_>, &mut Context<'_>) -> Result>;
type CallHandler = Box<dyn Fn(Call<'_>, &mut Context<'_>) -> Result>;
type ChangeHandler = Box<dyn Fn(Change<'_>, &mut Context<'_>) -> Result>;
type BlockHandler = Box<dyn Fn(Block<'_>, &mut Context<'_>) -> Result>;

/// A handler, and the filter that narrows what it gets.
pub struct Route<F> {
    make: Option<Box<dyn Fn() -> Result<F>>>,
    made: OnceCell<F>,
}

impl<F: Default> Route<F> {
    /// Narrows what the handler gets. The closure may read [params](crate::Param).
    pub fn filter(&mut self, make: impl Fn() -> Result<F> + 'static) {
        self.make = Some(Box::new(make));
    }

    fn new() -> Self {
        Self { make: None, made: OnceCell::new() }
    }

    fn get(&self) -> Result<&F> {
        if let Some(filter) = self.made.get() {
            return Ok(filter);
        }
        let filter = self.make.as_ref().map_or_else(|| Ok(F::default()), |make| make())?;
        Ok(self.made.get_or_init(|| filter))
    }
}

/// A handler of logs, and the filter that narrows what it gets.
pub struct LogRoute {
    route: Route<LogFilter>,
    event: &'static str,
    signature: Option<B256>,
    is_factory: bool,
    is_strict: bool,
    skipped: Cell<u32>,
    handler: LogHandler,
}

impl LogRoute {
    /// Narrows the logs that the handler gets. The closure may read [params](crate::Param).
    /// An event's signature is added as topic 0.
    pub fn filter(&mut self, make: impl Fn() -> Result<LogFilter> + 'static) -> &mut Self {
        self.route.filter(make);
        self
    }

    /// Halts the plugin on a log that has the event's signature but not its shape.
    /// By default such logs are skipped, and each step's count goes to the plugin's log.
    pub fn strict(&mut self) -> &mut Self {
        self.is_strict = true;
        self
    }

    #[inline]
    fn could_want(&self, log: Log<'_>) -> bool {
        self.signature.as_ref().is_none_or(|signature| log.has_signature(signature))
    }

    #[cold]
    fn mismatch(&self, log: Log<'_>) -> Result {
        self.skipped.set(self.skipped.get() + 1);
        if !self.is_strict {
            return Ok(());
        }
        let (event, topics, bytes) = (self.event, log.topics().len(), log.data().len());
        Err(Error::plain(format!(
            "a log with {topics} topics and {bytes} bytes of data does not fit {event}\n\
             help: narrow the filter, or drop `strict()` to skip such logs"
        )))
    }
}

#[derive(Default)]
pub(crate) struct Chain {
    logs: Vec<LogRoute>,
    transactions: Vec<(Route<TransactionFilter>, TransactionHandler)>,
    calls: Vec<(Route<CallFilter>, CallHandler)>,
    changes: Vec<ChangeHandler>,
    blocks: Vec<BlockHandler>,
    log_transactions: bool,
    every_block: bool,
}

/// Handlers of an EVM chain. Within a block, transactions and logs come in the chain's order, each transaction
/// before its logs; then the calls, the changes and the block itself.
impl Input {
    /// Handles each log that is the event `E`, which [`sol!`](crate::sol) declares.
    pub fn on_event<E: SolEvent>(
        &mut self,
        handler: impl Fn(E, Log<'_>, &mut Context<'_>) -> Result + 'static,
    ) -> &mut LogRoute {
        self.event_route::<E>(move |log, cx| match log.decode() {
            Some(event) => handler(event, log, cx).map(|()| Outcome::Handled),
            None => Ok(Outcome::Mismatch),
        })
    }

    /// Asks for the event `E` with no handler of its own, for [`on_block`](Self::on_block) to read.
    pub fn select<E: SolEvent>(&mut self) -> &mut LogRoute {
        self.on_event(|_: E, _, _| Ok(()))
    }

    /// Handles logs without decoding them.
    pub fn on_log(&mut self, handler: impl Fn(Log<'_>, &mut Context<'_>) -> Result + 'static) -> &mut LogRoute {
        self.log_route("", None, Box::new(move |log, cx| handler(log, cx).map(|()| Outcome::Handled)))
    }

    /// Handles a factory's event. The handler returns the new contract and what to remember about it,
    /// which go into `children`.
    ///
    /// It runs before the block's other handlers, because a child can emit before its factory announces it.
    pub fn on_factory_event<E: SolEvent, V: Stored + 'static>(
        &mut self,
        children: Map<Address, V>,
        handler: impl Fn(E, Log<'_>, &mut Context<'_>) -> Result<(Address, V)> + 'static,
    ) -> &mut LogRoute {
        let route = self.on_event(move |event, log, cx| {
            handler(event, log, cx).map(|(child, details)| children.set(&child, &details))
        });
        route.is_factory = true;
        route
    }

    /// Handles the event `E` of each contract in `children`, with what is remembered about that contract.
    pub fn on_child_event<E: SolEvent, V: Stored + 'static>(
        &mut self,
        children: Map<Address, V>,
        handler: impl Fn(E, V, Log<'_>, &mut Context<'_>) -> Result + 'static,
    ) -> &mut LogRoute {
        self.event_route::<E>(move |log, cx| {
            let Some(details) = children.get(&log.address())? else { return Ok(Outcome::Foreign) };
            let Some(event) = log.decode() else { return Ok(Outcome::Mismatch) };
            handler(event, details, log, cx).map(|()| Outcome::Handled)
        })
    }

    /// Handles transactions, failed ones included. It needs a source at `full` detail.
    pub fn on_transaction(
        &mut self,
        handler: impl Fn(Transaction<'_>, &mut Context<'_>) -> Result + 'static,
    ) -> &mut Route<TransactionFilter> {
        &mut self.chain.transactions.push_mut((Route::new(), Box::new(handler))).0
    }

    /// Handles calls at any depth that took effect. It needs a source at `traces` detail.
    pub fn on_call(
        &mut self,
        handler: impl Fn(Call<'_>, &mut Context<'_>) -> Result + 'static,
    ) -> &mut Route<CallFilter> {
        &mut self.chain.calls.push_mut((Route::new(), Box::new(handler))).0
    }

    /// Handles each change of storage, balance, nonce or code that took effect. It needs a source at `traces` detail.
    pub fn on_change(&mut self, handler: impl Fn(Change<'_>, &mut Context<'_>) -> Result + 'static) -> &mut Self {
        self.chain.changes.push(Box::new(handler));
        self
    }

    /// Runs last in each block in which something matched. On an input that selects nothing, it runs in every block.
    pub fn on_block(&mut self, handler: impl Fn(Block<'_>, &mut Context<'_>) -> Result + 'static) -> &mut Self {
        self.chain.blocks.push(Box::new(handler));
        self
    }

    /// Runs a step for blocks with no match too. It needs a source at `full` detail.
    pub fn every_block(&mut self) -> &mut Self {
        self.chain.every_block = true;
        self
    }

    /// Makes [`Log::transaction`] work. It needs a source at `full` detail.
    pub fn log_transactions(&mut self) -> &mut Self {
        self.chain.log_transactions = true;
        self
    }

    fn event_route<E: SolEvent>(
        &mut self,
        handler: impl Fn(Log<'_>, &mut Context<'_>) -> Result<Outcome> + 'static,
    ) -> &mut LogRoute {
        self.log_route(E::SIGNATURE, (!E::ANONYMOUS).then_some(E::SIGNATURE_HASH), Box::new(handler))
    }

    fn log_route(&mut self, event: &'static str, signature: Option<B256>, handler: LogHandler) -> &mut LogRoute {
        let (route, skipped) = (Route::new(), Cell::new(0));
        let route = LogRoute { route, event, signature, is_factory: false, is_strict: false, skipped, handler };
        self.chain.logs.push_mut(route)
    }
}

/// The union of an input's filters, as the host reads it.
#[derive(Serialize)]
pub(crate) struct Selection<'a> {
    pub logs: Vec<LogFilter>,
    pub transactions: Vec<&'a TransactionFilter>,
    pub calls: Vec<&'a CallFilter>,
    pub changes: bool,
    pub log_transactions: bool,
    pub every_block: bool,
}

impl Chain {
    fn selects_rows(&self) -> bool {
        !(self.logs.is_empty() && self.transactions.is_empty() && self.calls.is_empty() && self.changes.is_empty())
    }

    pub fn is_used(&self) -> bool {
        self.selects_rows() || !self.blocks.is_empty()
    }

    pub fn selection(&self) -> Result<Selection<'_>> {
        let with_signature = |route: &LogRoute| {
            let filter = route.route.get()?.clone();
            Ok(route.signature.into_iter().fold(filter, |filter, signature| filter.topic(0, [signature])))
        };
        Ok(Selection {
            logs: self.logs.iter().map(with_signature).collect::<Result<_>>()?,
            transactions: self.transactions.iter().map(|(route, _)| route.get()).collect::<Result<_>>()?,
            calls: self.calls.iter().map(|(route, _)| route.get()).collect::<Result<_>>()?,
            changes: !self.changes.is_empty(),
            log_transactions: self.log_transactions,
            every_block: self.every_block || !self.selects_rows(),
        })
    }

    pub fn filter(&self) -> Result<String> {
        Ok(serde_json::to_string(&self.selection()?)?)
    }

    pub fn process(&self, bytes: &[u8], cx: &mut Context<'_>) -> Result {
        Block::with(bytes, |block| {
            if self.logs.iter().any(|route| route.is_factory) {
                block.logs().try_for_each(|log| self.handle_log(log, true, cx))?;
            }
            let mut transactions = block.transactions().peekable();
            for log in block.logs() {
                while let Some(transaction) = transactions.next_if(|next| next.index() <= log.transaction_index()) {
                    self.handle_transaction(transaction, cx)?;
                }
                self.handle_log(log, false, cx)?;
            }
            transactions.try_for_each(|transaction| self.handle_transaction(transaction, cx))?;
            block.calls().try_for_each(|call| self.handle_call(call, cx))?;
            for change in block.changes() {
                change.transaction().map_or_else(|| place::enter(Place::Step), Transaction::enter);
                self.changes.iter().try_for_each(|handler| handler(change, cx))?;
            }
            place::enter(Place::Step);
            for route in self.logs.iter().filter(|route| route.skipped.get() > 0) {
                let message = format!("skipped logs that do not fit {}: {}", route.event, route.skipped.take());
                host::write(Level::Debug, &message);
            }
            self.blocks.iter().try_for_each(|handler| handler(block, cx))
        })
    }

    #[inline]
    fn handle_log(&self, log: Log<'_>, is_factory: bool, cx: &mut Context<'_>) -> Result {
        log.enter();
        let candidates = self.logs.iter().filter(|route| route.could_want(log));
        let has_rivals = self.logs.len() > 1 && candidates.clone().nth(1).is_some();
        let (mut is_handled, mut misfit) = (false, None);
        for route in candidates.filter(|route| route.is_factory == is_factory) {
            if has_rivals && !route.route.get()?.matches(log) {
                continue;
            }
            match (route.handler)(log, cx)? {
                Outcome::Handled => is_handled = true,
                // An anonymous event has no signature by which a log could claim to be it.
                Outcome::Mismatch if route.signature.is_some() => {
                    misfit = misfit.filter(|earlier: &&LogRoute| earlier.is_strict).or(Some(route));
                }
                Outcome::Mismatch | Outcome::Foreign => {}
            }
        }
        misfit.filter(|_| !is_handled).map_or(Ok(()), |route| route.mismatch(log))
    }

    fn handle_call(&self, call: Call<'_>, cx: &mut Context<'_>) -> Result {
        call.transaction().enter();
        for (route, handler) in &self.calls {
            if self.calls.len() == 1 || route.get()?.matches(call) {
                handler(call, cx)?;
            }
        }
        Ok(())
    }

    fn handle_transaction(&self, transaction: Transaction<'_>, cx: &mut Context<'_>) -> Result {
        transaction.enter();
        for (route, handler) in &self.transactions {
            if self.transactions.len() == 1 || route.get()?.matches(transaction) {
                handler(transaction, cx)?;
            }
        }
        Ok(())
    }
}
