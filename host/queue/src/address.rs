//! `nats://[USER:PASSWORD@ or TOKEN@]HOST[:PORT][/PATH][?OPTIONS]`.

use anyhow::{Context, Result, anyhow, bail, ensure};
use async_nats::{Client, ConnectOptions};
use percent_encoding::percent_decode_str;
use url::Url;
use weir_stream::secret;

const DEFAULT_PORT: u16 = 4222;

/// It holds secrets, and so has no `Debug`.
#[derive(Clone)]
pub struct Address(Url);

fn decoded(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

impl Address {
    /// Takes a URL whose `${VAR}` is expanded.
    pub fn parse(text: &str) -> Result<Self> {
        let url = secret::parse_plain(text.trim()).filter(|url| url.scheme() == "nats");
        let url = url.context("that is not the URL of a NATS server\nhelp: write nats://HOST:PORT, with any `/`, `?` or `#` in a password percent-encoded")?;
        for (option, value) in url.query_pairs() {
            match (&*option, &*value) {
                ("tls", "true" | "false") => {}
                ("ca" | "creds", file) => {
                    ensure!(
                        std::path::Path::new(file).is_file(),
                        "the URL's `{option}` names no file\nhelp: check its path"
                    )
                }
                _ => bail!("the URL has an unknown option\nhelp: use tls=true or false, ca=FILE or creds=FILE"),
            }
        }
        Ok(Self(url))
    }

    /// What follows the host, or `None` if nothing does.
    pub fn path(&self) -> Option<String> {
        Some(decoded(self.0.path().trim_matches('/'))).filter(|path| !path.is_empty())
    }

    /// With no secret in it.
    pub fn server(&self) -> String {
        format!("nats://{}:{}", self.0.host_str().unwrap_or_default(), self.0.port().unwrap_or(DEFAULT_PORT))
    }

    /// It does unless the server is on this machine, or the URL says otherwise.
    fn requires_tls(&self) -> bool {
        let option = |name: &str| self.0.query_pairs().find(|(option, _)| option == name).map(|(_, value)| value);
        let is_local = self.0.host_str().is_some_and(secret::is_loopback);
        option("tls").map_or(option("ca").is_some() || !is_local, |tls| tls == "true")
    }

    /// Once connected, the client reconnects by itself, also to the other servers of a cluster.
    pub async fn connect(&self) -> Result<Client> {
        // With two providers built in, rustls picks none by itself.
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        let mut options = ConnectOptions::new().name("weir");
        options = match (decoded(self.0.username()), self.0.password()) {
            (user, Some(password)) => options.user_and_password(user, decoded(password)),
            (token, None) if !token.is_empty() => options.token(token),
            _ => options,
        };
        for (option, value) in self.0.query_pairs() {
            options = match &*option {
                "creds" => options.credentials_file(&*value).await.context("cannot read the URL's `creds` file")?,
                "ca" => options.add_root_certificates((*value).into()),
                _ => options,
            };
        }
        let server = self.server();
        let help = match self.requires_tls() {
            true => "that the server runs and has TLS; on a network that you trust, ?tls=false does without",
            false => "that the server runs",
        };
        options.require_tls(self.requires_tls()).connect(&server).await.map_err(|error| {
            anyhow!("cannot connect to {server}: {error}\nhelp: check the address and the credentials, and {help}")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Address;

    #[test]
    fn a_server_on_another_machine_needs_tls_unless_the_url_says_otherwise() {
        let requires_tls = |url| Address::parse(url).unwrap().requires_tls();
        assert!(["nats://me:pw@broker", "nats://127.0.0.1?tls=true"].into_iter().all(requires_tls));
        assert!(!["nats://broker?tls=false", "nats://localhost:1", "nats://[::1]"].into_iter().any(requires_tls));
    }
}
