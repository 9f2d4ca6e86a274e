//! Keeps keys and passwords out of the store, logs, errors and status.

use std::net::IpAddr;

use anyhow::{Context, Result};
use url::{Position, Url};

/// Replaces each `${VAR}` with its value. Store the text from before this, never after.
pub fn expand(text: &str) -> Result<String> {
    let (mut out, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once("${") {
        let (name, after) = after.split_once('}').context("a `${` has no closing `}`")?;
        let value = std::env::var(name).ok().with_context(|| {
            format!("the environment variable {name} is not set\nhelp: set it for the process that runs the node")
        })?;
        out.extend([before, &value]);
        rest = after;
    }
    Ok(out + rest)
}

/// Whether what is sent to this host stays on this machine.
pub fn is_loopback(host: &str) -> bool {
    let host = host.trim_matches(['[', ']']);
    host.eq_ignore_ascii_case("localhost") || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

/// A URL whose host is beyond doubt. With a `/`, `?` or `#` in a password, a part of that passes for host and port.
pub fn parse_plain(text: &str) -> Option<Url> {
    Url::parse(text).ok().filter(|url| url.has_host() && !url[Position::BeforePath..].contains('@'))
}

/// A SPEC without the user part of its URL, and without the options that `is_dropped` names.
/// It says where something is, and stays the same when a password changes.
pub fn without_credentials(spec: &str, is_dropped: impl Fn(&str) -> bool) -> String {
    let (base, query) = spec.split_once('?').unwrap_or((spec, ""));
    let Some((scheme, rest)) = base.split_once("://") else { return spec.into() };
    let host = rest.split('/').next().and_then(|authority| authority.rfind('@')).map_or(0, |at| at + 1);
    let kept = query.split('&').filter(|pair| !pair.is_empty() && !is_dropped(pair.split('=').next().unwrap_or(pair)));
    format!("{scheme}://{}?{}", &rest[host..], kept.collect::<Vec<_>>().join("&"))
}

/// A URL's scheme, host and port. Providers put keys in any other part.
pub fn redact(url: &str) -> String {
    let Some(url) = parse_plain(url) else { return "…".into() };
    let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
    let rest = if url.path().len() > 1 || url.query().is_some() { "/…" } else { "" };
    format!("{}://{}{port}{rest}", url.scheme(), url.host_str().unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_host_of_a_url_is_shown() {
        assert_eq!(redact("https://me:pw@rpc.example:8545/v2/KEY?token=KEY"), "https://rpc.example:8545/…");
        assert_eq!(redact("http://127.0.0.1:1"), "http://127.0.0.1:1");
        assert_eq!(redact("me:KEY@nowhere"), "…");
    }

    #[test]
    fn variables_expand_or_are_named() {
        assert_eq!(expand("a/${CARGO_PKG_NAME}/$b").unwrap(), "a/weir-stream/$b");
        assert!(expand("${WEIR_UNSET}").unwrap_err().to_string().contains("WEIR_UNSET is not set"));
    }
}
