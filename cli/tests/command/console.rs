//! The console, in a browser and by bare requests.

use reqwest::StatusCode;
use tower_rabbitmq::{body::*, *};

use crate::{browser::Browser, database::Service, support::*, *};

on_rabbitmq!(
    a_browser_goes_from_the_overview_to_a_finished_replay,
    markup_stays_text_and_fits_a_phone,
    only_its_own_pages_get_in_and_only_allowed_actions_are_done,
    a_scan_of_a_hundred_thousand_is_bounded_and_can_be_stopped,
    the_demo_needs_no_server,
    a_button_takes_no_more_than_its_page_shows,
);

const MARKUP: &str = "<img src=x onerror=alert(1)></a>\"'><b>bold</b>";

struct Console {
    url: String,
    process: Process,
}

impl Console {
    async fn start(world: &World, args: &str) -> Self {
        let process = Process::spawn(&mut command(world, args));
        let url = process
            .out
            .nth(1, "http://127.0.0.1:")
            .await
            .unwrap_or_else(|| panic!("{}", process.err.text()));
        Self { url, process }
    }

    fn origin(&self) -> &str {
        self.url.rsplitn(3, '/').last().unwrap()
    }

    async fn get(&self, page: &str) -> String {
        http().get(format!("{}{page}", self.url)).send().await.unwrap().text().await.unwrap()
    }

    async fn post(&self, action: &str) -> StatusCode {
        let request = http().post(format!("{}{action}", self.url)).header("origin", self.origin());
        request
            .header("content-type", "application/x-www-form-urlencoded")
            .send()
            .await
            .unwrap()
            .status()
    }
}

fn classic() -> Topology {
    Topology::new().work_queue(Queue::classic("q"), &once())
}

async fn a_browser_goes_from_the_overview_to_a_finished_replay(world: &World) {
    let broker = world.with(classic()).await;
    let fails_again =
        handler(
            async |Json(number): Json<u32>| {
                if number % 10 == 9 { Outcome::reject("still no") } else { Outcome::ack() }
            },
        );
    let consumer = start(&broker, Consumer::new(&broker, "q"), fails_again);
    kill(world, 0..50, "the ledger timed out").await;
    kill(world, 50..53, "the ledger timed out twice").await;
    world.send([with_headers("q.parked", "53", &[])]).await;
    let console = Console::start(world, &managed(world, "console --allow replay")).await;

    Browser::run(async |browser| {
        browser.open(&console.url).await;
        browser.sees(&["Failed messages 54", "failures", "may replay"]).await;
        browser.click_the_first_row().await;
        browser.click("Scan").await;
        browser
            .sees(&["the ledger timed out 50", "the ledger timed out twice 3", "ago: 54 messages"])
            .await;

        browser.click("Search the messages").await;
        browser.choose("body").await;
        browser.enter("text", "42").await;
        browser.sees(&["replay q --body 42"]).await;
        assert_eq!(browser.evaluate("document.querySelectorAll('tbody tr').length").await, 1);
        browser.click_the_first_row().await;
        browser.click("Replay this message").await;
        browser.sees(&["The replay has finished", "Replayed 1 "]).await;

        browser.click("Scan again").await;
        browser.click("the ledger timed out").await;
        browser.sees(&["Replay this group"]).await;
        browser.enter("rate", "2").await;
        browser.sees(&["The replay is running", "--rate 2"]).await;
        browser.click("Stop").await;
        browser.sees(&["The replay was stopped"]).await;

        browser.click("Scan again").await;
        browser.click("Replay all dead letters").await;
        browser.sees(&["The replay has finished", "--parked replays those"]).await;
        browser.sees(&["Failed again 5"]).await;
        browser.click("Scan again").await;
        browser.sees(&["still no 5 5 dead"]).await;
    })
    .await;
    consumer.stop().await;
    assert_eq!(
        (world.depth("q").await, world.depth("q.dlq").await, world.depth("q.parked").await),
        (0, 5, 1)
    );
    let log = console.process.err.text();
    assert!(
        log.contains("began: tower-rabbitmq replay q --rate 100") && log.contains("stopped at"),
        "{log}"
    );
}

