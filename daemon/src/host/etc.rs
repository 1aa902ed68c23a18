//! The sandbox's `/etc`: a copy of what everyone may read in the host's, without credentials.
//!
//! A copy, because a mount over a file falls away when the host replaces that file.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use blitz_bundles::layout::{BARE_ETC, HOME, HOSTNAME, NAME_SERVER};
use blitz_bundles::{Entry, Ids};
use parking_lot::Mutex;
use regex::bytes::Regex;
use rustix::fs::{FileType, Stat};

use crate::files::{Doomed, Root, Stamp, Watch, kind, list, permissions, read_limited};

/// Settings of installers and services, which are often world-readable and often hold tokens.
const LEFT_OUT: &[&str] = &[
    "pip.conf",
    "pip",
    "xdg/pip",
    "uv",
    "xdg/uv",
    "npmrc",
    "yarnrc",
    "gemrc",
    "conda",
    "condarc",
    "maven/settings.xml",
    "apt",
    "yum.conf",
    "yum.repos.d",
    "dnf",
    "zypp",
    "apk/repositories",
    "pacman.conf",
    "environment",
    "environment.d",
    "docker",
    "containers",
    "kubernetes",
    "systemd",
    "cloud",
    "boto.cfg",
    "blitz",
    "machine-id",
    "skel",
];
/// Written afresh.
const REPLACED: [&str; 6] = ["passwd", "group", "hosts", "hostname", "resolv.conf", "nsswitch.conf"];
const MAX_FILE_BYTES: u64 = 16 << 20;

pub struct Etc {
    pub path: PathBuf,
    /// The links that were replaced by a copy of their target, which no watch covers.
    link_targets: Vec<(Option<Stamp>, PathBuf)>,
    /// Set once a newer copy exists, so that this one goes with its last sandbox.
    outdated: Mutex<Option<Doomed>>,
}

impl Etc {
    /// Finds or makes, in `folder`, the copy of `/etc` as it is now.
    pub fn current(folder: &Path, user: Ids, watch: &Watch, earlier: Option<&Arc<Self>>) -> io::Result<Arc<Self>> {
        let etc = Root::open(Path::new("/etc"))?;
        let entries = scan(&etc, watch)?;
        let mut fingerprint = DefaultHasher::new();
        (blitz_wire::VERSION, LEFT_OUT, REPLACED, user).hash(&mut fingerprint);
        entries
            .iter()
            .filter(|(_, stat)| !kind(stat).is_dir())
            .for_each(|(path, stat)| (path, Stamp::of(stat)).hash(&mut fingerprint));
        let is_copied_link =
            |(path, stat): &&(PathBuf, Stat)| kind(stat).is_symlink() && is_copied(path) && leads_out_of_sight(path);
        let links = entries.iter().filter(is_copied_link).map(|(path, _)| Path::new("/etc").join(path));
        let link_targets = Vec::from_iter(links.map(|link| (Stamp::at(&link), link)));
        link_targets.hash(&mut fingerprint);
        let name = format!("etc-{:016x}", fingerprint.finish());
        let path = folder.join(&name);
        match earlier {
            Some(same) if same.path == path => return Ok(same.clone()),
            Some(earlier) => *earlier.outdated.lock() = Some(Doomed(earlier.path.clone())),
            None => {
                let is_old = |each: &&std::ffi::OsString| **each != *name && each.to_string_lossy().starts_with("etc-");
                list(Root::open(folder)?)?.iter().filter(is_old).for_each(|old| drop(Doomed(folder.join(old))));
            }
        }
        if !path.exists() {
            let aside = Doomed(folder.join(format!("etc-{}", crate::files::new_id())));
            fs::create_dir(&aside.0)?;
            copy(&etc, &entries, &Root::open(&aside.0)?, user)?;
            fs::rename(&aside.0, &path)?;
        }
        Ok(Arc::new(Self { path, link_targets, outdated: None.into() }))
    }

    pub fn has_current_link_targets(&self) -> bool {
        self.link_targets.iter().all(|(stamp, link)| Stamp::at(link) == *stamp)
    }

    /// For where nothing can be mounted: the real `/etc`, without whatever this copy lacks or has changed.
    pub fn in_place(&self) -> io::Result<Vec<Entry>> {
        let (real, copy) = (Path::new("/etc"), Root::open(&self.path)?);
        let shown = |path: PathBuf| Entry::Host { source: path.clone().into(), target: path.into(), owner: None };
        let cleaned = Entry::Host { source: self.path.clone().into(), target: BARE_ETC.into(), owner: None };
        let mut entries = vec![shown(real.into()), cleaned];
        Root::open(real)?.walk(Path::new(""), |_, path, stat| {
            let copied = copy.stat(path)?;
            let is_replaced = !is_copied(path);
            // Cleaning a file always makes it shorter.
            let is_same =
                copied.is_some_and(|copied| kind(stat).is_dir() || copied.st_size == stat.st_size || is_replaced);
            if !kind(stat).is_symlink() {
                entries.extend((!is_same).then(|| Entry::Hidden { target: real.join(path).into() }));
            } else if copied.is_some_and(|copied| kind(&copied).is_file()) && !is_replaced {
                entries.extend(real.join(path).canonicalize().map(shown));
            }
            Ok(is_same)
        })?;
        Ok(entries)
    }
}

