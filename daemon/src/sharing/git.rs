//! A skill in a git repository. Its objects are fetched and read; nothing is checked out, so no hook or filter runs.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use blitz_policy::registry::entry_path;
use blitz_policy::skill::SKILL_FILE;

use super::unpack::{self, invalid};
use crate::caller::Caller;
use crate::credentials::strip_urls;
use crate::daemon::Daemon;
use crate::download;
use crate::error::{Code, Doing, Result};
use crate::files::{Doomed, Root};
use crate::host::run_to;
use crate::paths::link_escapes;

const PATIENCE: Duration = Duration::from_secs(600);
/// About a million files. A small repository can have folders that repeat one another without end.
const MAX_LISTING_BYTES: u64 = 128 << 20;
const MAX_REFERENCE_COUNT: usize = 200_000;
const SHA256_HEX_LENGTH: usize = 64;
/// What git needs in order to log in and find its way as it would for the caller.
const PASSED: [&str; 9] = [
    "HOME",
    "XDG_CONFIG_HOME",
    "XDG_RUNTIME_DIR",
    "DBUS_SESSION_BUS_ADDRESS",
    "SSH_AUTH_SOCK",
    "GIT_SSH_COMMAND",
    "GIT_SSL_CAINFO",
    "GH_TOKEN",
    "GITHUB_TOKEN",
];

pub(super) struct Address {
    pub url: String,
    pub path: Option<String>,
    pub revision: Option<String>,
}

impl Address {
    /// `None` if it does not look like a repository. The address of a folder's web page gives its revision and path.
    pub fn parse(caller: &Caller, source: &str) -> Result<Option<Self>> {
        let plain = |url: String| Ok(Some(Self { url, path: None, revision: None }));
        if source.starts_with(['.', '/']) {
            return plain(crate::paths::lexical(&caller.absolute(source.as_ref())?).to_string_lossy().into());
        }
        if !source.contains("://") {
            let is_ssh = source.split_once(':').is_some_and(|(host, _)| host.contains('@') && !host.contains('/'));
            return if is_ssh { plain(source.into()) } else { Ok(None) };
        }
        if !url::Url::parse(source).is_ok_and(|url| url.scheme() == "ssh" || download::closeness(&url).is_some()) {
            let hint = "Use https://, ssh://, http://localhost or a local folder.";
            return Err(Code::InvalidInput.error(format!("{} is no safe address of a repository", shown(source)), hint));
        }
        let marks = ["/-/tree/", "/tree/", "/blob/"].iter().filter(|_| source.starts_with("https://"));
        let Some((url, page)) =
            marks.filter_map(|mark| source.split_once(mark)).find(|(url, _)| url.matches('/').count() >= 4)
        else {
            return plain(source.into());
        };
        let page = percent_encoding::percent_decode_str(page).decode_utf8_lossy();
        // A branch's name can contain slashes, so only the repository knows where it ends. If the repository cannot
        // be reached, the fetch reports that.
        let references = if page.contains('/') { list_references(caller, url).unwrap_or_default() } else { Vec::new() };
        let names = references.iter().flat_map(|(_, name)| [Some(name.as_str()), name.splitn(3, '/').nth(2)]).flatten();
        let split_after = |name: &'_ str| {
            page.strip_prefix(name).filter(|rest| rest.is_empty() || rest.starts_with('/')).map(|_| name.len())
        };
        let (revision, path) =
            page.split_at(names.filter_map(split_after).max().or(page.find('/')).unwrap_or(page.len()));
        let path = path.trim_start_matches('/');
        Ok(Some(Self { url: url.into(), path: Some(path.into()), revision: Some(revision.into()) }))
    }
}

/// Without any password or token.
pub(super) fn shown(text: &str) -> String {
    String::from_utf8_lossy(&strip_urls(text.as_bytes())).into()
}