async fn markup_stays_text_and_fits_a_phone(world: &World) {
    let service = Service::start(world, MARKUP).await;
    let queue = format!("q{MARKUP}");
    world.with(Topology::new().work_queue(Queue::classic(&queue), &once())).await;
    world.set_policy("lossy", "dlq$", json!({"message-ttl": 600_000})).await;
    let headers = [
        ("x-acemq-error", MARKUP),
        ("x-acemq-id", MARKUP),
        ("x-acemq-type", MARKUP),
        (MARKUP, MARKUP),
    ];
    world.send([with_headers(&format!("{queue}.dlq"), &format!("secret{MARKUP}"), &headers)]).await;
    let keys = "k=AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8=".parse().unwrap();
    let encrypted = BodyLayer::new().encryption(EncryptionLayer::new(keys));
    world
        .send([encrypted
            .encode(Outgoing::to_queue(format!("{queue}.parked"), "secret"))
            .await
            .unwrap()])
        .await;
    let args = format!(
        "console --allow replay,outbox-discard,outbox-retry,schedules-cancel --database {}",
        service.url
    );
    let console = Console::start(world, &managed(world, &args)).await;

    Browser::run(async |browser| {
        let shows = async |parts: &[&str]| {
            browser.sees(parts).await;
            let facts = "[document.querySelectorAll('img, b').length, document.documentElement.scrollWidth, document.styleSheets.length]";
            assert_eq!(browser.evaluate(facts).await, json!([0, 360, 1]), "{parts:?}");
        };
        let hides_the_body = async || assert_eq!(browser.evaluate("document.documentElement.outerHTML.includes('secret')").await, false);
        browser.use_a_phone().await;
        browser.open(&console.url).await;
        shows(&[&queue]).await;
        browser.click("q<img").await;
        shows(&["message-ttl", &queue]).await;
        browser.click("Scan").await;
        shows(&["As scanned", MARKUP]).await;
        browser.click("Search the messages").await;
        browser.enter("text", MARKUP).await;
        shows(&["dead letters, as far as they match", MARKUP]).await;
        hides_the_body().await;
        browser.click_the_first_row().await;
        shows(&[&format!("Headers {MARKUP} {MARKUP}")]).await;
        hides_the_body().await;
        browser.click("Show its").await;
        shows(&[&format!("secret{MARKUP}")]).await;
        browser.click("Replay this message").await;
        shows(&["Replayed 1 "]).await;
        browser.open(&format!("{}message?scan=1&at=1&body=true", console.url)).await;
        shows(&["The console has no keys"]).await;
        hides_the_body().await;

        browser.click("Sagas").await;
        browser.sees(&["Find an instance"]).await;
        browser.enter("key", MARKUP).await;
        browser.click("Show the states").await;
        shows(&["order.placed late", "Timer deadline", "bold"]).await;
        browser.click("Schedules").await;
        browser.click("Cancel").await;
        shows(&[MARKUP]).await;
        browser.click("Delete it for good").await;
        shows(&["Done.", "Nothing is scheduled"]).await;
        browser.click("Outbox").await;
        browser.click("Retry").await;
        browser.click("Try it now").await;
        eventually("it is logged", async || console.process.err.text().contains("outbox retry 1")).await;
        shows(&["Row 1", "Row 3"]).await;
        browser.click("Discard").await;
        browser.click("Delete it for good").await;
        eventually("the row is gone", async || service.count("tower_rabbitmq_outbox WHERE id = 1").await == 0).await;
    })
    .await;
    assert_eq!(world.depth(&queue).await, 1);
}

async fn only_its_own_pages_get_in_and_only_allowed_actions_are_done(world: &World) {
    let service = Service::start(world, "7").await;
    world.with(classic()).await;
    kill(world, 0..3, "no").await;
    let console =
        Console::start(world, &managed(world, &format!("console --database {}", service.url)))
            .await;
    let (url, origin) = (&console.url, console.origin());

    let scan = || http().post(format!("{url}scan?queue=q"));
    for refused in [
        http().get(origin),
        http().get(format!("{origin}/{}/", "0".repeat(32))),
        http().get(format!("{}/style.css", &url[..url.len() - 2])),
        http().get(url).header("host", "rebound.example"),
        http().get(url).header("host", "localhost.example"),
        http().get(url).header("origin", "http://127.0.0.1:1"),
        scan(),
        scan().header("origin", "null"),
        scan().header("origin", "http://127.0.0.1:1"),
    ] {
        let answer = refused.send().await.unwrap();
        assert!(
            answer.headers()["content-security-policy"]
                .to_str()
                .unwrap()
                .starts_with("default-src 'none'")
        );
        assert_eq!(answer.status(), StatusCode::FORBIDDEN, "{answer:?}");
    }
    for action in
        ["replay?queue=q", "outbox-retry?id=1", "outbox-discard?id=1", "schedules-cancel?key=7"]
    {
        assert_eq!(console.post(action).await, StatusCode::CONFLICT, "{action}");
        assert_eq!(
            http().get(format!("{url}{action}")).send().await.unwrap().status(),
            StatusCode::METHOD_NOT_ALLOWED
        );
    }
    for page in [
        "",
        "queue?queue=q",
        "messages?queue=q",
        "job",
        "outbox",
        "schedules",
        "sagas?key=7",
        "nothing",
    ] {
        let text = console.get(page).await;
        assert!(
            text.contains("read-only") && !text.contains(PASSWORD) && !text.contains("guest:"),
            "{page}: {text}"
        );
    }
    assert_eq!(
        (
            service.count("tower_rabbitmq_outbox").await,
            service.count("tower_rabbitmq_schedules").await
        ),
        (3, 2)
    );
    assert!(world.take("q.dlq", 3).await.iter().all(|it| !it.redelivered()));
    assert!(
        console.get("outbox").await.contains(
            "tower-rabbitmq --management API_URL --database DATABASE_URL outbox discard 1"
        )
    );
    expect(world, "console", 2, &["--management"]).await;
}

