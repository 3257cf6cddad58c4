//! The five layers on the ack path, with no broker: allocations, copies and instructions.

use std::{alloc::System, process::ExitCode, time::Duration};

use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};
use tower::{ServiceBuilder, ServiceExt};
use tower_rabbitmq::*;

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const MESSAGES: usize = 20_000;

/// Returns how many allocations the calls made.
async fn call(
    mut stack: impl Stack<Response = Outcome, Error = BoxError>,
    message: &Message,
    times: usize,
) -> usize {
    let region = Region::new(ALLOCATOR);
    for _ in 0..times {
        assert_eq!(
            stack.ready().await.unwrap().call(message.clone()).await.unwrap().verdict(),
            Verdict::Ack
        );
    }
    region.change().allocations + region.change().reallocations
}

async fn allocations(with_layers: bool, times: usize) -> usize {
    let message = Message::builder().body(vec![0; 256]).build();
    let original = message.body().as_ptr() as usize;
    let bare = handler(move |body: Bytes| async move {
        assert_eq!(body.as_ptr() as usize, original, "the body was copied")
    });
    // The first clone of a body allocates its reference count.
    call(bare.clone(), &message, 1).await;
    let layers = ServiceBuilder::new()
        .layer(DeadLetterLayer::new())
        .layer(ParkLayer::new())
        .layer(RetryRungLayer::new(RetryPolicy::exponential(6, Duration::from_secs(10))))
        .concurrency_limit(4)
        .layer(DrainGuardLayer::new());
    if with_layers {
        call(layers.service(bare), &message, times).await
    } else {
        call(bare, &message, times).await
    }
}

fn instructions(mode: &str) -> Result<i64, BoxError> {
    let mut valgrind = std::process::Command::new("valgrind");
    valgrind
        .args(["--tool=callgrind", "--callgrind-out-file=/dev/null"])
        .arg(std::env::current_exe()?)
        .arg(mode);
    let log =
        String::from_utf8(valgrind.output().map_err(|error| format!("valgrind: {error}"))?.stderr)?;
    Ok(log
        .lines()
        .find_map(|line| line.split_once("Collected : "))
        .ok_or("valgrind gave no count")?
        .1
        .parse()?)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    if let Some(mode) = std::env::args().nth(1) {
        allocations(mode == "layers", MESSAGES).await;
        return ExitCode::SUCCESS;
    }
    let allocations = allocations(true, MESSAGES).await;
    let instructions = instructions("layers")
        .and_then(|with| Ok((with - instructions("bare")?) / MESSAGES as i64));
    let instructions = instructions.map_or_else(
        |why| format!("instructions not counted ({why})"),
        |count| format!("{count} instructions a message"),
    );
    let verdict = if allocations == 0 { "met" } else { "**missed**" };
    println!(
        "The five layers on the ack path: {allocations} allocations in {MESSAGES} messages, no copy of the body ({verdict}); {instructions}."
    );
    ExitCode::from(u8::from(allocations > 0))
}
