//! Imports point one way, down the table in `docs/architecture.md`, and make no circles.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

/// A module may name itself and those in later rows.
const ROWS: &[&[&str]] = &[
    &["inspect", "simulation"],
    &["settings", "prelude", "control", "memory", "stream", "manual"],
    &["saga", "asyncapi"],
    &["worker"],
    &["supervisor", "health", "replay", "reply"],
    &["delay"],
    &["consumer"],
    &["publisher"],
    &["broker"],
    &["outbound"],
    &["link"],
    &["transport"],
    &["topology", "telemetry", "credentials"],
    &["wire"],
    &["backoff", "duration", "secret", "watched"],
];

fn row_of(module: &str) -> Option<usize> {
    ROWS.iter().position(|row| row.contains(&module))
}

fn without_comments(source: &str) -> String {
    let code: Vec<_> = source.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
    code.join("\n")
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

/// Each path that follows `prefix`, outside comments. A group in braces counts as its members.
fn paths_after(prefix: &str, source: &str) -> Vec<String> {
    let mut paths = Vec::new();
    for rest in without_comments(source).split(prefix).skip(1) {
        let Some(group) = rest.strip_prefix('{') else {
            paths.extend(rest.split(';').next().map(str::to_owned));
            continue;
        };
        let (mut depth, mut start) = (0, 0);
        for (at, character) in group.char_indices() {
            if depth == 0 && matches!(character, ',' | '}') {
                paths.push(group[start..at].to_owned());
                start = at + 1;
            }
            depth += i32::from(character == '{') - i32::from(character == '}');
            if depth < 0 {
                break;
            }
        }
    }
    paths
}

fn names_after(prefix: &str, source: &str) -> Vec<String> {
    paths_after(prefix, source)
        .iter()
        .filter_map(|path| Some(words(path).next()?.to_owned()))
        .collect()
}

/// What each module of a folder imports of the others. `path` is how the crate names that folder.
fn imports_within(folder: &str, path: &str) -> BTreeMap<String, BTreeSet<String>> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join(folder);
    let stem = |path: &Path| path.file_stem().unwrap().to_str().unwrap().to_owned();
    let (roots, modules): (Vec<_>, Vec<_>) = fs::read_dir(&folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .partition(|path| ["lib", "mod"].contains(&&*stem(path)));

    // A name that the folder's root exports again belongs to the module that it comes from.
    let mut homes = BTreeMap::new();
    for export in paths_after("self::", &fs::read_to_string(&roots[0]).unwrap()) {
        let names: Vec<_> = words(&export).map(str::to_owned).collect();
        homes.extend(names.iter().map(|name| (name.clone(), names[0].clone())));
    }
    homes.extend(modules.iter().map(|module| (stem(module), stem(module))));

    let imports_of = |module: &PathBuf| {
        let mut names = Vec::new();
        for file in files(module.clone()) {
            let source = fs::read_to_string(&file).unwrap();
            let depth = file.strip_prefix(&folder).unwrap().iter().count();
            names.extend(names_after(path, &source));
            names.extend(names_after(
                &"super::".repeat(depth - usize::from(stem(&file) == "mod")),
                &source,
            ));
        }
        let mut imported: BTreeSet<_> =
            names.iter().filter_map(|name| homes.get(name)).cloned().collect();
        imported.remove(&stem(module));
        (stem(module), imported)
    };
    modules.iter().map(imports_of).collect()
}

/// What is left when the modules that import nothing are taken away, again and again.
fn in_or_above_a_circle(
    mut imports: BTreeMap<String, BTreeSet<String>>,
) -> BTreeMap<String, BTreeSet<String>> {
    while let Some(leaf) =
        imports.iter().find(|(_, it)| it.is_empty()).map(|(name, _)| name.clone())
    {
        imports.remove(&leaf);
        imports.values_mut().for_each(|imported| _ = imported.remove(&leaf));
    }
    imports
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
            let named = names_after("crate::", &fs::read_to_string(&file).unwrap());
            let wrong = named.iter().filter(|name| **name != module && row_of(name) <= Some(row));
            upward.extend(wrong.map(|name| format!("{} names crate::{name}", file.display())));
        }
    }
    assert!(upward.is_empty(), "{upward:#?}");
}

#[test]
fn every_form_of_import_is_seen() {
    let source = "use crate::{\n a::{x, y},\n b,\n};\n// crate::no\nuse crate::c::{z};\nfn f() { crate::D::new() }";
    assert_eq!(names_after("crate::", source), ["a", "b", "c", "D"]);
}

#[test]
fn the_layers_the_reader_and_the_simulation_have_no_circles() {
    for (folder, path) in [
        ("layers/src", "crate::"),
        ("src/consumer/stream", "consumer::stream::"),
        ("src/simulation", "crate::simulation::"),
    ] {
        let left = in_or_above_a_circle(imports_within(folder, path));
        assert!(left.is_empty(), "{folder}: {left:?}");
    }
}

#[test]
fn a_circle_is_seen_also_through_a_name_of_the_root() {
    let mut imports = imports_within("layers/src", "crate::");
    assert!(imports["outcome"].contains("message"), "it names `crate::Message`");
    imports.get_mut("message").unwrap().insert("outcome".into());
    assert!(in_or_above_a_circle(imports).contains_key("message"));
}
