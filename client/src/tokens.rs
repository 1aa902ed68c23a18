//! Registries' tokens. The client keeps them, since only it can reach the user's keychain.

use std::collections::HashMap;
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use blitz_wire::{Code, Home, Registry};
use secret_service::EncryptionType;
use secret_service::blocking::{Item, SecretService};
use sha2::{Digest, Sha256};

use crate::Result;

/// Where a token is kept.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Place {
    /// The Secret Service.
    Keychain,
    /// A file that systemd has encrypted, or has given to this unit.
    Credential(PathBuf),
    /// A file with mode 600.
    File(PathBuf),
}

impl std::fmt::Display for Place {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Keychain => write!(f, "the system keychain"),
            Self::Credential(path) => write!(f, "the systemd credential {}", path.display()),
            Self::File(path) => write!(f, "the mode 600 file {}", path.display()),
        }
    }
}

/// The tokens of one home. Each is kept under its registry's URL, so that it cannot pass to another by its name.
pub struct Tokens(Home);

impl Tokens {
    /// Those of [`Home::from_env`].
    pub fn from_env() -> Result<Self> {
        Home::from_env().map(Self)
    }

    fn path(&self, registry: &Registry, extension: &str) -> PathBuf {
        self.0.0.join("state/tokens").join(hex::encode(&Sha256::digest(&registry.url)[..12])).with_extension(extension)
    }

    /// Where [`Self::get`] would look.
    pub fn place(&self, registry: &Registry) -> Place {
        let files = [
            (Place::Credential as fn(_) -> _, given(registry)),
            (Place::Credential, Some(self.path(registry, "cred"))),
            (Place::File, Some(self.path(registry, "token"))),
        ];
        files
            .into_iter()
            .find_map(|(place, path)| path.filter(|path| path.exists()).map(place))
            .unwrap_or(Place::Keychain)
    }

    /// In the keychain, else in a credential, else in a file.
    pub fn keep(&self, registry: &Registry, token: &str) -> Result<Place> {
        self.forget(registry);
        let in_keychain = || {
            let service = SecretService::connect(EncryptionType::Dh)?;
            let collection = service.get_default_collection()?;
            collection.unlock()?;
            let label = format!("blitz registry {}", registry.name);
            collection.create_item(&label, self.attributes(registry), token.as_bytes(), true, "text/plain").map(drop)
        };
        if in_keychain().is_ok() {
            return Ok(Place::Keychain);
        }
        let written = match systemd_creds("encrypt", token.as_bytes()) {
            Ok(sealed) => write_private(self.path(registry, "cred"), &sealed).map(Place::Credential),
            Err(_) => write_private(self.path(registry, "token"), token.as_bytes()).map(Place::File),
        };
        written.map_err(|error| Code::Io.error(format!("could not keep the token: {error}"), "Check $BLITZ_HOME."))
    }

    /// Reading the keychain may ask the user to unlock it.
    pub fn get(&self, registry: &Registry) -> Result<String> {
        let place = self.place(registry);
        let bytes = match &place {
            Place::Keychain => self
                .with_items(registry, |item| item.get_secret())
                .and_then(|mut found| found.pop().ok_or(io::ErrorKind::NotFound.into())),
            Place::Credential(path) if Some(path) != given(registry).as_ref() => {
                std::fs::read(path).and_then(|sealed| systemd_creds("decrypt", &sealed))
            }
            Place::Credential(path) | Place::File(path) => std::fs::read(path),
        };
        bytes.map(|bytes| String::from_utf8_lossy(&bytes).trim().into()).map_err(|error| {
            let hint = "Unlock it, or add the registry again with --token-stdin.";
            Code::Io.error(format!("could not read the token of {} from {place}: {error}", registry.name), hint)
        })
    }

    /// Says whether it is surely gone, which it is not if the keychain cannot be reached.
    pub fn forget(&self, registry: &Registry) -> bool {
        let removed = ["cred", "token"].map(|extension| std::fs::remove_file(self.path(registry, extension)).is_ok());
        removed.contains(&true) || self.with_items(registry, |item| item.delete()).is_ok()
    }

    fn attributes<'a>(&'a self, registry: &'a Registry) -> HashMap<&'a str, &'a str> {
        [("application", "blitz"), ("home", self.0.0.to_str().unwrap_or_default()), ("registry", &registry.url)].into()
    }

    fn with_items<T>(
        &self,
        registry: &Registry,
        act: impl Fn(&Item<'_>) -> std::result::Result<T, secret_service::Error>,
    ) -> io::Result<Vec<T>> {
        let all = || {
            let service = SecretService::connect(EncryptionType::Dh)?;
            let found = service.search_items(self.attributes(registry))?;
            found.locked.iter().try_for_each(Item::unlock)?;
            found.unlocked.iter().chain(&found.locked).map(&act).collect::<std::result::Result<_, _>>()
        };
        all().map_err(io::Error::other)
    }
}

/// From `LoadCredential=blitz-registry-NAME:…` in the unit that runs this program.
fn given(registry: &Registry) -> Option<PathBuf> {
    Some(Path::new(&std::env::var_os("CREDENTIALS_DIRECTORY")?).join(format!("blitz-registry-{}", registry.name)))
}

/// It works for root, and since systemd 256 for other users too.
fn systemd_creds(verb: &str, input: &[u8]) -> io::Result<Vec<u8>> {
    Path::new("/run/systemd/system").metadata()?;
    let mut command = Command::new("/usr/bin/systemd-creds");
    command.args((!rustix::process::geteuid().is_root()).then_some("--user")).args([
        "--name=blitz-registry",
        verb,
        "-",
        "-",
    ]);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let sent = child.stdin.take().map_or(Ok(()), |mut stdin| stdin.write_all(input));
    let output = child.wait_with_output()?;
    if output.status.success() {
        sent.map(|()| output.stdout)
    } else {
        Err(io::Error::other(String::from_utf8_lossy(&output.stderr).trim()))
    }
}

fn write_private(path: PathBuf, content: &[u8]) -> io::Result<PathBuf> {
    let folder = path.parent().unwrap_or(&path);
    std::fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let mut aside = tempfile::NamedTempFile::new_in(folder)?;
    aside.write_all(content).and_then(|()| aside.as_file().sync_data())?;
    aside.persist(&path)?;
    folder.ancestors().take(2).try_for_each(|directory| std::fs::File::open(directory)?.sync_all())?;
    Ok(path)
}
