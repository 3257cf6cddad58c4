//! Copies the manual for rustdoc. Its links lead to files, which rustdoc does not have, so here they are
//! made to lead to the modules that show those pages.

use std::{
    env, fs, io,
    path::{Component, Path, PathBuf},
};

const MODULES: [(&str, &str); 2] = [("docs/guide", "guide"), ("docs", "reference")];

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=docs");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));
    for (folder, _) in MODULES {
        for entry in fs::read_dir(folder)? {
            let page = entry?.path();
            if let Some((module, name)) = module_of(&page) {
                let text = relinked(&fs::read_to_string(&page)?, Path::new(folder));
                fs::write(out.join(format!("{module}.{name}.md")), text)?;
            }
        }
    }
    Ok(())
}

fn module_of(page: &Path) -> Option<(&'static str, String)> {
    let (_, module) =
        MODULES.iter().find(|(folder, _)| page.parent() == Some(Path::new(folder)))?;
    let name = page.file_name()?.to_str()?.strip_suffix(".md")?;
    Some((module, name.replace('-', "_")))
}

/// docs.rs shows a file only within a page of its own, so an image becomes a link too.
fn relinked(text: &str, folder: &Path) -> String {
    let text = text.replace("\n![", "\n[");
    let mut parts = text.split("](");
    let start = parts.next().unwrap_or_default().to_owned();
    parts.fold(start, |all, part| {
        let (file, rest) = part.split_at(part.find(['#', ')']).unwrap_or(0));
        all + "](" + &target_of(file, folder) + rest
    })
}

fn target_of(file: &str, folder: &Path) -> String {
    if file.is_empty() || file.contains("://") {
        return file.to_owned();
    }
    let mut path = folder.to_owned();
    for part in Path::new(file).components() {
        match part {
            Component::ParentDir => _ = path.pop(),
            part => path.push(part),
        }
    }
    match module_of(&path) {
        Some((module, name)) => format!("crate::{module}::{name}"),
        None => format!("https://docs.rs/crate/tower-rabbitmq/latest/source/{}", path.display()),
    }
}
