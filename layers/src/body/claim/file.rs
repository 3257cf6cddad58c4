//! Bodies as files in one folder.

use std::{
    fs::{self, File, Metadata},
    io::{self, ErrorKind, Read, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use bytes::Bytes;
use tower::BoxError;

use super::{ClaimKey, ClaimStore, Stored, Swept, store::Sweep};
use crate::body::blocking::on_a_thread;

const PARTIAL: &str = ".partial";

/// Keeps each body in `{folder}/{key}`, as AceMQ does. Publishers and consumers must share the folder.
///
/// A body and its name are synced to the disk before its message is published. Only plain files are
/// read, so a symbolic link cannot lead out of the folder.
#[derive(Clone, Debug)]
pub struct FileStore {
    folder: PathBuf,
    #[cfg(unix)]
    mode: Option<u32>,
}

impl FileStore {
    /// A store in `folder`.
    ///
    /// # Errors
    /// If that is not a folder. It is not made, since a volume that is not mounted would then go
    /// unnoticed, and bodies would be written where no consumer can see them.
    pub fn open(folder: impl AsRef<Path>) -> io::Result<Self> {
        let folder = folder.as_ref();
        let checked = check_folder(folder).and_then(|()| std::path::absolute(folder));
        Ok(Self {
            folder: checked.map_err(|error| in_folder(folder, &error))?,
            #[cfg(unix)]
            mode: None,
        })
    }

    /// Gives new files exactly this mode. By default it is `0o640`, less the umask, so that a consumer
    /// that runs as another user of the same group can read them.
    #[cfg(unix)]
    #[must_use]
    pub fn mode(mut self, mode: u32) -> Self {
        self.mode = Some(mode);
        self
    }

    /// Deletes the bodies that were written more than `older_than` ago, and logs a warning if there
    /// were any. It deletes only files that are named by a UUID, or end in `.partial`.
    ///
    /// **The store cannot know which bodies are still needed.** A dead letter, a parked or delayed
    /// message, a stream or a row of an outbox may name one. Choose an age that outlasts them all.
    ///
    /// If the future is dropped, the sweep still runs to its end.
    ///
    /// # Errors
    /// The first from the file system. A file that cannot be deleted does not keep the others.
    pub async fn sweep(&self, older_than: Duration) -> io::Result<Swept> {
        let (sweep, result) = self
            .with_files(move |store| {
                let mut sweep = Sweep::begin(older_than);
                let result = store.delete_old(&mut sweep);
                Ok((sweep, result))
            })
            .await?;
        result.map(|()| sweep.end()).map_err(|error| in_folder(&self.folder, &error))
    }

    async fn with_files<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let store = self.clone();
        on_a_thread(move || work(&store)).await.map_err(|error| in_folder(&self.folder, &error))
    }

    /// A reader sees the whole body or none, since it gets its name only once it is complete.
    fn write(&self, key: &ClaimKey, body: &[u8]) -> io::Result<()> {
        let partial = self.folder.join(format!("{key}{PARTIAL}"));
        let written = self.create(&partial).and_then(|mut file| {
            file.write_all(body)?;
            file.sync_all()?;
            drop(file);
            fs::rename(&partial, self.folder.join(key.as_str()))
        });
        if written.is_err() {
            // Each try has a new key, so a full disk would otherwise stay full of these.
            let _ = fs::remove_file(&partial);
        }
        written.and_then(|()| sync_folder(&self.folder))
    }

    #[cfg(unix)]
    fn create(&self, path: &Path) -> io::Result<File> {
        use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
        let mode = self.mode.unwrap_or(0o640);
        let file = File::options().write(true).create_new(true).mode(mode).open(path)?;
        // Only if it was asked for, since some network file systems refuse it.
        if self.mode.is_some() {
            file.set_permissions(fs::Permissions::from_mode(mode))?;
        }
        Ok(file)
    }

    #[cfg(not(unix))]
    fn create(&self, path: &Path) -> io::Result<File> {
        File::create_new(path)
    }

    fn read(&self, key: &ClaimKey, max_size: usize) -> io::Result<Stored> {
        let path = self.folder.join(key.as_str());
        let listed = match fs::symlink_metadata(&path) {
            // If the whole folder is gone, so is its volume, and that may come back.
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return check_folder(&self.folder).map(|()| Stored::Missing);
            }
            listed => listed?,
        };
        if !listed.is_file() {
            return Ok(Stored::Unusable("it is a link, a folder or a device".into()));
        }
        let size = listed.len();
        if size > max_size as u64 {
            return Ok(Stored::TooLarge);
        }
        let file = File::open(&path)?;
        if !is_same_file(&listed, &file.metadata()?) {
            return Err(io::Error::other("the file was replaced while it was opened"));
        }
        let mut body = Vec::with_capacity(size as usize);
        file.take((max_size as u64).saturating_add(1)).read_to_end(&mut body)?;
        Ok(if body.len() > max_size { Stored::TooLarge } else { Stored::Found(body.into()) })
    }

    fn delete_old(&self, sweep: &mut Sweep) -> io::Result<()> {
        let mut result = Ok(());
        for entry in fs::read_dir(&self.folder)? {
            match delete_if_old(&entry?, sweep) {
                // Another replica is sweeping too.
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                deleted => result = result.and(deleted),
            }
        }
        result
    }
}

impl ClaimStore for FileStore {
    async fn put(&self, key: &ClaimKey, body: Bytes) -> Result<(), BoxError> {
        let key = key.clone();
        Ok(self.with_files(move |store| store.write(&key, &body)).await?)
    }

    async fn get(&self, key: &ClaimKey, max_size: usize) -> Result<Stored, BoxError> {
        let key = key.clone();
        Ok(self.with_files(move |store| store.read(&key, max_size)).await?)
    }
}

fn delete_if_old(entry: &fs::DirEntry, sweep: &mut Sweep) -> io::Result<()> {
    let is_ours = |name: &str| Sweep::is_a_key(name) || name.ends_with(PARTIAL);
    if !entry.file_name().to_str().is_some_and(is_ours) {
        return Ok(());
    }
    // This does not follow a link.
    let metadata = entry.metadata()?;
    if metadata.is_file() && sweep.is_old(metadata.modified()?) {
        fs::remove_file(entry.path())?;
        sweep.count(metadata.len());
    }
    Ok(())
}

fn check_folder(folder: &Path) -> io::Result<()> {
    if fs::metadata(folder)?.is_dir() { Ok(()) } else { Err(ErrorKind::NotADirectory.into()) }
}

fn in_folder(folder: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("the claim check's folder {folder:?}: {error}"))
}

/// A file's name is part of its folder, and is lost in a crash unless that is synced too.
fn sync_folder(folder: &Path) -> io::Result<()> {
    // Elsewhere a folder cannot be opened as a file.
    if !cfg!(unix) {
        return Ok(());
    }
    match File::open(folder)?.sync_all() {
        // Some network file systems cannot sync a folder, and leave that to their server.
        Err(error) if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) => {
            Ok(())
        }
        synced => synced,
    }
}

#[cfg(unix)]
fn is_same_file(listed: &Metadata, opened: &Metadata) -> bool {
    use std::os::unix::fs::MetadataExt;
    (listed.dev(), listed.ino()) == (opened.dev(), opened.ino())
}

#[cfg(not(unix))]
fn is_same_file(listed: &Metadata, opened: &Metadata) -> bool {
    (listed.len(), listed.created().ok()) == (opened.len(), opened.created().ok())
}
