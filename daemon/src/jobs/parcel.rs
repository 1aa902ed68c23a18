//! A tree of files as objects that are named by their hashes. What two trees share is then carried once.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::ffi::OsStringExt;
use std::path::{Component, Path, PathBuf};

use blitz_policy::Digest;
use blitz_policy::limits::JsonShape;
use blitz_wire::{Contents, OsText, Parcel};
use rustix::fs::{FileType, Stat};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{Code, Doing, Error, Result};
use crate::files::{Root, copy_hashed, kind, new_id, permissions, read_limited};

/// A file of this size is an object of its own. Smaller ones share objects, each of which costs a broker's round trips.
const LARGE_BYTES: u64 = 256 << 10;
const MAX_SHARED_BYTES: usize = 8 << 20;
const MAX_AT_HAND_BYTES: u64 = 96 << 10;

#[derive(Serialize, Deserialize)]
struct Listing<T> {
    format: u32,
    objects: Vec<(Digest, u64)>,
    /// Parents before children.
    items: Vec<(OsText, Item)>,
    about: T,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Item {
    File { mode: u32, object: Digest, offset: u64, length: u64 },
    Link(OsText),
    Folder { mode: u32 },
}

pub struct Packer {
    folder: PathBuf,
    /// The objects so far, for as long as they are small enough to go in an answer.
    at_hand: Option<Vec<(Digest, Vec<u8>)>>,
    objects: HashMap<Digest, u64>,
    items: Vec<(OsText, Item)>,
    /// The small files that have no object yet, and their places in `items`.
    shared: (Vec<u8>, Vec<usize>),
}

impl Packer {
    pub fn new(folder: PathBuf) -> Self {
        Self {
            folder,
            at_hand: Some(Vec::new()),
            objects: HashMap::new(),
            items: Vec::new(),
            shared: Default::default(),
        }
    }

    pub fn add_folder(&mut self, path: &Path, mode: u32) {
        self.items.push((path.into(), Item::Folder { mode }));
    }

    pub fn add_link(&mut self, path: &Path, target: &Path) {
        self.items.push((path.into(), Item::Link(target.into())));
    }

    /// Gives the hash of what it has read, which is `length` bytes at most.
    pub fn add_file(&mut self, path: &Path, mode: u32, content: impl Read, length: u64) -> io::Result<Digest> {
        if length >= LARGE_BYTES {
            let (object, length) = self.store(content, length)?;
            self.items.push((path.into(), Item::File { mode, object, offset: 0, length }));
            return Ok(object);
        }
        let offset = self.shared.0.len();
        let length = content.take(length).read_to_end(&mut self.shared.0)? as u64;
        let own = Digest::of(&self.shared.0[offset..]);
        self.shared.1.push(self.items.len());
        self.items.push((path.into(), Item::File { mode, object: own, offset: offset as u64, length }));
        // Where an object ends depends on the path alone, so a changed file leaves the other objects as they were.
        let is_boundary = Digest::of(path.as_os_str().as_encoded_bytes()).to_string().starts_with("00");
        if is_boundary || self.shared.0.len() > MAX_SHARED_BYTES {
            self.close_shared()?;
        }
        Ok(own)
    }

    /// Adds what is at `path` in `root` as `name`. What is no file, folder or link is passed over.
    pub fn add(&mut self, root: &Root, path: &Path, stat: &Stat, name: &Path) -> io::Result<()> {
        match kind(stat) {
            FileType::Directory => self.add_folder(name, permissions(stat)),
            FileType::Symlink => self.add_link(name, &root.read_link(path)?),
            FileType::RegularFile => {
                _ = self.add_file(name, permissions(stat), root.read(path)?, stat.st_size as u64)?
            }
            _ => {}
        }
        Ok(())
    }

    fn close_shared(&mut self) -> io::Result<()> {
        let (bytes, places) = std::mem::take(&mut self.shared);
        if places.is_empty() {
            return Ok(());
        }
        let (stored, _) = self.store(&bytes[..], bytes.len() as u64)?;
        for place in places {
            if let Item::File { object, .. } = &mut self.items[place].1 {
                *object = stored;
            }
        }
        Ok(())
    }

    /// Takes up to `most` bytes.
    fn store(&mut self, content: impl Read, most: u64) -> io::Result<(Digest, u64)> {
        let fits = |all: &&mut Vec<(Digest, Vec<u8>)>| {
            all.iter().map(|(_, bytes)| bytes.len() as u64).sum::<u64>() + most <= MAX_AT_HAND_BYTES
        };
        let (hash, length) = match self.at_hand.as_mut().filter(fits) {
            Some(all) => {
                let mut bytes = Vec::new();
                let stored = copy_hashed(content.take(most), &mut bytes)?;
                all.push((stored.0, bytes));
                stored
            }
            None => {
                if let Some(earlier) = self.at_hand.take() {
                    std::os::unix::fs::DirBuilderExt::mode(std::fs::DirBuilder::new().recursive(true), 0o700)
                        .create(&self.folder)?;
                    earlier.iter().try_for_each(|(_, bytes)| self.write(&bytes[..]).map(drop))?;
                }
                self.write(content.take(most))?
            }
        };
        self.objects.insert(hash, length);
        Ok((hash, length))
    }

    fn write(&self, content: impl Read) -> io::Result<(Digest, u64)> {
        let (folder, aside) = (Root::open(&self.folder)?, new_id());
        let (hash, length) = copy_hashed(content, folder.create(&aside, 0o600)?)?;
        Ok(rustix::fs::renameat(&folder, aside, &folder, hash.to_string()).map(|()| (hash, length))?)
    }

