//! Carrying objects between a folder and the object store, where each is named by its hash.

use std::io::ErrorKind;
use std::path::Path;
use std::time::{Duration, SystemTime};

use async_nats::jetstream::object_store::{GetErrorKind, InfoErrorKind, ObjectInfo, ObjectMetadata};
use base64::prelude::{BASE64_URL_SAFE, Engine};
use blitz::{Code, Contents, Parcel, Result};
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::broker::{Broker, lost};
use crate::{io_failed, messages};

/// How many objects are on their way at once.
pub const AT_ONCE: usize = 8;
const MAX_MESSAGE_BYTES: u64 = 64 << 20;
/// A read that gets nothing for this long has lost its object, as when somebody has stored that again.
const STALL: Duration = Duration::from_secs(10);

/// The store checks what it gives against this digest.
fn has_hash(info: &ObjectInfo, name: &str) -> bool {
    let digest =
        info.digest.as_deref().and_then(|digest| BASE64_URL_SAFE.decode(digest.strip_prefix("SHA-256=")?).ok());
    !info.deleted && digest.is_some_and(|digest| hex::encode(digest) == name)
}

/// The objects that a parcel's listing names.
pub fn contents(folder: &Path, parcel: &str) -> Result<Vec<(String, u64)>> {
    Ok(Contents::parse(&std::fs::read(folder.join(parcel)).map_err(io_failed("read a parcel"))?)?.objects)
}

impl Broker {
    /// Unless the store has it, with half its time left.
    async fn put(&self, name: &str, mut content: impl AsyncRead + Unpin) -> Result<()> {
        let (store, keep) = self.objects().await?;
        self.storing.lock().retain(|_, turn| std::sync::Arc::strong_count(turn) > 1);
        let turn = self.storing.lock().entry(name.into()).or_default().clone();
        let _alone = turn.lock().await;
        let is_young = |info: &ObjectInfo| {
            let age = info.modified.map(|stored| SystemTime::from(stored).elapsed().unwrap_or_default());
            keep.is_zero() || age.is_some_and(|age| age < *keep / 2)
        };
        match store.info(name).await {
            Ok(info) if has_hash(&info, name) && is_young(&info) => return Ok(()),
            Err(error) if error.kind() != InfoErrorKind::NotFound => return Err(lost(error)),
            _ => {}
        }
        let about = ObjectMetadata { name: name.into(), chunk_size: Some(self.message_bytes()), ..Default::default() };
        store.put(about, &mut content).await.map(drop).map_err(lost)
    }

    async fn get(&self, name: &str, most: u64, mut to: impl AsyncWrite + Unpin) -> Result<u64> {
        Contents::check_name(name)?;
        let mut object = self.objects().await?.0.get(name).await.map_err(|error| match error.kind() {
            GetErrorKind::NotFound => Code::Expired.error(
                format!("the broker has no object {name}"),
                "Submit the job again, under a new key. `blitz worker --keep` sets how long things are kept.",
            ),
            _ => lost(error),
        })?;
        let (size, mut length, mut buffer) = (object.info.size as u64, 0, vec![0; 512 << 10]);
        if size > most {
            return Err(Code::TooLarge.error(format!("the object {name} is larger than {most} bytes"), "Send less."));
        }
        let wrong = || Contents::damaged(format_args!("the object {name} has another hash"));
        if !has_hash(&object.info, name) {
            return Err(wrong());
        }
        while length < size {
            let count = match tokio::time::timeout(STALL, object.read(&mut buffer)).await.map_err(lost)? {
                Err(error) if error.kind() != ErrorKind::InvalidData => return Err(lost(error)),
                read => read.ok().filter(|count| *count > 0).ok_or_else(wrong)?,
            };
            to.write_all(&buffer[..count]).await.map_err(io_failed("write an object"))?;
            length += count as u64;
        }
        to.flush().await.map(|()| length).map_err(io_failed("write an object"))
    }

    pub(crate) async fn put_message(&self, bytes: &[u8]) -> Result<String> {
        if bytes.len() as u64 > MAX_MESSAGE_BYTES {
            let message = format!("a job or a batch's keys can take {} MB", MAX_MESSAGE_BYTES >> 20);
            return Err(Code::TooLarge.error(message, "Pass data as files, or split the batch."));
        }
        let name = messages::hash(bytes);
        self.persist(|| self.put(&name, bytes)).await.map(|()| name.clone())
    }

    pub(crate) async fn get_message(&self, name: &str) -> Result<Vec<u8>> {
        self.persist(|| async {
            let mut bytes = Vec::new();
            self.get(name, MAX_MESSAGE_BYTES, &mut bytes).await.map(|_| bytes)
        })
        .await
    }

    pub(crate) async fn upload(&self, folder: &Path, Parcel { id, objects }: &Parcel) -> Result<()> {
        let put = async |name: &str| match objects.get(name) {
            Some(object) => self.put(name, object.0.as_encoded_bytes()).await,
            None => {
                self.put(name, tokio::fs::File::open(folder.join(name)).await.map_err(io_failed("read an object"))?)
                    .await
            }
        };
        let names: Vec<String> = match objects.is_empty() {
            true => contents(folder, id)?.into_iter().map(|(name, _)| name).chain([id.clone()]).collect(),
            false => objects.keys().cloned().collect(),
        };
        let each = |name: String| async move { self.persist(|| put(&name)).await };
        stream::iter(names).map(each).buffer_unordered(AT_ONCE).try_collect().await
    }

    /// Gives its length, which is no more than `most`.
    pub(crate) async fn download(&self, folder: &Path, name: &str, most: u64) -> Result<u64> {
        Contents::check_name(name)?;
        self.persist(|| async {
            // An earlier try may still be writing to a file of that name.
            let _ = std::fs::remove_file(folder.join(name));
            self.get(
                name,
                most,
                tokio::fs::File::create(folder.join(name)).await.map_err(io_failed("write an object"))?,
            )
            .await
        })
        .await
    }

    pub(crate) async fn download_parcel(&self, folder: &Path, parcel: &str) -> Result<()> {
        self.download(folder, parcel, Contents::MAX_LISTING_BYTES).await?;
        let each = |(name, length): (String, u64)| async move { self.download(folder, &name, length).await.map(drop) };
        stream::iter(contents(folder, parcel)?).map(each).buffer_unordered(AT_ONCE).try_collect().await
    }
}
