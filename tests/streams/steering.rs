//! A reader's handle.

use tower_rabbitmq::{control::ConsumerState, stream::*};

use crate::*;

on_both!(
    a_paused_reader_keeps_its_place_and_its_lease,
    a_handle_widens_the_window,
    a_handle_stops_one_reader_and_its_place_is_saved,
);

async fn a_paused_reader_keeps_its_place_and_its_lease(world: &World) {
    let (broker, store) = (with_stream(world).await, MemoryCheckpoints::new());
    world.send_numbers("s", 4).await;
    let reader = from_first(&broker).checkpoint("r", store.clone());
    let (handle, (service, mut calls)) = (reader.handle(), scripted());
    let running = read(&broker, reader, service);
    let first = expect(&mut calls, 0).await;
    eventually("it shows as running", async || handle.status().running == 1).await;
    assert_eq!(handle.status().state, ConsumerState::Consuming);

    let other = with_stream(world).await;
    let (service, mut other_calls) = scripted();
    let standing_by = read(&other, from_first(&other).checkpoint("r", store), service);
    other.subscribed().await.unwrap();

    handle.pause();
    first.ack();
    eventually("the handler has ended", async || handle.status().running == 0).await;
    assert_eq!(handle.status().state, ConsumerState::Paused);
    assert_quiet(world, &mut calls).await;
    other_calls.assert_none();

    handle.resume();
    ack_all(&mut calls, 1..4).await;
    standing_by.stop().await;
    running.stop().await;
    calls.assert_none();
}

async fn a_handle_widens_the_window(world: &World) {
    let broker = with_stream(world).await;
    world.send_numbers("s", 5).await;
    let reader = from_first(&broker);
    let (handle, (service, mut calls)) = (reader.handle(), scripted());
    let running = read(&broker, reader, service);
    let mut begun = calls.take(1).await;
    assert_quiet(world, &mut calls).await;

    handle.set_prefetch(3).unwrap();
    begun.extend(calls.take(2).await);
    assert_quiet(world, &mut calls).await;
    let mut offsets: Vec<_> = begun.into_iter().map(|call| offset(&call.ack())).collect();
    offsets.extend(calls.take(2).await.into_iter().map(|call| offset(&call.ack())));
    offsets.sort_unstable();
    assert_eq!(offsets, [0, 1, 2, 3, 4]);
    running.stop().await;
}

async fn a_handle_stops_one_reader_and_its_place_is_saved(world: &World) {
    let (broker, store) = (with_stream(world).await, MemoryCheckpoints::new());
    world.send_numbers("s", 2).await;
    let reader = from_first(&broker).checkpoint("r", store.clone());
    let (handle, (service, mut calls)) = (reader.handle(), scripted());
    let _stopped = read(&broker, reader, service);
    ack_all(&mut calls, 0..2).await;
    assert!(!handle.stop().await.unwrap().in_doubt());
    assert!(!broker.shutdown().is_draining());

    append(world, "later").await;
    let (service, mut calls) = scripted();
    let running = read(&broker, from_first(&broker).checkpoint("r", store), service);
    expect(&mut calls, 2).await.ack();
    running.stop().await;
}
