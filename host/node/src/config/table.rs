//! Reading one part's table. Its keys are the flags of the command that adds such a part,
//! so the two can never disagree.

use std::error::Error as _;
use std::path::Path;

use anyhow::{Result, anyhow};
use clap::error::{ContextKind, ErrorKind};
use clap::{Arg, ArgAction, Args, Command};
use toml::Spanned;
use toml::de::{DeString, DeTable, DeValue};

use crate::command::Kind;

pub struct Text<'a> {
    pub path: &'a Path,
    pub content: &'a str,
}

impl Text<'_> {
    /// The file and line of a byte. The line is never quoted, as it may hold a key.
    pub fn place(&self, at: usize) -> String {
        let line = 1 + self.content.bytes().take(at).filter(|byte| *byte == b'\n').count();
        format!("{}:{line}", self.path.display())
    }

    pub fn mistake(&self, at: usize, what: &str, help: &str) -> anyhow::Error {
        anyhow!("{}: {what}\nhelp: {help}", self.place(at))
    }
}

/// The nearest of `known` to `word`, or else all of them.
pub fn suggest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let mut known: Vec<&str> = known.into_iter().collect();
    known.sort_unstable();
    known.dedup();
    let likeness = |name: &&&str| (1000.0 * strsim::jaro_winkler(&word.to_lowercase(), &name.to_lowercase())) as u32;
    match known.iter().max_by_key(likeness).filter(|nearest| likeness(nearest) >= 800) {
        Some(nearest) => format!("did you mean `{nearest}`?"),
        None if known.is_empty() => "declare it first".into(),
        None => format!("use one of {}", known.join(", ")),
    }
}

pub fn in_order<'a>(table: &'a DeTable<'a>) -> Vec<(&'a Spanned<DeString<'a>>, &'a Spanned<DeValue<'a>>)> {
    let mut entries: Vec<_> = table.iter().collect();
    entries.sort_by_key(|(key, _)| key.span().start);
    entries
}

pub struct Table<'a> {
    pub text: &'a Text<'a>,
    pub kind: Kind,
    /// Where its name stands.
    pub at: usize,
    pub keys: &'a DeTable<'a>,
}

fn is_list(arg: &Arg) -> bool {
    matches!(arg.get_action(), ArgAction::Append)
}

/// A key may have `_` for `-`, and that of a list may be in the plural.
fn is_key_of(arg: &Arg, key: &str) -> bool {
    let key = key.replace('_', "-");
    arg.get_long().is_some_and(|flag| flag == key || (is_list(arg) && key.strip_suffix('s') == Some(flag)))
}

