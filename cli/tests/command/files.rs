//! Exports as people move and save them, and shell completions.

use std::io::Write;

use tower_rabbitmq::*;

use crate::{
    changed, command, expect, finish,
    foreign::reject_one,
    run,
    support::{process::Process, *},
    with_headers,
};

on_rabbitmq!(
    what_is_imported_into_another_queue_replays_to_that_queue,
    an_import_reads_a_pipe_and_still_checks_every_line_first,
    another_encoding_is_named,
    only_its_owner_can_read_an_export,
);

const FIXTURE: &str = include_str!("../../../tests/fixtures/v1/export.jsonl");

async fn run_with_input(world: &World, args: &str, text: &str) -> (i32, String) {
    let (input, mut pipe) = std::io::pipe().unwrap();
    pipe.write_all(text.as_bytes()).unwrap();
    drop(pipe);
    finish(Process::with_input(&mut command(world, args), input)).await
}

async fn what_is_imported_into_another_queue_replays_to_that_queue(world: &World) {
    world.with(Topology::new().work_queue("q", &once()).work_queue("b", &once())).await;
    expect(world, "import q ../tests/fixtures/v1/export.jsonl", 0, &[]).await;
    let moved_back = [("x-acemq-error", "long ago"), ("tower-rabbitmq-failed-on", "q")];
    for headers in [&[][..], &moved_back] {
        world.send([with_headers("q", "by the broker", headers)]).await;
        reject_one(world, "q").await;
    }
    world.wait_for_depth("q.dlq", 4).await;

    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("saved.jsonl");
    expect(world, &format!("export q -o {}", file.display()), 0, &[]).await;
    expect(world, &format!("import b {}", file.display()), 0, &[]).await;
    expect(world, "replay b --dry-run --reason rejected", 0, &["would replay 2 of 4"]).await;
    assert_eq!(run(world, "replay b --dead --parked").await, changed(world, "replayed 5 of 5"));
    assert_eq!((world.depth("b").await, world.depth("q").await), (5, 0));
}

async fn an_import_reads_a_pipe_and_still_checks_every_line_first(world: &World) {
    world.with_queue(&once()).await;
    for args in ["import q /dev/stdin", "import q -"] {
        assert_eq!(run_with_input(world, args, FIXTURE).await, changed(world, "imported 3 of 3"));
        let (code, output) = run_with_input(world, args, &format!("{FIXTURE}{{")).await;
        assert!(code == 2 && output.contains("line 4"), "{output}");
    }
    assert_eq!(world.depth("q.dlq").await, 4);
    expect(world, "export q --parked -o -", 0, &[r#""state":"parked""#]).await;
}

async fn another_encoding_is_named(world: &World) {
    world.with_queue(&once()).await;
    let marked = format!("\u{feff}{FIXTURE}");
    let file = tempfile::NamedTempFile::new().unwrap();
    for (bytes, encoding) in [
        (marked.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>(), "UTF-16"),
        (marked.encode_utf16().flat_map(u16::to_be_bytes).collect(), "UTF-16"),
        (FIXTURE.encode_utf16().flat_map(u16::to_le_bytes).collect(), "UTF-16"),
        (marked.chars().flat_map(|it| u32::from(it).to_le_bytes()).collect(), "UTF-32"),
        (b"\x1f\x8b\x08\0".to_vec(), "gzip"),
    ] {
        std::fs::write(&file, bytes).unwrap();
        expect(world, &format!("import q {}", file.path().display()), 2, &[encoding]).await;
    }
    assert_eq!(world.depth("q.dlq").await, 0);
}

#[test]
fn bash_completes_a_flag_with_no_broker_or_valid_settings() {
    let script = r#"
        source <("$0" completions bash)
        COMP_WORDS=(tower-rabbitmq replay --dry) COMP_CWORD=2
        $(complete -p tower-rabbitmq | sed 's/.*-F \([^ ]*\).*/\1/') tower-rabbitmq --dry replay
        echo "${COMPREPLY[@]}""#;
    let output = std::process::Command::new("bash")
        .args(["-c", script, env!("CARGO_BIN_EXE_tower-rabbitmq")])
        .env("ACEMQ_URL", "not a URL")
        .output()
        .unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout), "--dry-run\n", "{output:?}");
}

async fn only_its_owner_can_read_an_export(world: &World) {
    use std::os::unix::fs::PermissionsExt;
    world.with_queue(&once()).await;
    world.send_numbers("q.dlq", 1).await;
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("export.jsonl");
    expect(world, &format!("export q -o {}", path.display()), 0, &["exported 1"]).await;
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
}
