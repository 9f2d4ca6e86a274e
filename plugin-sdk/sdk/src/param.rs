//! The values of `--param NAME=VALUE`.

use std::cell::RefCell;
use std::fmt::Display;
use std::str::FromStr;

use crate::{Error, Result, host};

thread_local! {
    /// Fetched at the first read, as most steps need none.
    static VALUES: RefCell<Option<Vec<(String, String)>>> = const { RefCell::new(None) };
}

pub(crate) fn replace_values(values: Vec<(String, String)>) {
    VALUES.set(Some(values));
}

/// A param that [`Plugin`](crate::Plugin) declared. Copy it into the handlers and filters that read it.
pub struct Param<T> {
    pub(crate) name: &'static str,
    pub(crate) parse: fn(Option<&str>) -> Result<T, String>,
}

impl<T> Clone for Param<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Param<T> {}

impl<T> Param<T> {
    /// Parses the value. A bad one was already refused when the plugin was loaded.
    pub fn get(self) -> Result<T> {
        let Self { name, parse } = self;
        VALUES.with_borrow_mut(|values| {
            let found = values.get_or_insert_with(host::params).iter().find(|(key, _)| key == name);
            parse(found.map(|(_, value)| value.trim()))
                .map_err(|reason| Error::plain(format!("param `{name}` {reason}\nhelp: pass --param {name}=VALUE")))
        })
    }
}

pub(crate) fn required<T: FromStr<Err: Display>>(text: Option<&str>) -> Result<T, String> {
    match text {
        None => Err("is missing".into()),
        Some("") => Err("is empty".into()),
        Some(text) => text.parse().map_err(|error| format!("cannot be `{text}`: {error}")),
    }
}

pub(crate) fn optional<T: FromStr<Err: Display>>(text: Option<&str>) -> Result<Option<T>, String> {
    text.map(|text| required(Some(text))).transpose()
}

pub(crate) fn list<T: FromStr<Err: Display>>(text: Option<&str>) -> Result<Vec<T>, String> {
    let words = text.unwrap_or_default().split(|c: char| c == ',' || c.is_whitespace());
    let items: Vec<T> =
        words.filter(|word| !word.is_empty()).map(|word| required(Some(word))).collect::<Result<_, _>>()?;
    // In a filter an empty list matches everything, which an unset shell variable must not bring about.
    if items.is_empty() && text.is_some() { Err("is empty".into()) } else { Ok(items) }
}
