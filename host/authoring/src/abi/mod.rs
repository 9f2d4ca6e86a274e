//! From a contract's ABI to a plugin with a table for each event.
//!
//! Names and column types are decided here, so that every language gives the same rows.

mod document;
mod python;
mod rust;
mod sample;
mod typescript;

use std::collections::HashSet;
use std::path::Path;

use alloy_dyn_abi::{DynSolType, Specifier};
use alloy_json_abi::{InternalType, Param};
use alloy_primitives::{Address, B256};
use anyhow::{Context, Result, ensure};
use heck::{ToSnakeCase, ToUpperCamelCase};

pub use python::python;
pub use rust::rust;
pub use sample::sample;
pub use typescript::typescript;

/// The columns that every table starts with.
const LOG_COLUMNS: [&str; 5] = ["block_number", "log_index", "timestamp", "tx_hash", "contract"];
/// Members of the Python library's base classes.
const RESERVED_FIELDS: [&str; 6] =
    ["delete", "from_log", "log_filter", "event_signature", "event_topic", "event_is_strict"];
/// A sample of an event must fit in memory, whatever array lengths the ABI names.
const MAX_SAMPLE_VALUES: usize = 100_000;

pub struct Contract {
    events: Vec<Event>,
    /// Each comes after those that it contains.
    structs: Vec<Struct>,
    addresses: Vec<Address>,
    start_block: Option<u64>,
}

struct Event {
    /// As Solidity spells it.
    name: String,
    /// How many earlier events have that name.
    overload: usize,
    /// Unique, in camel case.
    type_name: String,
    table: String,
    topic: B256,
    fields: Vec<Field>,
}

#[derive(Clone, PartialEq)]
struct Struct {
    name: String,
    fields: Vec<Field>,
}

#[derive(Clone, PartialEq)]
struct Field {
    /// Unique, in snake case.
    name: String,
    kind: Kind,
    is_indexed: bool,
}

#[derive(Clone, PartialEq)]
enum Kind {
    Scalar(DynSolType),
    Array(Box<Kind>, Option<usize>),
    Struct(Struct),
}

/// How a field is stored.
enum Column<'a> {
    /// An indexed string, array or struct, of which a log holds only the hash.
    Hash,
    Scalar(&'a DynSolType),
    List(&'a DynSolType),
    Json,
}

impl Field {
    fn column(&self) -> Column<'_> {
        match &self.kind {
            Kind::Scalar(scalar) if !(self.is_indexed && scalar.is_dynamic()) => Column::Scalar(scalar),
            _ if self.is_indexed => Column::Hash,
            Kind::Array(item, _) if let Kind::Scalar(scalar) = &**item => Column::List(scalar),
            _ => Column::Json,
        }
    }
}

impl Kind {
    /// In Solidity, with each struct as `spell` gives it.
    fn spelled(&self, spell: &impl Fn(&Struct) -> String) -> String {
        match self {
            Self::Scalar(scalar) => scalar.to_string(),
            Self::Array(item, length) => {
                format!("{}[{}]", item.spelled(spell), length.map(|length| length.to_string()).unwrap_or_default())
            }
            Self::Struct(inner) => spell(inner),
        }
    }

    fn sample_values(&self) -> usize {
        match self {
            Self::Scalar(_) => 1,
            Self::Array(item, length) => item.sample_values().saturating_mul(length.unwrap_or(sample::ARRAY_LENGTH)),
            Self::Struct(inner) => {
                inner.fields.iter().map(|field| field.kind.sample_values()).fold(1, usize::saturating_add)
            }
        }
    }
}

/// Hands out identifiers that are not taken yet.
#[derive(Default)]
struct Names(HashSet<String>);

impl Names {
    fn reserving<'a>(names: impl IntoIterator<Item = &'a str>) -> Self {
        Self(names.into_iter().map(String::from).collect())
    }

    /// `fallback` goes before a name that does not start with a letter, and `separator` before a number that tells two apart.
    fn take(&mut self, wish: String, fallback: &str, separator: &str) -> String {
        let base = if wish.starts_with(|first: char| first.is_ascii_alphabetic()) {
            wish
        } else {
            format!("{fallback}{wish}")
        };
        let mut name = base.clone();
        for number in 2.. {
            if self.0.insert(name.clone()) {
                break;
            }
            name = format!("{base}{separator}{number}");
        }
        name
    }

    fn field(&mut self, name: &str, position: usize) -> String {
        let wish = Some(name.to_snake_case()).filter(|wish| !wish.is_empty());
        self.take(wish.unwrap_or_else(|| position.to_string()), "arg", "_")
    }
}

