//! Certificates: those that the caller trusts, and the daemon's own authority, which only its sandboxes do.

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use base64::prelude::{BASE64_STANDARD, Engine};
use parking_lot::Mutex;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    KeyUsagePurpose,
};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use crate::caller::Caller;
use crate::error::{Doing, Result};
use crate::files::Stamp;

const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
/// Each names a file of certificates. They are read from the caller, and set for a sandbox that has the network.
const VARIABLES: [&str; 7] = [
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "NODE_EXTRA_CA_CERTS",
    "PIP_CERT",
    "AWS_CA_BUNDLE",
];

/// Its key never leaves this process's memory.
type Authority = CertifiedIssuer<'static, KeyPair>;
type Sources = Vec<(PathBuf, Option<Stamp>)>;

#[derive(Default)]
pub struct Certificates(Mutex<Vec<(Sources, Arc<Trust>)>>);

pub struct Trust {
    pub roots: Vec<CertificateDer<'static>>,
    /// Those and the authority's, as PEM.
    pub bundle: String,
    authority: Arc<Authority>,
    client: OnceLock<Arc<ClientConfig>>,
}

impl Certificates {
    /// The system's, those that the caller's variables name, and those in `more` files.
    pub fn trusted_by(&self, caller: &Caller, more: &[PathBuf]) -> Result<Arc<Trust>> {
        let system = SYSTEM_BUNDLES.iter().map(PathBuf::from).find(|path| path.exists());
        let named = VARIABLES
            .iter()
            .chain(&["SSL_CERT_DIR"])
            .filter_map(|name| caller.absolute(caller.variable(name)?.as_ref()).ok());
        let mut paths: Vec<PathBuf> = system.into_iter().chain(named).chain(more.iter().cloned()).collect();
        paths.sort();
        paths.dedup();
        let sources: Sources = paths.into_iter().map(|path| (path.clone(), Stamp::at(path))).collect();
        let mut known = self.0.lock();
        if let Some((_, trust)) = known.iter().find(|(each, _)| *each == sources) {
            return Ok(trust.clone());
        }
        let load = |(path, _): &(PathBuf, _)| {
            let path = Some(path.as_path());
            rustls_native_certs::load_certs_from_paths(
                path.filter(|path| path.is_file()),
                path.filter(|path| path.is_dir()),
            )
            .certs
        };
        let mut roots: Vec<_> = sources.iter().flat_map(load).collect();
        roots.sort_by(|a, b| a[..].cmp(&b[..]));
        roots.dedup();
        let authority = known.first().map_or_else(new_authority, |(_, trust)| Ok(trust.authority.clone()));
        let authority = authority.map_err(io::Error::other).doing("make a certificate authority")?;
        let bundle = roots.iter().chain([authority.der()]).map(pem).collect();
        known.truncate(7);
        known.insert(0, (sources, Arc::new(Trust { roots, bundle, authority, client: OnceLock::new() })));
        Ok(known[0].1.clone())
    }
}

fn pem(certificate: &CertificateDer<'_>) -> String {
    let lines: String = certificate.chunks(48).map(|chunk| BASE64_STANDARD.encode(chunk) + "\n").collect();
    format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
}

fn new_authority() -> std::result::Result<Arc<Authority>, rcgen::Error> {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "blitzd");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    CertifiedIssuer::self_signed(params, KeyPair::generate()?).map(Arc::new)
}

impl Trust {
    pub const VARIABLES: [&str; 7] = VARIABLES;

    /// Verifies against the caller's roots alone.
    pub(super) fn client(&self) -> io::Result<Arc<ClientConfig>> {
        let builder =
            ClientConfig::builder_with_provider(default_provider().into()).with_safe_default_protocol_versions();
        let builder = builder.map_err(io::Error::other)?;
        let build = || {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(self.roots.iter().cloned());
            let mut config = builder.with_root_certificates(roots).with_no_client_auth();
            config.alpn_protocols = vec![b"http/1.1".into()];
            Arc::new(config)
        };
        Ok(self.client.get_or_init(build).clone())
    }

    pub(super) fn posing_as(&self, host: &str) -> io::Result<Arc<ServerConfig>> {
        let sign = || {
            let (mut params, key) = (CertificateParams::new([host.to_owned()])?, KeyPair::generate()?);
            params.distinguished_name.push(DnType::CommonName, "blitzd relay");
            params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
            params.use_authority_key_identifier_extension = true;
            params.signed_by(&key, &self.authority).map(|certificate| (certificate, key))
        };
        let (certificate, key) = sign().map_err(io::Error::other)?;
        let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
        let builder =
            ServerConfig::builder_with_provider(default_provider().into()).with_safe_default_protocol_versions();
        let config =
            builder.and_then(|builder| builder.with_no_client_auth().with_single_cert(vec![certificate.into()], key));
        let mut config = config.map_err(io::Error::other)?;
        config.alpn_protocols = vec![b"http/1.1".into()];
        Ok(Arc::new(config))
    }
}
