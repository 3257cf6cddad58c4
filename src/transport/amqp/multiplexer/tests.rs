//! The multiplexer against a scripted broker, for the orders of events that a real one seldom shows.

use std::time::Duration;

use futures_util::FutureExt;
use proptest::prelude::*;
use tower_rabbitmq_layers::{
    Properties,
    PublishErrorKind::{self, *},
};

use super::*;
use crate::{
    transport::{
        Acknowledgement, ChannelEvent, Confirm, Outstanding, Target, Traffic,
        amqp::{protocol::*, read},
    },
    wire::Content,
};

const TIMEOUT: Duration = Duration::from_secs(30);

struct Uncounted(Target);

impl Outstanding for Uncounted {
    fn target(&self) -> Target {
        self.0
    }

    fn answered(self: Box<Self>) {}
}

struct Script(Multiplexer);

impl Script {
    fn new(channel_max: u16) -> Self {
        let mut multiplexer = Multiplexer::default();
        multiplexer.tune(Tuning { channel_max, frame_size: 8192 });
        Self(multiplexer)
    }

    /// Channel 1 is open, and has had its publish number 1 confirmed.
    fn publishing(first: Content) -> Self {
        let mut script = Self::new(16);
        script.publish(first);
        script.serve();
        script.confirm(1, true, true);
        script
    }

    fn publish(&mut self, content: Content) -> Confirm {
        let target = Box::new(Uncounted(Target::of(&content, Traffic::User)));
        let (request, confirm) =
            PublishRequest::new(content.into(), true, Instant::now() + TIMEOUT, target);
        self.0.publish(request);
        confirm
    }

    /// The methods written since the last call. Round trips and confirm mode are granted.
    fn serve(&mut self) -> Vec<(u16, MethodId)> {
        let mut written = Vec::new();
        loop {
            let mut frames = BytesMut::new();
            self.0.take_frames(&mut frames, Instant::now());
            if frames.is_empty() {
                return written;
            }
            while let Some(length) = frame_length(&frames) {
                let frame = frames.split_to(length);
                let number = |at: usize| u16::from_be_bytes([frame[at], frame[at + 1]]);
                if frame[0] != METHOD {
                    continue;
                }
                let (channel, id) = (number(1), MethodId(number(7), number(9)));
                written.push((channel, id));
                match id {
                    CONFIRM_SELECT => self.0.on_method(channel, Method::Other(CONFIRM_SELECT_OK)),
                    BASIC_QOS => self.0.on_method(channel, Method::Other(BASIC_QOS_OK)),
                    _ => {}
                }
            }
        }
    }

    fn publishes_written(&mut self) -> usize {
        self.serve().iter().filter(|(_, id)| *id == BASIC_PUBLISH).count()
    }

    fn confirm(&mut self, tag: u64, multiple: bool, is_ack: bool) {
        self.0.on_method(1, Method::Confirm(read::Confirm { tag, multiple, is_ack }));
    }

    fn send(&mut self, reason: Reason, content: Content) {
        self.0.on_message(1, Arrived { reason, content: Box::new(content), defect: None });
    }

    fn close(&mut self, code: u16, text: &str) {
        let close = Close { code, text: text.into(), refused: BASIC_PUBLISH };
        self.0.on_method(1, Method::ChannelClose(close));
    }

    fn open_consumer(&mut self) -> Opened {
        let opening = self.0.open_consumer().unwrap();
        self.serve();
        opening.now_or_never().unwrap().unwrap()
    }
}

fn sized(size: usize) -> Content {
    Content::to_queue("q", Properties::default(), vec![0; size].into())
}

fn with_header(name: &str, value: i32) -> Content {
    let mut content = sized(1);
    content.properties.headers.insert(name, value);
    content
}

async fn failures(confirms: impl IntoIterator<Item = Confirm>) -> Vec<Option<PublishErrorKind>> {
    let results = futures_util::future::join_all(confirms.into_iter().map(Confirm::wait)).await;
    results.into_iter().map(|result| result.err().map(|error| error.kind())).collect()
}