    pub fn finish(mut self, about: impl Serialize) -> Result<Parcel> {
        self.close_shared().doing("write a parcel")?;
        let (mut objects, items) = (Vec::from_iter(self.objects.drain()), std::mem::take(&mut self.items));
        objects.sort();
        let listing = Listing { format: Contents::FORMAT, objects, items, about };
        listing.check_size()?;
        let bytes = serde_json::to_vec(&listing).map_err(io::Error::other).doing("write a parcel")?;
        if bytes.len() as u64 > Contents::MAX_LISTING_BYTES {
            return Err(Code::TooLarge.error("the list of a job's files is too long", "Split the work."));
        }
        let id = self.store(&bytes[..], bytes.len() as u64).doing("write a parcel")?.0.to_string();
        let named = |(hash, bytes): (Digest, _)| (hash.to_string(), OsText(OsStringExt::from_vec(bytes)));
        Ok(Parcel { id, objects: self.at_hand.into_iter().flatten().map(named).collect() })
    }
}

impl<T> Listing<T> {
    fn bytes(&self) -> impl Iterator<Item = u64> {
        self.items.iter().map(|(_, item)| if let Item::File { length, .. } = item { *length } else { 0 })
    }

    fn check_size(&self) -> Result {
        Contents::check_size(self.items.len(), self.bytes())
    }
}

/// Whether it names something beneath a folder, in the one way that there is to write that.
pub fn is_plain(path: &Path) -> bool {
    let mut parts = path.as_os_str().as_encoded_bytes().split(|byte| *byte == b'/');
    path.components().all(|part| matches!(part, Component::Normal(_)))
        && parts.all(|part| !matches!(part, b"" | b".") && !part.contains(&0))
}

/// Tells a fault of this machine, after which a job is tried again, from one of the parcel.
pub fn unusable(error: io::Error) -> Error {
    use rustix::io::Errno as E;
    match E::from_io_error(&error) {
        Some(E::IO | E::ROFS | E::MFILE | E::NFILE | E::NOMEM | E::NOSPC | E::DQUOT) => {
            Code::Io.error(format!("could not unpack a parcel: {error}"), "Check the disk that holds $BLITZ_HOME.")
        }
        _ => Contents::damaged(format_args!("its files cannot be unpacked: {error}")),
    }
}

/// Bounds the two parts of a listing that contain arbitrary JSON, whose tree can be far larger than its text.
fn check_untyped_values(listing: &[u8]) -> Result {
    #[derive(Deserialize)]
    struct Shapes {
        about: Option<AboutShapes>,
    }
    #[derive(Deserialize)]
    struct AboutShapes {
        record: Option<JsonShape>,
        version: Option<JsonShape>,
    }
    let Shapes { about } = serde_json::from_slice(listing).map_err(Contents::damaged)?;
    let shapes = about.into_iter().flat_map(|about| [about.record, about.version]);
    shapes.flatten().try_for_each(JsonShape::check_size).map_err(Contents::damaged)
}

/// Checks every object against its hash, and writes the tree to the new folder `to`. Also gives its size in bytes.
pub fn unpack<T: DeserializeOwned>(folder: &Path, parcel: &Parcel, to: &Path) -> Result<(T, u64)> {
    let id = parcel.id.as_str();
    Contents::check_name(id)?;
    // Reads an object from an offset on. Each name has been checked by then.
    let read = |name: &str, offset: u64| -> io::Result<Box<dyn Read>> {
        if parcel.objects.is_empty() {
            let mut file = Root::open(folder)?.read(name)?;
            return file.seek(SeekFrom::Start(offset)).map(|_| Box::new(file) as _);
        }
        let bytes = parcel.objects.get(name).map_or(&[][..], |object| object.0.as_encoded_bytes());
        Ok(Box::new(bytes.get(offset as usize..).unwrap_or_default()))
    };
    let bytes = read(id, 0).and_then(|listing| read_limited(listing, Contents::MAX_LISTING_BYTES));
    let bytes = bytes.doing(format_args!("read the parcel {id}"))?;
    let wrong = |name: &str| Contents::damaged(format_args!("the object {name} has another hash"));
    if Digest::of(&bytes).to_string() != id {
        return Err(wrong(id));
    }
    let contents = Contents::parse(&bytes)?;
    check_untyped_values(&bytes)?;
    let listing: Listing<T> = serde_json::from_slice(&bytes).map_err(Contents::damaged)?;
    listing.check_size()?;
    for ((name, _), expected) in contents.objects.iter().zip(&listing.objects) {
        let found = read(name, 0).and_then(|file| copy_hashed(file, io::sink()));
        if found.doing(format_args!("read the object {name}"))? != *expected {
            return Err(wrong(name));
        }
    }
    let lengths = HashMap::<Digest, u64>::from_iter(listing.objects.iter().copied());
    let root = std::fs::create_dir(to).and_then(|()| Root::open(to)).doing("unpack a parcel")?;
    for (path, item) in &listing.items {
        let written = match *item {
            _ if !is_plain(path.path()) => Err(ErrorKind::InvalidInput.into()),
            Item::Folder { mode } => root.make_folder(path.path(), mode & 0o777 | 0o700),
            Item::Link(ref target) => root.make_link(path.path(), target.path()),
            Item::File { object, offset, length, .. }
                if lengths.get(&object) < Some(&offset.saturating_add(length)) =>
            {
                Err(ErrorKind::InvalidInput.into())
            }
            Item::File { mode, object, offset, length } => read(&object.to_string(), offset).and_then(|source| {
                io::copy(&mut source.take(length), &mut root.create(path.path(), mode & 0o777)?).map(drop)
            }),
        };
        written.map_err(unusable)?;
    }
    let size = listing.bytes().sum();
    Ok((listing.about, size))
}
