//! Each link between the pages leads to a file, and to a heading if it names one.

use std::{
    fs,
    path::{Path, PathBuf},
};

fn pages() -> Vec<PathBuf> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let files = ["", "docs", "docs/guide"].map(|folder| fs::read_dir(root.join(folder)).unwrap());
    let paths = files.into_iter().flatten().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|it| it == "md")).collect()
}

/// As GitHub makes it of a heading.
fn anchor(heading: &str) -> String {
    let words = heading.trim_start_matches('#').trim().to_lowercase();
    words.replace(|it: char| !it.is_alphanumeric() && !" -_".contains(it), "").replace(' ', "-")
}

fn leads_somewhere(page: &Path, link: &str) -> bool {
    let (file, heading) = link.split_once('#').unwrap_or((link, ""));
    let target = if file.is_empty() { page.to_owned() } else { page.with_file_name(file) };
    let Ok(bytes) = fs::read(target) else { return false };
    let text = String::from_utf8_lossy(&bytes);
    heading.is_empty() || text.lines().any(|line| line.starts_with('#') && anchor(line) == heading)
}

#[test]
fn no_link_is_broken() {
    let mut links = Vec::new();
    for page in pages() {
        let text = fs::read_to_string(&page).unwrap();
        let targets = text.split("](").skip(1).map(|rest| rest.split_once(')').unwrap().0);
        let local = targets.filter(|target| !target.contains("://"));
        links.extend(local.map(|target| (page.clone(), target.to_owned())));
    }
    assert!(!links.is_empty());
    links.retain(|(page, link)| !leads_somewhere(page, link));
    assert_eq!(links, []);
}