proptest! {
    #[test]
    fn confirms_count_in_any_order_and_each_return_goes_to_its_own_publish(
        is_returned in any::<[bool; 12]>(),
        confirms in prop::collection::vec((0..12usize, prop::bool::weighted(0.2), any::<bool>()), 0..16),
    ) {
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        runtime.unwrap().block_on(async {
            let mut script = Script::publishing(sized(1));
            // The first has only some of the headers of the others.
            let message = |n: usize| if n == 0 { sized(1) } else { with_header("n", n as i32) };
            let sent: Vec<_> = (0..12).map(|n| script.publish(message(n))).collect();
            script.serve();

            let mut expected = is_returned.map(|it| it.then_some(Some(Unroutable)));
            for n in (0..12).filter(|&n| is_returned[n]) {
                let mut returned = message(n);
                returned.properties.headers.insert("x-routed-by", "the broker");
                script.send(Reason::Returned, returned);
            }
            for (n, multiple, is_ack) in confirms {
                script.confirm(n as u64 + 2, multiple, is_ack);
                for result in &mut expected[if multiple { 0 } else { n }..=n] {
                    result.get_or_insert((!is_ack).then_some(Nacked));
                }
            }
            script.0.end(Error::connection("cut"));
            assert_eq!(failures(sent).await, expected.map(|it| it.unwrap_or(Some(Unknown))));
        });
    }
}

#[tokio::test(start_paused = true)]
async fn after_a_return_that_fits_no_publish_no_ack_is_believed() {
    let mut script = Script::publishing(sized(1));
    let sent = script.publish(sized(1));
    script.serve();
    script.send(Reason::Returned, sized(2));
    script.confirm(2, false, true);
    assert_eq!(failures([sent]).await, [Some(Unknown)]);
    assert_eq!(script.serve(), [(1, CHANNEL_CLOSE)]);
}