async fn a_scan_of_a_hundred_thousand_is_bounded_and_can_be_stopped(world: &World) {
    world.with(classic()).await;
    let body = "x".repeat(1000);
    let reason = |number: usize| format!("of the kind {}", "y".repeat(number % 150));
    world
        .send(
            (0..100_000)
                .map(|number| with_headers("q.dlq", &body, &[("x-acemq-error", &reason(number))])),
        )
        .await;
    let mut console = Console::start(world, &managed(world, "console")).await;

    assert_eq!(console.post("scan?queue=q").await, StatusCode::OK);
    eventually("it holds some", async || world.depth("q.dlq").await < 95_000).await;
    assert_eq!(console.post("scan?queue=q").await, StatusCode::CONFLICT);
    console.post("stop?id=1").await;
    eventually("it has stopped", async || {
        console.get("job").await.contains("The scan was stopped")
    })
    .await;
    world.wait_for_depth("q.dlq", 100_000).await;
    assert!(console.get("queue?queue=q").await.contains("before the scan was stopped"));

    console.post("scan?queue=q").await;
    console.process.err.nth(1, "ended at 100000 of 100000").await.unwrap();
    eventually("it is shown", async || {
        console.get("messages?queue=q&field=body&text=x").await.contains("of these 100,000")
    })
    .await;

    console.post("scan?queue=q").await;
    eventually("it holds some", async || world.depth("q.dlq").await < 95_000).await;
    console.process.terminate().await;
    world.wait_for_depth("q.dlq", 100_000).await;
}

async fn the_demo_needs_no_server(world: &World) {
    let console = Console::start(world, "console --demo").await;
    Browser::run(async |browser| {
        eventually("the night is over", async || console.get("").await.contains("<dd>231</dd>"))
            .await;
        browser.open(&console.url).await;
        browser.sees(&["on memory", "emails unconsumed", "can lose"]).await;
        browser.click("payments").await;
        browser.click("Scan").await;
        browser.click("the bank did not answer").await;
        browser.click("Replay this group").await;
        browser.sees(&["The replay has finished", "Replayed 196 Failed again 0"]).await;
        browser.click("Outbox").await;
        browser.sees(&["No database"]).await;
    })
    .await;
}

async fn a_button_takes_no_more_than_its_page_shows(world: &World) {
    world.with(classic()).await;
    world
        .send(
            ["one", "two", "three"]
                .map(|body| with_headers("q.dlq", body, &[("x-acemq-id", "same")])),
        )
        .await;
    let console = Console::start(world, &managed(world, "console --allow replay")).await;
    console.post("scan?queue=q&field=body&text=two").await;
    eventually("it has ended", async || {
        console.get("messages?queue=q&field=body&text=two").await.contains("replay?")
    })
    .await;
    for wider in ["queue?queue=q", "messages?queue=q", "messages?queue=q&field=body&text=t"] {
        assert!(!console.get(wider).await.contains("replay?"), "{wider}");
    }
    let page = console.get("message?scan=1&at=0").await;
    let action =
        page.split('"').find(|it| it.starts_with("replay?")).unwrap().replace("&amp;", "&");
    eventually("the scan has let go", async || console.post(&action).await == StatusCode::OK).await;
    assert_eq!(text(&world.take_one("q").await), "two");
}
