//! What was written against the first release, 0.1.0. Most of it passes by compiling.

mod api;
mod own_layer;
mod snippets;

mod examples {
    mod clicks;
    mod drill;
    mod exactly_once;
    mod service;
    mod webhooks;
}

#[tokio::test]
async fn the_orders_example_runs_on_the_memory_broker() {
    let mut command = tokio::process::Command::new(env!("CARGO_BIN_EXE_released_v1_orders"));
    let running = command.arg("memory://").kill_on_drop(true).output();
    // The example waits for each outcome, so a lost message would hang it.
    let limit = std::time::Duration::from_secs(120);
    let output = tokio::time::timeout(limit, running).await.expect("the example hangs").unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

    let printed = String::from_utf8_lossy(&output.stdout);
    for part in [
        "attempt 1: done, and acked",
        "attempt 1: failed; a short wait",
        "attempt 2: failed; it waits 1s on a rung",
        "attempt 3: done, and acked",
        "example.orders holds 2",
        "example.orders.dlq holds 1",
        "example.orders.parked holds 1",
    ] {
        assert!(printed.contains(part), "no {part:?} in\n{printed}");
    }
}
