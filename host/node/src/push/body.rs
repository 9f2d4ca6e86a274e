//! Reading a pushed body: a JSON object, an array of them, or JSON Lines.
//!
//! Events keep their own text, less white space, so no number loses a digit.
//! What a plugin's parser would refuse or could read in two ways is refused here,
//! since a stored event can never be taken back.

use std::borrow::Cow;
use std::collections::HashSet;
use std::fmt;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;
use weir_stream::{MAX_RECORDS, Op, Record};

pub const MAX_BODY_BYTES: usize = 16 << 20;
const MAX_DEPTH: usize = 64;

#[derive(Debug)]
pub struct Events {
    /// A `weir.v1.Records` message.
    pub records: Bytes,
    pub count: usize,
}

impl Events {
    pub fn parse(body: &[u8]) -> Result<Self> {
        let text = str::from_utf8(body).ok().context("the body is not UTF-8 text; save it as UTF-8")?;
        let text = text.trim_start_matches('\u{feff}');
        let (mut records, mut row, mut count) = (Vec::with_capacity(body.len() + 16), Vec::new(), 0);
        let mut add = |event: &RawValue| {
            count += 1;
            ensure!(count as u64 <= MAX_RECORDS, "the body has more than the limit of {MAX_RECORDS} events");
            ensure!(event.get().starts_with('{'), "event {count} is not a JSON object");
            let mut parser = serde_json::Deserializer::from_str(event.get());
            Unambiguous { depth: 0 }.deserialize(&mut parser).with_context(|| format!("in event {count}"))?;
            minify(event.get(), &mut row);
            Record { table: 0, op: Op::Insert, row: &row }.put(&mut records);
            Ok(())
        };
        for value in serde_json::Deserializer::from_str(text).into_iter::<&RawValue>() {
            match value.context("the body is not JSON or JSON Lines")? {
                array if array.get().starts_with('[') => {
                    serde_json::from_str::<Vec<&RawValue>>(array.get())?.into_iter().try_for_each(&mut add)?
                }
                event => add(event)?,
            }
        }
        if count == 0 {
            bail!("the body holds no event");
        }
        Ok(Self { records: records.into(), count })
    }
}

/// Drops the white space of valid JSON.
fn minify(json: &str, out: &mut Vec<u8>) {
    let (mut in_string, mut is_escaped) = (false, false);
    out.clear();
    out.extend(json.bytes().filter(|&byte| {
        in_string ^= byte == b'"' && !is_escaped;
        is_escaped = byte == b'\\' && !is_escaped;
        in_string || !byte.is_ascii_whitespace()
    }));
}

/// Accepts any JSON that is shallow enough and has no key twice in one object.
#[derive(Clone, Copy)]
struct Unambiguous {
    depth: usize,
}

impl Unambiguous {
    fn deeper<E: Error>(self) -> Result<Self, E> {
        match self.depth {
            MAX_DEPTH => Err(E::custom(format_args!("it is nested more than {MAX_DEPTH} deep"))),
            depth => Ok(Self { depth: depth + 1 }),
        }
    }
}

impl<'de> DeserializeSeed<'de> for Unambiguous {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

macro_rules! accept {
    ($($method:ident($kind:ty)),*) => {$(
        fn $method<E>(self, _: $kind) -> Result<(), E> {
            Ok(())
        }
    )*};
}

impl<'de> Visitor<'de> for Unambiguous {
    type Value = ();

    accept!(visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        let inner = self.deeper()?;
        while items.next_element_seed(inner)?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
        #[derive(serde::Deserialize)]
        struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

        let (inner, mut seen) = (self.deeper()?, HashSet::new());
        while let Some(Key(key)) = fields.next_key()? {
            if let Some(key) = seen.replace(key) {
                return Err(A::Error::custom(format_args!(
                    "the key {:?} appears twice",
                    &key[..key.floor_char_boundary(100)]
                )));
            }
            fields.next_value_seed(inner)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rows(body: &str) -> Result<Vec<String>, String> {
        let events = Events::parse(body.as_bytes()).map_err(|error| format!("{error:#}"))?;
        Ok(weir_stream::records(&events.records)
            .map(|record| String::from_utf8(record.unwrap().row.into()).unwrap())
            .collect())
    }

    #[test]
    fn each_way_to_write_the_same_events_stores_the_same_rows() {
        let expected = [r#"{"a":"x \" y\\","n":123456789012345678901234567890.10}"#, r#"{"b":[1,{}]}"#];
        let (first, second) =
            (r#"{ "a": "x \" y\\", "n": 123456789012345678901234567890.10 }"#, "{\"b\":\t[1,\r\n {}]}");
        for body in [
            format!("[{first},{second}]"),
            format!("{first}\n{second}\n"),
            format!("\u{feff}{first}\r\n\r\n[{second}]"),
        ] {
            assert_eq!(rows(&body).unwrap(), expected, "{body}");
        }
    }

    #[test]
    fn a_bad_body_is_refused_with_its_cause() {
        let deep = format!("{}1{}", r#"{"a":"#.repeat(65), "}".repeat(65));
        for (body, cause) in [
            ("", "no event"),
            ("[]", "no event"),
            ("{}\n{\"a\":}", "line 2"),
            ("[{}, 5]", "event 2 is not a JSON object"),
            ("[[{}]]", "event 1 is not a JSON object"),
            (r#"{"a":1,"\u0061":2}"#, "\"a\" appears twice"),
            (r#"{"a":"\ud800"}"#, "in event 1"),
            (&deep, "more than 64 deep"),
        ] {
            assert!(rows(body).unwrap_err().contains(cause), "{body}: {:?}", rows(body));
        }
    }
}
