//! Downloading a script from its `storage_uri`.

use std::time::Duration;

use blitz_policy::Digest;

use super::folder::MAX_READ_BYTES;
use crate::caller::Caller;
use crate::daemon::Daemon;
use crate::download::{self, Download};
use crate::error::{Code, Result};
use crate::files::read_limited;

pub(super) fn fetch(daemon: &Daemon, caller: &Caller, uri: &str, expected: Digest) -> Result<Vec<u8>> {
    let address = uri
        .strip_prefix("gs://")
        .map_or_else(|| uri.to_owned(), |object| format!("https://storage.googleapis.com/{object}"));
    let url = url::Url::parse(&address).ok().filter(|url| url.scheme() == "https");
    let url = url.ok_or_else(|| download::failed(uri, "it is not an https:// address"))?;
    let opened = Download { daemon, caller, token: None, patience: Duration::from_secs(60) }.open(&url, &[])?;
    let code = read_limited(opened.body, MAX_READ_BYTES).map_err(|error| download::failed(uri, error))?;
    match Digest::of(&code) {
        actual if actual == expected => Ok(code),
        actual => Err(Code::InvalidSkill.error(
            format!("{uri} has the SHA-256 {actual}, and the skill expects {expected}"),
            "If the new content is right, update `storage_sha256`.",
        )),
    }
}
