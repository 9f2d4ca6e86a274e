//! JSON as text, so that its numbers keep every digit and its strings fit a database.

use std::borrow::Cow;

use indexmap::IndexMap;
use serde_json::value::RawValue;

fn unit_at(json: &str, start: usize) -> Option<u16> {
    u16::from_str_radix(json.get(start..start + 6)?.strip_prefix("\\u")?, 16).ok()
}

/// Replaces with U+FFFD each escape of half a surrogate pair, and of NUL unless `keep_nul`.
/// The text is borrowed if there was none.
pub fn clean_json(json: &str, keep_nul: bool) -> Cow<'_, str> {
    let mut clean = Cow::Borrowed(json);
    let mut next = 0;
    while let Some(start) = json.get(next..).and_then(|rest| rest.find('\\')).map(|found| next + found) {
        next = start + 2;
        match unit_at(json, start) {
            Some(0xd800..0xdc00) if matches!(unit_at(json, start + 6), Some(0xdc00..0xe000)) => next = start + 12,
            Some(0) if keep_nul => {}
            Some(0 | 0xd800..0xe000) => clean.to_mut().replace_range(start + 2..start + 6, "fffd"),
            _ => {}
        }
    }
    clean
}

/// The members of a JSON object, with their values as text. Of two with one name, the last counts.
pub fn members(object: &str) -> serde_json::Result<IndexMap<String, &RawValue>> {
    serde_json::from_str(object)
}

/// A JSON number as a double, if that loses none of its digits.
pub fn exact_double(number: &str) -> Option<f64> {
    let digits = |text: &str| {
        let mantissa = text.split(['e', 'E']).next().unwrap_or_default();
        mantissa.replace(['-', '.'], "").trim_matches('0').to_owned()
    };
    let double = number.parse().ok().filter(|double: &f64| double.is_finite())?;
    // Past 2^53 a double prints like a round integer, but is not one.
    let is_integer = !number.contains(['.', 'e', 'E']);
    (digits(&format!("{double:e}")) == digits(number) && !(is_integer && double.abs() > 2f64.powi(53)))
        .then_some(double)
}