fn is_copied(path: &Path) -> bool {
    !REPLACED.iter().any(|name| path == Path::new(name))
}

fn scan(etc: &Root, watch: &Watch) -> io::Result<Vec<(PathBuf, Stat)>> {
    let mut entries = Vec::new();
    watch.add(etc, Path::new("/etc"));
    etc.walk(Path::new(""), |_, path, stat| {
        let needed = if kind(stat).is_dir() { 0o005 } else { 0o004 };
        let secret = path.extension().is_some_and(|end| end == "key" || end == "p12") || path.ends_with(".git");
        if stat.st_mode & needed != needed || secret || LEFT_OUT.iter().any(|name| path == Path::new(name)) {
            return Ok(false);
        }
        if kind(stat).is_dir() {
            let Ok(folder) = etc.folder(path) else { return Ok(false) };
            watch.add(folder, &Path::new("/etc").join(path));
        } else if kind(stat).is_file() && is_copied(path) {
            // A directory's watch misses writes through another hard link, or to the source of a bind mount.
            etc.read(path).iter().for_each(|file| watch.add(file, &Path::new("/etc").join(path)));
            entries.extend(etc.stat(path)?.map(|watched| (path.to_path_buf(), watched)));
            return Ok(false);
        }
        entries.push((path.to_path_buf(), *stat));
        Ok(true)
    })?;
    Ok(entries)
}

fn copy(etc: &Root, entries: &[(PathBuf, Stat)], to: &Root, user: Ids) -> io::Result<()> {
    for (path, stat) in entries.iter().filter(|(path, _)| is_copied(path)) {
        let content = match kind(stat) {
            FileType::Directory => {
                to.make_folder(path, 0o755)?;
                continue;
            }
            FileType::Symlink if !leads_out_of_sight(path) => {
                etc.read_link(path).ok().map(|target| to.make_link(path, &target)).transpose()?;
                continue;
            }
            FileType::Symlink => fs::File::open(Path::new("/etc").join(path)),
            FileType::RegularFile => etc.read(path),
            _ => continue,
        };
        if let Some(bytes) =
            content.and_then(|file| read_limited(file, MAX_FILE_BYTES)).ok().and_then(|bytes| cleaned(path, bytes))
        {
            to.write(path, permissions(stat) & 0o755, &bytes)?;
        }
    }
    let read = |name: &str| fs::read_to_string(Path::new("/etc").join(name)).unwrap_or_default();
    let Ids { uid, gid } = user;
    let name = nix::unistd::User::from_uid(uid.into()).ok().flatten().map_or_else(|| "user".into(), |found| found.name);
    let group =
        nix::unistd::Group::from_gid(gid.into()).ok().flatten().map_or_else(|| name.clone(), |found| found.name);
    let with_own = |file: &str, id: u32, own: String| {
        let text = read(file);
        let others = text.lines().filter(|line| line.split(':').nth(2) != Some(&id.to_string()));
        others.chain([own.as_str(), ""]).collect::<Vec<_>>().join("\n")
    };
    to.write("passwd", 0o644, with_own("passwd", uid, format!("{name}:x:{uid}:{gid}::{HOME}:/bin/sh")).as_bytes())?;
    to.write("group", 0o644, with_own("group", gid, format!("{group}:x:{gid}:")).as_bytes())?;
    to.write("hosts", 0o644, format!("127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n").as_bytes())?;
    to.write("nsswitch.conf", 0o644, b"passwd: files\ngroup: files\nhosts: files dns\n")?;
    to.write("resolv.conf", 0o644, format!("nameserver {NAME_SERVER}\n").as_bytes())?;
    to.write("hostname", 0o644, format!("{HOSTNAME}\n").as_bytes())
}

/// Whether a link such as `resolv.conf` or the CA bundle leads to a public file that no sandbox has mounted.
fn leads_out_of_sight(link: &Path) -> bool {
    let is_public = |path: &Path| {
        rustix::fs::stat(path)
            .is_ok_and(|stat| if kind(&stat).is_dir() { stat.st_mode & 0o001 != 0 } else { stat.st_mode & 0o004 != 0 })
    };
    fs::canonicalize(Path::new("/etc").join(link)).is_ok_and(|target| {
        ["/run", "/var", "/mnt", "/opt"].iter().any(|folder| target.starts_with(folder))
            && !link.starts_with("alternatives")
            && target.is_file()
            && target.ancestors().all(is_public)
    })
}

/// `None` for a private key. Passwords in URLs are cut out of anything else that is text.
fn cleaned(path: &Path, bytes: Vec<u8>) -> Option<Vec<u8>> {
    static PRIVATE_KEY: LazyLock<Regex> = LazyLock::new(|| Regex::new("(?m-u)^-----BEGIN [A-Z ]*PRIVATE KEY").unwrap());
    match bytes {
        _ if PRIVATE_KEY.is_match(&bytes) => None,
        _ if path == Path::new("gitconfig") => Some(crate::credentials::strip_git_config(&bytes)),
        _ if bytes.contains(&0) => Some(bytes),
        _ => Some(crate::credentials::strip_urls(&bytes).into_owned()),
    }
}