impl Table<'_> {
    pub fn place_of(&self, flag: &str) -> String {
        let key = self.keys.keys().find(|key| key.get_ref().trim_end_matches('s') == flag);
        self.text.place(key.map_or(self.at, |key| key.span().start))
    }

    pub fn parse<T: Args>(&self) -> Result<T> {
        let command = T::augment_args(Command::new("table")).no_binary_name(true).disable_help_flag(true);
        let (mut words, mut given) = (Vec::new(), Vec::new());
        for (key, value) in in_order(self.keys) {
            let (at, key) = (key.span().start, key.get_ref());
            let Some(arg) = command.get_arguments().find(|arg| is_key_of(arg, key)) else {
                let help = suggest(key, command.get_arguments().filter_map(Arg::get_long));
                return Err(self.text.mistake(at, &format!("a {} has no key `{key}`", self.kind), &help));
            };
            if given.contains(&arg.get_id()) {
                return Err(self.text.mistake(at, &format!("`{key}` is given twice"), "keep one spelling of it"));
            }
            given.push(arg.get_id());
            words.extend(self.words(arg, key, value)?);
            // Parsing after each key is what ties a fault to its line.
            match command.clone().try_get_matches_from(&words) {
                Err(error) if error.kind() != ErrorKind::MissingRequiredArgument => {
                    return Err(self.refused(at, key, arg, &error));
                }
                _ => {}
            }
        }
        let is_missing = |arg: &&Arg| {
            let flag = format!("--{}=", arg.get_long().unwrap_or_default());
            arg.is_required_set() && !words.iter().any(|word| word.starts_with(&flag))
        };
        if let Some(key) = command.get_arguments().find(is_missing).and_then(Arg::get_long) {
            let what = format!("this {} has no `{key}`", self.kind);
            return Err(self.text.mistake(self.at, &what, &format!("add a line {key} = \"…\"")));
        }
        let parsed = command.try_get_matches_from(words).and_then(|matches| T::from_arg_matches(&matches));
        parsed.map_err(|error| anyhow!("{}: {}", self.text.place(self.at), error.kind()))
    }

    fn refused(&self, at: usize, key: &str, arg: &Arg, error: &clap::Error) -> anyhow::Error {
        let context = |kind| error.get(kind).map(ToString::to_string).unwrap_or_default();
        let help = match (error.kind(), error.source()) {
            (ErrorKind::ArgumentConflict, _) => {
                let both = [ContextKind::InvalidArg, ContextKind::PriorArg].map(context);
                let both =
                    both.map(|flag| flag.trim_start_matches('-').split(' ').next().unwrap_or_default().to_owned());
                format!("give only one of `{}`", both.join("` and `"))
            }
            (_, Some(cause)) => cause.to_string(),
            _ => {
                let values = arg.get_possible_values();
                match values.is_empty() {
                    true => "it cannot be empty".into(),
                    false => suggest(&context(ContextKind::InvalidValue), values.iter().map(|value| value.get_name())),
                }
            }
        };
        self.text.mistake(at, &format!("`{key}` cannot have this value"), &help)
    }

    /// The command-line words that say the same as one key.
    fn words(&self, arg: &Arg, key: &str, value: &Spanned<DeValue<'_>>) -> Result<Vec<String>> {
        let flag = format!("--{}", arg.get_long().unwrap_or_default());
        let wrong = |help: &str| self.text.mistake(value.span().start, &format!("`{key}` has the wrong type"), help);
        let values = match value.get_ref() {
            switch if matches!(arg.get_action(), ArgAction::SetTrue) => {
                let is_on = switch.as_bool().ok_or_else(|| wrong("write true or false, with no quotes"))?;
                return Ok(is_on.then_some(flag).into_iter().collect());
            }
            DeValue::Array(items) if is_list(arg) => items.iter().map(|item| self.scalar(item)).collect(),
            DeValue::Table(pairs) if is_list(arg) => {
                let separator = if flag.ends_with("header") { ": " } else { "=" };
                let pair = |(name, value): (&Spanned<DeString<'_>>, _)| {
                    Some(format!("{}{separator}{}", name.get_ref(), self.joined(value)?))
                };
                in_order(pairs).into_iter().map(pair).collect()
            }
            DeValue::Boolean(_) => None,
            _ => self.scalar(value).map(|value| vec![value]),
        };
        let values = values.ok_or_else(|| wrong("write text in quotes, or a number"))?;
        Ok(values.into_iter().map(|value| format!("{flag}={value}")).collect())
    }

    /// A list within a table, such as a parameter's addresses, is passed with commas.
    fn joined(&self, value: &Spanned<DeValue<'_>>) -> Option<String> {
        match value.get_ref() {
            DeValue::Array(items) => {
                Some(items.iter().map(|item| self.scalar(item)).collect::<Option<Vec<_>>>()?.join(","))
            }
            _ => self.scalar(value),
        }
    }

    /// A number stays as it was written, so that an unquoted address or a 256-bit amount loses nothing.
    fn scalar(&self, value: &Spanned<DeValue<'_>>) -> Option<String> {
        match value.get_ref() {
            DeValue::String(text) => Some(text.to_string()),
            DeValue::Array(_) | DeValue::Table(_) => None,
            _ => self.text.content.get(value.span()).map(|written| written.replace('_', "")),
        }
    }
}
