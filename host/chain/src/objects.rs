//! Opens a folder or an S3 prefix as an object store.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use object_store::ObjectStore;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::local::LocalFileSystem;
use object_store::prefix::PrefixStore;
use url::Url;
use weir_stream::{disk, secret};

/// Opens a folder, a `file://` URL or `s3://BUCKET/PREFIX`, and creates the folder if it is missing.
/// Paths in the store are relative to that place, and a finished write is durable.
///
/// S3 takes its settings from the `AWS_*` variables and then from the URL's query, as in
/// `?endpoint=http://127.0.0.1:9000&region=eu-west-1&access_key_id=…&secret_access_key=${KEY}`.
pub fn open(place: &str) -> Result<Arc<dyn ObjectStore>> {
    open_with(place, true)
}

/// As [`open`], for reading: a missing folder is an error.
pub fn open_existing(place: &str) -> Result<Arc<dyn ObjectStore>> {
    open_with(place, false)
}

/// A place as messages may show it, with no key or password.
pub fn describe(place: &str) -> String {
    match secret::parse_plain(place) {
        _ if !place.contains("://") || place.starts_with("file:///") => place.into(),
        Some(url) if url.scheme() == "s3" => format!("s3://{}{}", url.host_str().unwrap_or_default(), url.path()),
        _ => secret::redact(place),
    }
}

/// The folder that a place names, if it is on this machine.
pub fn local_path(place: &str) -> Option<PathBuf> {
    let place = secret::expand(place).ok()?;
    match Url::parse(&place) {
        Ok(url) if place.contains("://") => url.to_file_path().ok().filter(|_| url.scheme() == "file"),
        _ => std::path::absolute(place).ok(),
    }
}

/// Refuses a place whose key is written out, for one that is about to be sent to other processes.
pub fn check_has_no_secret(place: &str) -> Result<()> {
    let query = place.split_once('?').map_or("", |(_, query)| query);
    for (option, value) in url::form_urlencoded::parse(query.as_bytes()) {
        let is_secret = ["secret", "token", "customer_key"].iter().any(|word| option.contains(word));
        ensure!(
            !is_secret || value.starts_with("${"),
            "the archive's URL has its `{option}` written out, which jobs would carry to workers\n\
             help: write it as ${{VAR}} or use the AWS_* variables, and set those for the node and the workers"
        );
    }
    Ok(())
}

fn open_with(place: &str, create: bool) -> Result<Arc<dyn ObjectStore>> {
    const HELP: &str = "help: give a folder, or s3://BUCKET/PREFIX";
    let expanded = secret::expand(place)?;
    ensure!(!expanded.is_empty(), "the folder's name is empty\n{HELP}");
    if !expanded.contains("://") {
        return folder(Path::new(&expanded), create);
    }
    let shown = describe(place);
    let url = Url::parse(&expanded).map_err(|error| anyhow!("{shown} is not a URL: {error}\n{HELP}"))?;
    match url.scheme() {
        "file" => folder(&url.to_file_path().map_err(|()| anyhow!("{shown} is not an absolute path\n{HELP}"))?, create),
        "s3" => bucket(&url).with_context(|| format!("cannot open {shown}")),
        other => bail!("files cannot be kept at a `{other}:` URL\n{HELP}"),
    }
}

fn folder(path: &Path, create: bool) -> Result<Arc<dyn ObjectStore>> {
    if create {
        disk::create_folder(path, 0o777).with_context(|| format!("cannot create the folder {}", path.display()))?;
    }
    ensure!(path.is_dir(), "there is no folder {}\nhelp: check the path", path.display());
    Ok(Arc::new(LocalFileSystem::new_with_prefix(path)?.with_fsync(true)))
}

fn bucket(url: &Url) -> Result<Arc<dyn ObjectStore>> {
    ensure!(
        url.username().is_empty() && url.password().is_none(),
        "the URL has a user or a password\nhelp: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY instead"
    );
    let name = url.host_str().context("the URL names no bucket\nhelp: write s3://BUCKET/PREFIX")?;
    let mut builder = AmazonS3Builder::from_env().with_bucket_name(name);
    // Keys are base64, whose `+` a query would otherwise turn into a space.
    let query = url.query().unwrap_or_default().replace('+', "%2B");
    for (option, value) in url::form_urlencoded::parse(query.as_bytes()) {
        let key = option.parse().ok().context(
            "the URL has an unknown option\nhelp: use endpoint, region, access_key_id, secret_access_key or skip_signature",
        )?;
        // `AWS_ENDPOINT_URL_S3` would win over a plain endpoint.
        let key = if key == AmazonS3ConfigKey::Endpoint { AmazonS3ConfigKey::S3Endpoint } else { key };
        builder = builder.with_config(key, value);
    }
    let endpoints = [AmazonS3ConfigKey::S3Endpoint, AmazonS3ConfigKey::Endpoint];
    if endpoints.iter().find_map(|key| builder.get_config_value(key)).is_some_and(|url| url.starts_with("http://")) {
        builder = builder.with_allow_http(true);
    }
    Ok(Arc::new(PrefixStore::new(builder.build()?, object_store::path::Path::from_url_path(url.path())?)))
}
