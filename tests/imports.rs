//! Imports point one way, down the table in `docs/architecture.md`.

use std::{
    fs,
    path::{Path, PathBuf},
};

/// A module may name itself and those in later rows.
const ROWS: &[&[&str]] = &[
    &["doctor", "simulation"],
    &["settings", "prelude", "control", "memory", "stream", "guide"],
    &["worker"],
    &["supervisor", "health", "replay", "reply", "delay"],
    &["consumer"],
    &["publisher"],
    &["broker"],
    &["outbound"],
    &["link"],
    &["transport"],
    &["topology", "telemetry", "credentials"],
    &["wire"],
    &["backoff", "duration", "secret", "watched", "hand_over"],
];

fn row_of(module: &str) -> Option<usize> {
    ROWS.iter().position(|row| row.contains(&module))
}

/// The first name of each path that follows a `crate::`, outside comments.
fn named_modules(source: &str) -> Vec<String> {
    let code: Vec<_> = source.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
    let first_name = |path: &str| {
        path.trim_start()
            .split(|c: char| !c.is_alphanumeric() && c != '_')
            .next()
            .unwrap()
            .to_owned()
    };
    let mut names = Vec::new();
    for path in code.join("\n").split("crate::").skip(1) {
        let mut depth = 0;
        names.push(first_name(path));
        for (at, character) in path.char_indices() {
            depth += i32::from(character == '{') - i32::from(character == '}');
            match (depth, character) {
                (0, _) => break,
                (1, '{' | ',') => names.push(first_name(&path[at + 1..])),
                _ => {}
            }
        }
    }
    names.retain(|name| !name.is_empty());
    names
}

fn files(path: PathBuf) -> Vec<PathBuf> {
    match fs::read_dir(&path) {
        Ok(entries) => entries.flat_map(|entry| files(entry.unwrap().path())).collect(),
        Err(_) => vec![path],
    }
}

#[test]
fn a_module_imports_only_from_those_below_it() {
    let mut upward = Vec::new();
    for entry in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("src")).unwrap() {
        let path = entry.unwrap().path();
        let module = path.file_stem().unwrap().to_str().unwrap().to_owned();
        if ["bin", "lib"].contains(&module.as_str()) {
            continue;
        }
        let row = row_of(&module).unwrap_or_else(|| panic!("give {module} a row"));
        for file in files(path) {
            // A name from the crate's root has no row, since it would hide where it comes from.
            let named = named_modules(&fs::read_to_string(&file).unwrap());
            let wrong = named.iter().filter(|name| **name != module && row_of(name) <= Some(row));
            upward.extend(wrong.map(|name| format!("{} names crate::{name}", file.display())));
        }
    }
    assert!(upward.is_empty(), "{upward:#?}");
}

#[test]
fn every_form_of_import_is_seen() {
    let source = "use crate::{\n a::{x, y},\n b,\n};\n// crate::no\nuse crate::c::{z};\nfn f() { crate::D::new() }";
    assert_eq!(named_modules(source), ["a", "b", "c", "D"]);
}