/// Runs git as it would run for the caller, and returns its stdout. That and `input` are kept in `directory`, which is
/// also the repository, or without one in memory.
fn run_git(caller: &Caller, directory: Option<&Path>, arguments: &[&str], input: &[u8]) -> io::Result<File> {
    let mut command = Command::new(caller.search.find("git").ok_or(io::ErrorKind::NotFound)?);
    let is_passed = |name: &str| PASSED.contains(&name) || name.to_lowercase().ends_with("_proxy");
    command.env_clear().envs(caller.variable("SSL_CERT_FILE").map(|file| ("GIT_SSL_CAINFO", file)));
    command.envs(caller.env.iter().filter(|(name, _)| is_passed(name)).map(|(name, value)| (name, &value.0)));
    command.env("PATH", caller.search.joined()).env("GIT_DIR", directory.unwrap_or(Path::new("/dev/null")));
    command.envs([
        ("GIT_TERMINAL_PROMPT", "0"),
        ("GIT_NO_LAZY_FETCH", "1"),
        ("GIT_ALLOW_PROTOCOL", "https:http:ssh:file"),
    ]);
    command.args(["-c", "core.hooksPath=/dev/null", "-c", "gc.auto=0", "-c", "maintenance.auto=false"]).args(arguments);
    let create_file = || match directory {
        Some(directory) => tempfile::tempfile_in(directory),
        None => Ok(rustix::fs::memfd_create("git", rustix::fs::MemfdFlags::CLOEXEC)?.into()),
    };
    let (mut stdin, mut stdout) = (create_file()?, create_file()?);
    stdin.write_all(input).and_then(|()| stdin.rewind())?;
    // Given objects, it prints their content, whose size has been checked.
    let max_bytes = if input.is_empty() { MAX_LISTING_BYTES } else { u64::MAX };
    run_to(&mut command, stdin.into(), Some((&stdout, max_bytes)), PATIENCE)?;
    stdout.rewind().map(|()| stdout)
}

/// The object id and the full name of each branch and tag.
fn list_references(caller: &Caller, url: &str) -> io::Result<Vec<(String, String)>> {
    let listing = run_git(caller, None, &["ls-remote", "--heads", "--tags", "--", url], b"")?;
    let lines = BufReader::new(listing).split(b'\n').map_while(io::Result::ok).take(MAX_REFERENCE_COUNT);
    Ok(lines
        .filter_map(|line| str::from_utf8(&line).ok()?.split_once('\t').map(|(id, name)| (id.into(), name.into())))
        .collect())
}

struct Entry {
    mode: u32,
    object: String,
    size: u64,
    path: String,
}

/// One commit of a repository, in a temporary one.
pub(super) struct Fetched<'a> {
    caller: &'a Caller,
    folder: Doomed,
    pub commit: String,
    /// The skill's folder.
    pub path: String,
    entries: Vec<Entry>,
}

impl<'a> Fetched<'a> {
    pub fn new(daemon: &Daemon, caller: &'a Caller, address: &Address) -> Result<Self> {
        caller.search.find("git").ok_or_else(|| Code::ProgramNotFound.error("git is not on PATH", "Install git."))?;
        let revision = address.revision.as_deref().unwrap_or("HEAD");
        if !revision.starts_with(|c: char| c.is_alphanumeric()) || revision.contains([':', '*', '\0']) {
            return Err(Code::InvalidInput
                .error(format!("`{revision}` is not a revision"), "Name a branch, a tag or a commit."));
        }
        let folder = daemon.paths.aside();
        std::fs::create_dir(&folder.0).doing("make a temporary repository")?;
        let mut fetched = Self { caller, folder, commit: String::new(), path: String::new(), entries: Vec::new() };
        fetched.fetch(&address.url, revision).map_err(|error| {
            let message = shown(&format!("could not fetch {revision} from {}: {error}", address.url));
            let hint = match address.url.starts_with('/') {
                true => "Name a repository's top folder, with --path. `blitz skills copy --user` takes a plain folder.",
                false => "Check the address and --rev, and that `git clone` works there with no prompt.",
            };
            Code::DownloadFailed.error(message, hint)
        })?;
        fetched.narrow(address.path.as_deref())?;
        Ok(fetched)
    }

    fn git(&self, arguments: &[&str], input: &[u8]) -> io::Result<File> {
        run_git(self.caller, Some(&self.folder.0), arguments, input)
    }