impl Contract {
    pub fn read(path: &Path, addresses: Vec<Address>, start_block: Option<u64>) -> Result<Self> {
        let mut contract = Self { events: Vec::new(), structs: Vec::new(), addresses, start_block };
        let (mut types, mut tables, mut seen) = (Names::default(), Names::default(), HashSet::new());
        for event in document::events(path)? {
            let indexed: Vec<bool> = event.inputs.iter().map(|input| input.indexed).collect();
            if event.anonymous {
                eprintln!("warning: event {} is left out, as it is anonymous and no filter can select it", event.name);
            } else if seen.insert((event.selector(), indexed)) {
                let planned = contract.event(&event, &mut types, &mut tables);
                contract.events.push(planned.with_context(|| format!("event {} is not valid", event.name))?);
            }
        }
        ensure!(
            !contract.events.is_empty(),
            "it has no event to index\nhelp: for a proxy, pass the ABI of its implementation"
        );
        Ok(contract)
    }

    pub fn into_tables(self) -> Vec<String> {
        self.events.into_iter().map(|event| event.table).collect()
    }

    fn event(&mut self, event: &alloy_json_abi::Event, types: &mut Names, tables: &mut Names) -> Result<Event> {
        ensure!(event.num_topics() <= 4, "it has more than three indexed fields");
        let mut names = Names::reserving(LOG_COLUMNS.into_iter().chain(RESERVED_FIELDS));
        let mut fields = Vec::new();
        for (position, input) in event.inputs.iter().enumerate() {
            let hint = struct_hint(input.internal_type.as_ref(), &input.name);
            let kind = self.kind(input.resolve()?, &input.components, &hint, types)?;
            ensure!(kind.sample_values() <= MAX_SAMPLE_VALUES, "field `{}` is too large for any log", input.name);
            fields.push(Field { name: names.field(&input.name, position), kind, is_indexed: input.indexed });
        }
        Ok(Event {
            name: event.name.clone(),
            overload: self.events.iter().filter(|earlier| earlier.name == event.name).count(),
            type_name: types.take(event.name.to_upper_camel_case(), "E", ""),
            table: tables.take(event.name.to_snake_case(), "event", "_"),
            topic: event.selector(),
            fields,
        })
    }

    fn kind(&mut self, resolved: DynSolType, components: &[Param], hint: &str, types: &mut Names) -> Result<Kind> {
        Ok(match resolved {
            DynSolType::Array(item) => Kind::Array(self.kind(*item, components, hint, types)?.into(), None),
            DynSolType::FixedArray(item, length) => {
                Kind::Array(self.kind(*item, components, hint, types)?.into(), Some(length))
            }
            DynSolType::Tuple(members) => {
                ensure!(!members.is_empty() && members.len() == components.len(), "a tuple lacks its `components`");
                let (mut names, mut fields) = (Names::default(), Vec::new());
                for (position, (member, param)) in members.into_iter().zip(components).enumerate() {
                    let hint = struct_hint(param.internal_type.as_ref(), &param.name);
                    let kind = self.kind(member, &param.components, &hint, types)?;
                    fields.push(Field { name: names.field(&param.name, position), kind, is_indexed: false });
                }
                Kind::Struct(match self.structs.iter().find(|known| known.fields == fields) {
                    Some(known) => known.clone(),
                    None => {
                        let name = format!("{}Struct", types.take(hint.to_upper_camel_case(), "S", ""));
                        self.structs.push_mut(Struct { name, fields }).clone()
                    }
                })
            }
            scalar => Kind::Scalar(scalar),
        })
    }

    /// The addresses in lowercase, each as `quote` gives it, for a list in code.
    fn address_list(&self, quote: impl Fn(String) -> String) -> String {
        join(&self.addresses, ", ", |address| quote(format!("{address:#x}")))
    }
}

/// What to call a struct: by its name in the source, or else by its field's.
fn struct_hint(internal: Option<&InternalType>, field: &str) -> String {
    let name = internal.and_then(InternalType::as_struct).map_or(field, |(_, name)| name);
    name.split('[').next().unwrap_or_default().into()
}

fn join<T>(items: impl IntoIterator<Item = T>, separator: &str, each: impl FnMut(T) -> String) -> String {
    items.into_iter().map(each).collect::<Vec<_>>().join(separator)
}

/// A field's name in a language that reserves `keywords`.
fn escaped(name: &str, keywords: &str) -> String {
    if keywords.split(' ').any(|keyword| keyword == name) { format!("{name}_") } else { name.into() }
}
