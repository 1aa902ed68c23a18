//! Ed25519 signatures of versions.

use std::io::{self, ErrorKind, Write};
use std::path::Path;

use blitz_policy::Digest;
use blitz_policy::version::Signer;
use blitz_wire::{Version, VersionRequest};
use ed25519_dalek::pkcs8::spki::der::pem::LineEnding;
use ed25519_dalek::pkcs8::{DecodePrivateKey, EncodePrivateKey, KeypairBytes};
use ed25519_dalek::{Signature, Signer as _, SigningKey, VerifyingKey};

use crate::caller::Caller;
use crate::daemon::Daemon;
use crate::error::{Code, Doing, Result};
use crate::paths::shown;

/// It says what the hash is of, so that no signature made for another purpose can pass for one of these.
fn message(id: Digest) -> String {
    format!("blitz skill version {id}")
}

fn checked(id: Digest, signer: &str, signature: &str) -> Option<Signer> {
    let (signer, signature) =
        (signer.parse::<Signer>().ok()?, Signature::from_slice(&hex::decode(signature).ok()?).ok()?);
    VerifyingKey::from_bytes(&signer.0).ok()?.verify_strict(message(id).as_bytes(), &signature).ok().map(|()| signer)
}

/// Those whose signatures are good.
pub fn good_signers(id: Digest, signatures: &[(String, String)]) -> Vec<Signer> {
    signatures.iter().filter_map(|(signer, signature)| checked(id, signer, signature)).collect()
}

pub fn sign(daemon: &Daemon, caller: &Caller, request: &VersionRequest) -> Result<Version> {
    let record = super::find(daemon, caller, &super::name_in(request)?).and_then(super::unless_retired)?;
    daemon.versions.load(daemon, &record)?;
    let own = daemon.paths.home.join("state/signing-key.pem");
    let path = request
        .key
        .as_ref()
        .map_or_else(|| make_key(&own).doing("make a key").map(|()| own.clone()), |key| caller.absolute(key.path()))?;
    let pem = crate::caller::read(&path)?;
    let pem = String::from_utf8_lossy(blitz_policy::registry::without_bom(&pem));
    let key = SigningKey::from_pkcs8_pem(pem.trim()).map_err(|_| {
        let message = format!("{} is not an Ed25519 private key, as PEM with no passphrase", shown(&path));
        Code::InvalidInput.error(message, "`openssl genpkey -algorithm ed25519` makes one.")
    })?;
    let signature = hex::encode(key.sign(message(record.id).as_bytes()).to_bytes());
    daemon.store.write(|db| db.add_signature(record.id, Signer(key.verifying_key().to_bytes()), &signature))?;
    super::view(daemon, caller, &record)
}

/// Unless there is one.
fn make_key(path: &Path) -> io::Result<()> {
    if path.exists() {
        return Ok(());
    }
    let mut key = KeypairBytes { secret_key: [0; 32], public_key: None };
    rustix::rand::getrandom(&mut key.secret_key[..], rustix::rand::GetRandomFlags::empty())?;
    let mut aside = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    aside.write_all(key.to_pkcs8_pem(LineEnding::LF).map_err(io::Error::other)?.as_bytes())?;
    aside.as_file().sync_data()?;
    match aside.persist_noclobber(path) {
        Err(failure) if failure.error.kind() != ErrorKind::AlreadyExists => Err(failure.error),
        _ => crate::durable::sync_path(path.parent().unwrap_or(path)),
    }
}

/// Reads every stored file again.
pub fn verify(daemon: &Daemon, caller: &Caller, request: &VersionRequest) -> Result<Version> {
    let wanted = request
        .signer
        .as_deref()
        .map(str::parse::<Signer>)
        .transpose()
        .map_err(|problem| Code::InvalidInput.error(problem, "Correct --signer."))?;
    let record = super::find(daemon, caller, &super::name_in(request)?)?;
    daemon.versions.load_afresh(daemon, &record)?;
    let version = super::view(daemon, caller, &record)?;
    let good = Vec::from_iter(version.signatures.iter().map(|each| checked(record.id, &each.signer, &each.signature)));
    let problem = match wanted {
        _ if good.contains(&None) => "has a signature that does not fit it".into(),
        Some(wanted) if !good.contains(&Some(wanted)) => format!("is not signed by {}", String::from(wanted)),
        _ if good.is_empty() => "is whole, but not signed".into(),
        _ => return Ok(version),
    };
    Err(Code::BadSignature
        .error(format!("{record} {problem}"), format!("Its signer can run `blitz skills sign {record}`.")))
}
