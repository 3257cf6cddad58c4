//! The file store and the bucket store.

use std::{
    fs::{self, File},
    os::unix::fs::PermissionsExt,
    path::Path,
    time::{Duration, SystemTime},
};

use object_store::{ObjectStoreExt, local::LocalFileSystem, memory::InMemory};
use tower_rabbitmq::body::*;

use crate::{
    fixtures::*,
    support::{logs::with_warnings, secs},
};

const OLD: &str = "0b8c51de-3c0e-4a56-9d1b-6f2f1c7a9e01";
const NEW: &str = "5f0d7a42-91b3-4c8e-8a77-2d4e6b1c3f02";
const DAY: Duration = secs(24 * 3600);

fn named(key: &str) -> ClaimKey {
    key.parse().unwrap()
}

fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let mut names: Vec<_> =
        entries.map(|it| it.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

async fn keeps_the_contract(store: impl ClaimStore) {
    assert!(matches!(store.get(&named(OLD), 5).await.unwrap(), Stored::Missing));
    for (key, body) in [(named(OLD), "hello"), (named(NEW), "")] {
        store.put(&key, body.into()).await.unwrap();
        for limit in [5, usize::MAX] {
            assert!(
                matches!(store.get(&key, limit).await.unwrap(), Stored::Found(it) if it == body)
            );
        }
    }
    assert!(matches!(store.get(&named(OLD), 4).await.unwrap(), Stored::TooLarge));
}

#[tokio::test]
async fn each_store_keeps_the_contract() {
    let folder = tempfile::tempdir().unwrap();
    keeps_the_contract(FileStore::open(folder.path()).unwrap()).await;
    assert_eq!(names_in(folder.path()), [OLD, NEW]);

    keeps_the_contract(BucketStore::new(InMemory::new(), "")).await;
    let local = LocalFileSystem::new_with_prefix(folder.path()).unwrap();
    keeps_the_contract(BucketStore::new(local, "/shop/bodies/")).await;
    assert_eq!(fs::read(folder.path().join("shop/bodies").join(OLD)).unwrap(), b"hello");
}

#[tokio::test]
async fn a_bucket_refuses_a_huge_object_unread() {
    let folder = tempfile::tempdir().unwrap();
    File::create(folder.path().join(OLD)).unwrap().set_len(1 << 40).unwrap();
    let store = BucketStore::new(LocalFileSystem::new_with_prefix(folder.path()).unwrap(), "");
    assert!(matches!(store.get(&named(OLD), 1 << 20).await.unwrap(), Stored::TooLarge));
}

#[tokio::test]
async fn a_buckets_failure_is_not_a_missing_body() {
    let folder = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink("circle", folder.path().join("circle")).unwrap();
    let store =
        BucketStore::new(LocalFileSystem::new_with_prefix(folder.path()).unwrap(), "circle");
    assert!(store.get(&named(OLD), 5).await.is_err());
    assert!(store.put(&named(OLD), "hello".into()).await.is_err());
}

#[tokio::test]
async fn a_folder_that_is_gone_is_an_outage_and_is_never_made() {
    let outer = tempfile::tempdir().unwrap();
    let folder = outer.path().join("volume");
    assert_says(&FileStore::open(&folder).unwrap_err().to_string(), "volume");
    fs::write(outer.path().join("file"), "").unwrap();
    assert_says(
        &FileStore::open(outer.path().join("file")).unwrap_err().to_string(),
        "not a directory",
    );

    fs::create_dir(&folder).unwrap();
    let store = FileStore::open(&folder).unwrap();
    fs::remove_dir(&folder).unwrap();
    assert_says(&store.get(&named(OLD), 5).await.unwrap_err().to_string(), "volume");
    assert!(store.put(&named(OLD), "hello".into()).await.is_err());
    assert!(store.sweep(DAY).await.is_err());
    assert!(!folder.exists());
}

#[tokio::test]
async fn the_folder_itself_may_be_a_link() {
    let outer = tempfile::tempdir().unwrap();
    fs::create_dir(outer.path().join("real")).unwrap();
    std::os::unix::fs::symlink("real", outer.path().join("link")).unwrap();
    keeps_the_contract(FileStore::open(outer.path().join("link")).unwrap()).await;
}

#[tokio::test]
async fn a_failed_write_leaves_nothing_behind() {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join(OLD)).unwrap();
    let store = FileStore::open(folder.path()).unwrap();
    assert!(store.put(&named(OLD), "hello".into()).await.is_err());
    assert_eq!(names_in(folder.path()), [OLD]);
}

