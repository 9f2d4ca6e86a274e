//! Keeps keys and passwords out of the store, logs, errors and status.

use anyhow::{Context, Result};
use url::Url;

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

/// A URL's scheme, host and port. Providers put keys in any other part.
pub fn redact(url: &str) -> String {
    let Some(url) = Url::parse(url).ok().filter(Url::has_host) else { return "…".into() };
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