#[tokio::test(start_paused = true)]
async fn what_followed_an_oversized_publish_is_sent_again_and_the_limit_is_learnt() {
    for wording in ["configured max size", "max size"] {
        let mut script = Script::publishing(sized(10_000));
        let sent = [1, 10_500, 2, 11_000, 3].map(|size| script.publish(sized(size)));
        assert_eq!(script.publishes_written(), 5);

        let text =
            format!("PRECONDITION_FAILED - message size 10500 is larger than {wording} 10100");
        script.close(PRECONDITION_FAILED, &text);
        let later = script.publish(sized(10_101));
        assert_eq!(script.publishes_written(), 2);
        let both = read::Confirm { tag: 2, multiple: true, is_ack: true };
        script.0.on_method(2, Method::Confirm(both));
        assert_eq!(
            failures(sent).await,
            [Some(Unknown), Some(TooLarge), None, Some(TooLarge), None]
        );
        assert_eq!(failures([later]).await, [Some(TooLarge)]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_close_that_any_of_several_publishes_may_have_caused_blames_none() {
    let mut script = Script::publishing(sized(1));
    let sent = [1, 2].map(|size| script.publish(sized(size)));
    script.serve();
    script.close(NOT_FOUND, "NOT_FOUND - no exchange");
    assert_eq!(failures(sent).await, [Some(Unknown); 2]);
    assert_eq!(script.serve(), [(1, CHANNEL_CLOSE_OK)]);
}

#[tokio::test(start_paused = true)]
async fn what_was_not_written_by_its_deadline_never_is() {
    let mut script = Script::publishing(sized(1));
    script.0.set_blocked(true);
    let awaited = script.publish(sized(1));
    drop(script.publish(sized(1)));
    assert_eq!(script.publishes_written(), 0);
    assert_eq!(failures([awaited]).await, [Some(NotSent)]);
    script.0.set_blocked(false);
    assert_eq!(script.publishes_written(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_lone_target_earns_a_wide_window_and_one_of_several_keeps_the_safe_one() {
    for (is_alone, windows) in [(true, [200, 400, 800, 1600]), (false, [200; 4])] {
        let mut script = Script::publishing(sized(1));
        for _ in 0..4000 {
            script.publish(sized(1));
        }
        if !is_alone {
            script.publish(Content::to_queue("other", Properties::default(), "".into()));
        }
        for window in windows {
            let on_first = script.serve().into_iter().filter(|it| *it == (1, BASIC_PUBLISH));
            assert_eq!(on_first.count(), window);
            script.confirm(0, true, true);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_gap_in_the_delivery_tags_closes_the_channel_before_an_ack_can_cover_it() {
    let mut script = Script::new(16);
    let Opened { key, mut events } = script.open_consumer();
    for tag in [1, 3, 4] {
        script.send(Reason::Delivered { tag, redelivered: false }, sized(1));
    }
    assert!(matches!(events.try_recv(), Ok(ChannelEvent::Delivery(RawDelivery { tag: 1, .. }))));
    assert!(matches!(events.try_recv(), Ok(ChannelEvent::Lost(_))));
    assert!(events.try_recv().is_err());
    script
        .0
        .settle(key, SettleFrame { tag: 1, multiple: true, acknowledgement: Acknowledgement::Ack });
    assert_eq!(script.serve(), [(1, CHANNEL_CLOSE)]);
}

#[tokio::test(start_paused = true)]
async fn no_subscription_is_cancelled_before_the_broker_has_granted_it() {
    let mut script = Script::new(16);
    let Opened { key, mut events } = script.open_consumer();
    script.0.consume(key, "q", 1, &Terms::default());
    script.0.consume(key, "q", 2, &Terms::default());
    script.0.cancel(key);
    assert_eq!(script.serve(), [(1, BASIC_QOS), (1, BASIC_CONSUME)].repeat(2));

    for _subscription in 0..2 {
        script.0.on_method(1, Method::Other(BASIC_CONSUME_OK));
        assert_eq!(script.serve(), [(1, BASIC_CANCEL)]);
        script.0.on_method(1, Method::Other(BASIC_CANCEL_OK));
        assert!(matches!(events.try_recv(), Ok(ChannelEvent::Subscribed)));
    }
    assert!(matches!(events.try_recv(), Ok(ChannelEvent::Cancelled)));
}

#[tokio::test(start_paused = true)]
async fn a_late_ack_or_close_does_not_reach_the_next_owner_of_the_id() {
    let mut script = Script::new(1);
    let first = script.open_consumer();
    script.close(PRECONDITION_FAILED, "timed out");
    let _second = script.open_consumer();
    script.0.settle(
        first.key,
        SettleFrame { tag: 1, multiple: true, acknowledgement: Acknowledgement::Ack },
    );
    script.0.close_consumer(first.key, None);
    assert_eq!(script.serve(), []);
}

#[tokio::test(start_paused = true)]
async fn when_closes_cross_the_id_waits_for_the_brokers_answer() {
    let mut script = Script::new(1);
    let first = script.open_consumer();
    script.0.close_consumer(first.key, None);
    script.close(PRECONDITION_FAILED, "timed out");
    let _opening = script.0.open_consumer();
    assert_eq!(script.serve(), [(1, CHANNEL_CLOSE), (1, CHANNEL_CLOSE_OK)]);
    script.0.on_method(1, Method::Other(CHANNEL_CLOSE_OK));
    assert_eq!(script.serve(), [(1, CHANNEL_OPEN)]);
}

#[tokio::test(start_paused = true)]
async fn a_consumer_past_the_channel_limit_is_told_why() {
    let mut script = Script::new(2);
    let _first = script.open_consumer();
    let Err(refusal) = script.0.open_consumer() else { panic!("it took the last channel") };
    assert!(refusal.to_string().contains("channel_max of 2"), "{refusal}");
}
