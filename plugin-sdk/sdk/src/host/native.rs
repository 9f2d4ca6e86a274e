//! The host that tests run against. Each thread has its own.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Bound;
use std::rc::Rc;

use super::{Level, Request};

const MAX_KEY_BYTES: usize = 1024;

type Pair<T> = (T, T);

#[derive(Default)]
pub(crate) struct Host {
    pub params: BTreeMap<String, String>,
    pub state: BTreeMap<Vec<u8>, Vec<u8>>,
    /// Each write's key and the value before it, oldest first.
    pub journal: Vec<(Vec<u8>, Option<Vec<u8>>)>,
    pub is_read_only: bool,
    pub may_call: bool,
    /// Return data by contract and calldata. Any other call reverts.
    pub returns: BTreeMap<Pair<Vec<u8>>, Vec<u8>>,
    pub log: Vec<String>,
}

thread_local! {
    pub(crate) static CURRENT: RefCell<Rc<RefCell<Host>>> = RefCell::default();
}

fn with<T>(action: impl FnOnce(&mut Host) -> T) -> T {
    CURRENT.with_borrow(|host| action(&mut host.borrow_mut()))
}

impl Host {
    fn replace(&mut self, key: Vec<u8>, value: Option<Vec<u8>>) -> Option<Vec<u8>> {
        match value {
            Some(value) => self.state.insert(key, value),
            None => self.state.remove(&key),
        }
    }

    fn change(&mut self, key: &[u8], value: Option<Vec<u8>>) {
        assert!(!self.is_read_only, "the invalidate hook cannot write state");
        assert!(key.len() <= MAX_KEY_BYTES, "a state key has {} bytes, and the limit is {MAX_KEY_BYTES}", key.len());
        let before = self.replace(key.to_vec(), value);
        self.journal.push((key.to_vec(), before));
    }

    /// Undoes all but the first `writes` of the journal.
    pub fn roll_back(&mut self, writes: usize) {
        for (key, before) in self.journal.split_off(writes).into_iter().rev() {
            self.replace(key, before);
        }
    }
}

pub(crate) fn params() -> Vec<Pair<String>> {
    with(|host| host.params.clone().into_iter().collect())
}

pub(crate) fn get(key: &[u8]) -> Option<Vec<u8>> {
    with(|host| host.state.get(key).cloned())
}

pub(crate) fn set(key: &[u8], value: &[u8]) {
    with(|host| host.change(key, Some(value.to_vec())));
}

pub(crate) fn delete(key: &[u8]) {
    with(|host| host.change(key, None));
}

pub(crate) fn add(key: &[u8], delta: &[u8]) -> Vec<u8> {
    let sum = weir_abi::int::add_signed(&get(key).unwrap_or_default(), delta, <[u8]>::to_vec)
        .expect("a sum of at most 512 bits");
    set(key, &sum);
    sum
}

pub(crate) fn scan(prefix: &[u8], after: Option<&[u8]>, limit: u32) -> Vec<Pair<Vec<u8>>> {
    let start = after.map_or(Bound::Included(prefix), Bound::Excluded);
    with(|host| {
        let entries = host.state.range::<[u8], _>((start, Bound::Unbounded));
        let page = entries.take_while(|(key, _)| key.starts_with(prefix)).take(limit as usize);
        page.map(|(key, value)| (key.clone(), value.clone())).collect()
    })
}

pub(crate) fn write(_level: Level, message: &str) {
    eprintln!("{message}");
    with(|host| host.log.push(message.into()));
}

pub(crate) fn call(requests: &[Request]) -> Vec<Result<Vec<u8>, Vec<u8>>> {
    with(|host| {
        assert!(host.may_call, "the plugin calls a contract, but does not declare `plugin.uses_eth_call()`");
        let answer = |request: &Request| host.returns.get(&(request.to.clone(), request.data.clone())).cloned();
        requests.iter().map(|request| answer(request).ok_or_else(Vec::new)).collect()
    })
}
