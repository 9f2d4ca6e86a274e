//! Connecting to PostgreSQL, with TLS as libpq's options describe it, and sorting its errors.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio_postgres::config::{Host, SslMode};
use tokio_postgres::{Client, Config};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_util::task::AbortOnDropHandle;
use weir_stream::secret;

use crate::fault::{Fault, Outcome};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The options that the client library does not know, or knows only in part.
const TLS_OPTIONS: [&str; 4] = ["sslmode", "sslrootcert", "sslcert", "sslkey"];

/// The planner knows nothing of a staged batch, and could otherwise scan a whole table to join it.
/// The keepalives end the transaction of a node that vanished, which would block its successor.
const SETTINGS: &str = "SET enable_seqscan = off; SET enable_hashjoin = off; SET enable_mergejoin = off; \
    SET jit = off; SET timezone = 'UTC'; SET lock_timeout = '20s'; SET tcp_keepalives_idle = 30; \
    SET tcp_keepalives_interval = 10; SET tcp_keepalives_count = 3; SET client_min_messages = warning; \
    SET default_transaction_isolation = 'read committed'";

/// Dropping the handle closes the connection, even in the middle of a statement.
pub async fn connect(url: &str) -> Outcome<(Client, AbortOnDropHandle<()>)> {
    let (config, tls) = configure(url)?;
    let connecting = tokio::time::timeout(CONNECT_TIMEOUT, config.connect(MakeRustlsConnect::new(tls)));
    let silent = |_| Fault::passing(anyhow!("the server does not answer\nhelp: check its address, and that it runs"));
    let (client, connection) = connecting.await.map_err(silent)??;
    // The client's next call reports a failure of the connection.
    let task = AbortOnDropHandle::new(tokio::spawn(async move { _ = connection.await }));
    client.batch_execute(SETTINGS).await?;
    Ok((client, task))
}

pub fn configure(url: &str) -> Result<(Config, ClientConfig)> {
    let (base, query) = url.split_once('?').unwrap_or((url, ""));
    let is_tls = |pair: &&str| TLS_OPTIONS.contains(&pair.split('=').next().unwrap_or_default());
    let (tls, others): (Vec<&str>, Vec<&str>) = query.split('&').filter(|pair| !pair.is_empty()).partition(is_tls);
    let tls: HashMap<String, String> = url::form_urlencoded::parse(tls.join("&").as_bytes()).into_owned().collect();
    // The library's error may quote a part of the password.
    let mut config: Config = format!("{base}?{}", others.join("&")).parse().ok().context(
        "the URL is not valid, or has an unknown option\n\
         help: write postgres://USER:PASSWORD@HOST:PORT/DATABASE, and percent-encode the password",
    )?;
    if let (None, Ok(password)) = (config.get_password(), std::env::var("PGPASSWORD")) {
        config.password(password);
    }
    if config.get_application_name().is_none() {
        config.application_name("weir");
    }
    config.keepalives_idle(Duration::from_secs(30)).keepalives_interval(Duration::from_secs(10)).keepalives_retries(3);

    let roots = tls.get("sslrootcert").map(String::as_str);
    // libpq's default would hand the password to anyone on the path.
    let default_mode = if roots.is_none() && is_local(&config) { "prefer" } else { "verify-full" };
    let mode = tls.get("sslmode").cloned().or_else(|| std::env::var("PGSSLMODE").ok());
    let (mode, checks_chain, checks_name) = match mode.as_deref().unwrap_or(default_mode) {
        "disable" => (SslMode::Disable, false, false),
        "allow" | "prefer" => (SslMode::Prefer, roots.is_some(), false),
        "require" => (SslMode::Require, roots.is_some(), false),
        "verify-ca" => (SslMode::Require, true, false),
        "verify-full" => (SslMode::Require, true, true),
        _ => bail!("the URL has an unknown sslmode\nhelp: use disable, prefer, require, verify-ca or verify-full"),
    };
    config.ssl_mode(mode);

    let provider = Arc::new(crypto::aws_lc_rs::default_provider());
    let chain = match checks_chain {
        true => Some(WebPkiServerVerifier::builder_with_provider(Arc::new(trusted(roots)?), provider.clone()).build()?),
        false => None,
    };
    let verifier = Verifier { chain, checks_name, algorithms: provider.signature_verification_algorithms };
    let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
    let mut tls = match (tls.get("sslcert"), tls.get("sslkey")) {
        (Some(certificate), Some(key)) => {
            let key = PrivateKeyDer::from_pem_file(key).with_context(|| format!("cannot read a PEM key from {key}"))?;
            builder.with_client_auth_cert(certificates(certificate)?, key)?
        }
        (None, None) => builder.with_no_client_auth(),
        _ => bail!("the URL has only one of sslcert and sslkey\nhelp: give both"),
    };
    tls.alpn_protocols = vec![b"postgresql".into()];
    Ok((config, tls))
}

