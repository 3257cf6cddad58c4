//! A URL brings its own login and virtual host, and takes none from a source that is further away.

use crate::{
    command, finish,
    support::{process::Process, *},
};

on_rabbitmq!(
    a_url_takes_no_virtual_host_from_further_away,
    a_url_takes_no_password_from_further_away,
    a_url_takes_no_management_api_of_another_host,
    the_management_api_may_be_named_in_the_file,
    a_nearer_password_wins_over_a_password_file,
);

async fn a_url_takes_no_virtual_host_from_further_away(test: &World) {
    let check = async |live: &World| {
        test.with_queue(&once()).await;
        live.with_queue(&once()).await;
        live.send_numbers("q.dlq", 3).await;
        let all = serde_json::json!({"configure": ".*", "write": ".*", "read": ".*"});
        live.manage(reqwest::Method::PUT, &format!("permissions/$/{}", test.name), all).await;
        let folder = tempfile::tempdir().unwrap();
        let file = format!("ACEMQ_VIRTUAL_HOST={}", live.name);
        std::fs::write(folder.path().join(".env"), file).unwrap();

        let mut by_flag = command(live, &format!("--url {} discard q --yes", test.url));
        by_flag.env("ACEMQ_VIRTUAL_HOST", &live.name);
        for mut discard in [by_flag, command(test, "discard q --yes")] {
            test.send_numbers("q.dlq", 2).await;
            let (_, output) = finish(Process::spawn(discard.current_dir(&folder))).await;
            assert_eq!((live.depth("q.dlq").await, test.depth("q.dlq").await), (3, 0), "{output}");
            assert!(output.contains(&format!("{:?} on 127.0.0.1", test.name)), "{output}");
        }
    };
    World::rabbitmq().await.run(check).await;
}

async fn a_url_takes_no_password_from_further_away(world: &World) {
    world.with_queue(&once()).await;
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "another").unwrap();
    for (name, value) in [
        ("ACEMQ_USERNAME", "another"),
        ("ACEMQ_PASSWORD", "another"),
        ("ACEMQ_PASSWORD_FILE", file.path().to_str().unwrap()),
    ] {
        let mut status = command(world, &format!("status q --url {}", world.url));
        let (code, output) = finish(Process::spawn(status.env(name, value))).await;
        assert_eq!(code, 0, "{name}: {output}");

        let (code, output) =
            finish(Process::spawn(command(world, "status q").env(name, value))).await;
        assert!(code == 1 && output.contains("ACCESS_REFUSED"), "{name}: {output}");
    }
}

async fn a_url_takes_no_management_api_of_another_host(world: &World) {
    world.with_queue(&once()).await;
    let same_host = world.administrator_url();
    for (management, expected) in [(same_host.replace("127.0.0.1", "localhost"), 2), (same_host, 0)]
    {
        let mut doctor = command(world, &format!("doctor q --url {}", world.url));
        doctor.env("RABBITMQ_MANAGEMENT_URL", management);
        let (code, output) = finish(Process::spawn(&mut doctor)).await;
        assert_eq!(code, expected, "{output}");
    }
}

async fn the_management_api_may_be_named_in_the_file(world: &World) {
    world.with_queue(&once()).await;
    world.set_policy("expiring", "^q.dlq$", serde_json::json!({"message-ttl": 2000})).await;
    let folder = tempfile::tempdir().unwrap();
    let file =
        format!("ACEMQ_URL={}\nRABBITMQ_MANAGEMENT_URL={}", world.url, world.administrator_url());
    std::fs::write(folder.path().join(".env"), file).unwrap();
    let mut doctor = command(world, "doctor q");
    doctor.env_remove("ACEMQ_URL").env("RABBITMQ_MANAGEMENT_URL", "").current_dir(&folder);
    let (code, output) = finish(Process::spawn(&mut doctor)).await;
    assert_eq!(code, 6, "{output}");
}

async fn a_nearer_password_wins_over_a_password_file(world: &World) {
    world.with_queue(&once()).await;
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("stale"), "another").unwrap();
    std::fs::write(
        folder.path().join(".env"),
        format!("ACEMQ_URL={}\nACEMQ_PASSWORD_FILE=stale", world.url),
    )
    .unwrap();
    let mut status = command(world, "status q");
    status.env_remove("ACEMQ_URL").env("ACEMQ_PASSWORD", PASSWORD).current_dir(&folder);
    let (code, output) = finish(Process::spawn(&mut status)).await;
    assert_eq!(code, 0, "{output}");
}