    fn fetch(&mut self, url: &str, revision: &str) -> io::Result<()> {
        // A repository can fetch only from one with the same hash function.
        let is_sha256 = list_references(self.caller, url)?.first().is_some_and(|(id, _)| id.len() == SHA256_HEX_LENGTH);
        let format_option: &[&str] = if is_sha256 { &["--object-format=sha256"] } else { &[] };
        self.git(&[&["init", "--quiet", "--bare", "--template="], format_option].concat(), b"")?;
        let fetch = |more: &[&str]| {
            self.git(&[&["fetch", "--quiet", "--no-tags", "--no-recurse-submodules"], more].concat(), b"")
        };
        let name = match fetch(&["--depth=1", "--", url, revision]) {
            // No server knows a commit by its first digits.
            Err(_) if revision.chars().all(|c| c.is_ascii_hexdigit()) => {
                fetch(&["--", url, "refs/heads/*:refs/heads/*", "refs/tags/*:refs/tags/*"]).map(|_| revision)?
            }
            // A static web server cannot leave out the history.
            Err(error) if error.to_string().contains("shallow") => {
                fetch(&["--", url, revision]).map(|_| "FETCH_HEAD")?
            }
            fetched => fetched.map(|_| "FETCH_HEAD")?,
        };
        self.commit = io::read_to_string(self.git(&["rev-parse", "--verify", &format!("{name}^{{commit}}")], b"")?)?
            .trim()
            .into();
        let listing = BufReader::new(self.git(&["ls-tree", "-r", "-l", "-z", &self.commit], b"")?);
        for line in listing.split(0) {
            let line = String::from_utf8_lossy(&line?).into_owned();
            let (fields, path) = line.split_once('\t').unwrap_or_default();
            let [mode, _, object, size] = Vec::from_iter(fields.split_whitespace())[..] else { continue };
            let (mode, size) = (u32::from_str_radix(mode, 8).unwrap_or(0), size.parse().unwrap_or(0));
            self.entries.push(Entry { mode, object: object.into(), size, path: path.into() });
        }
        Ok(())
    }

    /// Keeps the entries of one skill: the one that is asked for, the one at the root, or the only one.
    fn narrow(&mut self, wanted: Option<&str>) -> Result {
        fn folder_of(path: &str) -> Option<&str> {
            let (folder, name) = path.rsplit_once('/').unwrap_or(("", path));
            name.eq_ignore_ascii_case(SKILL_FILE).then_some(folder)
        }
        let skills = Vec::from_iter(self.entries.iter().filter_map(|entry| folder_of(&entry.path)));
        let wanted = wanted
            .map(|path| path.trim_start_matches("./").trim_matches('/'))
            .map(|path| if path == "." { "" } else { folder_of(path).unwrap_or(path) });
        self.path = match (wanted, &skills[..]) {
            (Some(path), _) if skills.contains(&path) => path.into(),
            (None, _) if skills.contains(&"") => String::new(),
            (None, [only]) => only.to_string(),
            _ => {
                let message = wanted.map_or(format!("the repository has {} skills", skills.len()), |path| {
                    format!("the repository has no {SKILL_FILE} in `{path}`")
                });
                let nearest =
                    wanted.map(|path| blitz_policy::did_you_mean(path, skills.iter().copied())).unwrap_or_default();
                let hint = format!(
                    "{nearest}Name a skill's folder with --path: {}",
                    skills[..skills.len().min(30)].join(", ")
                );
                return Err(Code::SkillNotFound.error(message, hint));
            }
        };
        let top = if self.path.is_empty() { String::new() } else { format!("{}/", self.path) };
        self.entries.retain_mut(|entry| {
            entry.path.strip_prefix(&top).map(String::from).map(|inner| entry.path = inner).is_some()
        });
        Ok(())
    }

    pub fn unpack(&self, folder: &Root) -> io::Result<()> {
        unpack::check_sizes(self.entries.iter().map(|entry| entry.size))?;
        unpack::check_directory_count(self.entries.iter().map(|entry| entry.path.as_str()))?;
        if let Some(entry) = self.entries.iter().find(|entry| entry.mode == 0o160000) {
            return Err(invalid(format!("`{}` is a submodule", entry.path)));
        }
        let objects = String::from_iter(self.entries.iter().map(|entry| format!("{}\n", entry.object)));
        let mut contents = BufReader::new(self.git(&["cat-file", "--batch", "--buffer"], objects.as_bytes())?);
        for Entry { mode, size, path, .. } in &self.entries {
            contents.skip_until(b'\n')?;
            let mut content = contents.by_ref().take(*size);
            match entry_path(path).map_err(invalid)? {
                None => drop(io::copy(&mut content, &mut io::sink())?),
                Some(path) if *mode == 0o120000 => {
                    let target = crate::files::read_limited(content, 4096)?;
                    let target = Path::new(<OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(&target));
                    if link_escapes(path.as_ref(), target) {
                        return Err(invalid(format!("`{path}` is a link that leads out of the skill")));
                    }
                    unpack::at(folder, &path, || folder.make_link(&path, target))?;
                }
                Some(path) => unpack::file(folder, &path, *mode, *size, content)?,
            }
            contents.skip_until(b'\n')?;
        }
        Ok(())
    }
}