fn is_local(config: &Config) -> bool {
    match config.get_hostaddrs() {
        [] => config.get_hosts().iter().all(|host| !matches!(host, Host::Tcp(name) if !secret::is_loopback(name))),
        addresses => addresses.iter().all(IpAddr::is_loopback),
    }
}

fn certificates(path: &str) -> Result<Vec<CertificateDer<'static>>> {
    let read = CertificateDer::pem_file_iter(path).and_then(Iterator::collect);
    read.with_context(|| format!("cannot read PEM certificates from {path}"))
}

fn trusted(path: Option<&str>) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match path {
        None | Some("system") => rustls_native_certs::load_native_certs().certs,
        Some(path) => certificates(path)?,
    });
    ensure!(!roots.is_empty(), "there is no certificate to trust\nhelp: set sslrootcert to a PEM file in the URL");
    Ok(roots)
}

/// Checks as much of a certificate as the `sslmode` asks for.
#[derive(Debug)]
struct Verifier {
    chain: Option<Arc<WebPkiServerVerifier>>,
    checks_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        use CertificateError::{NotValidForName, NotValidForNameContext};
        match self.chain.as_ref().map(|chain| chain.verify_server_cert(certificate, intermediates, name, ocsp, now)) {
            // The name is checked last, so the chain has passed.
            Some(Err(rustls::Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. })))
                if !self.checks_name => {}
            Some(verdict) => return verdict,
            None => {}
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// By SQLSTATE: connections, deadlocks, resources, shutdowns, system errors, locks, and a primary that became a standby.
const PASSING: [&str; 8] = ["08", "40", "53", "57", "58", "55P03", "25006", "25P03"];

impl From<tokio_postgres::Error> for Fault {
    fn from(error: tokio_postgres::Error) -> Self {
        let Some(refusal) = error.as_db_error() else {
            let cause = format!("{:#}", anyhow!(error));
            let help = match cause.contains("TLS handshake") {
                true => {
                    "name the server's authority with ?sslrootcert=FILE; on a network that you trust, ?sslmode=prefer checks nothing"
                }
                false => "check the URL, and that the server runs",
            };
            return Self::passing(anyhow!("{cause}\nhelp: {help}"));
        };
        let code = refusal.code().code();
        let help = match code {
            "3D000" => "\nhelp: create the database first",
            "28000" | "28P01" => "\nhelp: check the user and the password in the URL",
            "42501" => "\nhelp: grant that to the user, or pass a --db-schema that it owns",
            "42P10" => "\nhelp: give the table a primary key or a unique index on exactly the stream's key columns",
            "2BP01" => "\nhelp: drop the views and constraints that depend on it",
            _ => "",
        };
        let error = anyhow!("{}{help}", refusal.message());
        if PASSING.iter().any(|class| code.starts_with(class)) { Self::passing(error) } else { error.into() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_server_on_this_machine_may_go_without_tls_unasked() {
        for (place, mode) in [
            ("localhost/app", SslMode::Prefer),
            ("[::1]:5433/app", SslMode::Prefer),
            ("/app?host=/run/postgresql", SslMode::Prefer),
            ("db.example/app", SslMode::Require),
            ("localhost,db.example/app", SslMode::Require),
            ("localhost/app?hostaddr=192.0.2.1", SslMode::Require),
            ("db.example/app?sslmode=disable", SslMode::Disable),
        ] {
            assert_eq!(configure(&format!("postgres://{place}")).unwrap().0.get_ssl_mode(), mode, "{place}");
        }
    }
}