#[tokio::test]
async fn a_file_is_for_its_group_unless_a_mode_is_set() {
    let folder = tempfile::tempdir().unwrap();
    let mode_of =
        |name| fs::metadata(folder.path().join(name)).unwrap().permissions().mode() & 0o777;
    let store = FileStore::open(folder.path()).unwrap();
    store.put(&named(OLD), "hello".into()).await.unwrap();
    fs::write(folder.path().join("shows-the-umask"), "").unwrap();
    assert_eq!(mode_of(OLD), 0o640 & mode_of("shows-the-umask"));

    store.mode(0o666).put(&named(NEW), "hello".into()).await.unwrap();
    assert_eq!(mode_of(NEW), 0o666);
}

/// One new body, and beside it old files: a body, and two that are none.
fn aged_folder() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("sub")).unwrap();
    fs::write(folder.path().join(NEW), "new").unwrap();
    for name in [OLD, "notes.txt", &format!("sub/{OLD}")] {
        write_old(&folder.path().join(name));
    }
    folder
}

fn write_old(path: &Path) {
    fs::write(path, "hello").unwrap();
    let file = File::options().write(true).open(path).unwrap();
    file.set_modified(SystemTime::now() - 2 * DAY).unwrap();
}

fn assert_swept(folder: &Path, warnings: &str) {
    assert_eq!(names_in(folder), [NEW, "notes.txt", "sub"]);
    assert_eq!(names_in(&folder.join("sub")), [OLD]);
    assert_says(warnings, "a dead letter, a parked message or a delayed one");
}

#[tokio::test]
async fn a_sweep_of_a_folder_takes_only_old_bodies_and_warns() {
    let folder = aged_folder();
    write_old(&folder.path().join("tmp81x.partial"));
    let store = FileStore::open(folder.path()).unwrap();
    for age in [3 * DAY, Duration::MAX] {
        let (swept, warnings) = with_warnings(store.sweep(age)).await;
        assert_eq!((swept.unwrap().bodies, &*warnings), (0, ""));
    }
    let (swept, warnings) = with_warnings(store.sweep(DAY)).await;
    assert_eq!(swept.map(|it| (it.bodies, it.bytes)).unwrap(), (2, 10));
    assert_swept(folder.path(), &warnings);
}

#[tokio::test]
async fn a_sweep_of_a_bucket_takes_only_old_bodies_and_warns() {
    let folder = aged_folder();
    let store = BucketStore::new(LocalFileSystem::new_with_prefix(folder.path()).unwrap(), "");
    let (swept, warnings) = with_warnings(store.sweep(DAY)).await;
    assert_eq!(swept.map(|it| (it.bodies, it.bytes)).unwrap(), (1, 5));
    assert_swept(folder.path(), &warnings);
}

#[tokio::test]
async fn a_sweep_of_a_bucket_stays_under_its_prefix() {
    let bucket = std::sync::Arc::new(InMemory::new());
    let others = [OLD.to_owned(), format!("bodies-2/{OLD}")];
    for path in &others {
        bucket.put(&path.as_str().into(), "other".into()).await.unwrap();
    }
    let store = BucketStore::new(bucket.clone(), "bodies");
    store.put(&named(OLD), "hello".into()).await.unwrap();
    assert_eq!(store.sweep(Duration::ZERO).await.unwrap().bodies, 1);
    for path in &others {
        bucket.head(&path.as_str().into()).await.unwrap();
    }
}
