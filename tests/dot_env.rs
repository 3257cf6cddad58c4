//! `.env` files as people have them. This is a binary of its own because it changes the working
//! directory.

use std::sync::Mutex;

use tower_rabbitmq::{Error, MemoryBroker, Settings, Shutdown};

fn read_in(prepare: impl FnOnce(&std::path::Path)) -> Result<Settings, Error> {
    static WORKING_DIRECTORY: Mutex<()> = Mutex::new(());
    let folder = tempfile::tempdir().unwrap();
    prepare(&folder.path().join(".env"));
    let _turn = WORKING_DIRECTORY.lock().unwrap();
    std::env::set_current_dir(&folder).unwrap();
    Settings::from_env()
}

fn read(file: impl AsRef<[u8]>) -> Result<Settings, Error> {
    read_in(|path| std::fs::write(path, file).unwrap())
}

/// Adds the broker's URL as a last line, in the file's own encoding.
fn read_for(memory: &MemoryBroker, file: &[u8]) -> Result<Settings, Error> {
    let line = format!("\nACEMQ_URL={}", memory.url());
    let line = match file {
        [0xff, 0xfe, ..] => line.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        _ => line.into_bytes(),
    };
    read([file, &line].concat())
}

/// Asserts that each file gives its password, by logging in.
async fn assert_passwords(cases: &[(impl AsRef<[u8]>, &str)]) {
    let mut wrong = Vec::new();
    for (file, password) in cases {
        let memory = MemoryBroker::new();
        memory.set_password(password);
        let login = async {
            let settings = read_for(&memory, file.as_ref())?;
            settings.broker().connect(&Shutdown::new()).await
        };
        if let Err(error) = login.await {
            wrong.push(format!("{:?}: {error}", String::from_utf8_lossy(file.as_ref())));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[tokio::test]
async fn values_are_read_as_python_dotenv_reads_them() {
    assert_passwords(&[
        ("A=it's\nACEMQ_PASSWORD=pw\nB=that's", "pw"),
        ("ACEMQ_PASSWORD=it's\nB=that's", "it's"),
        ("ACEMQ_PASSWORD=${NOT_SET:-pw}", "pw"),
        ("MQ_PASSWORD=set\nACEMQ_PASSWORD=${MQ_PASSWORD:-pw}", "set"),
        ("ACEMQ_PASSWORD=pa$word1", "pa$word1"),
        ("ACEMQ_PASSWORD=\"pa$$word$\"", "pa$$word$"),
        ("ACEMQ_PASSWORD=pa$_", "pa$_"),
        ("ACEMQ_PASSWORD=#1st", "#1st"),
        ("ACEMQ_PASSWORD=two words # a comment", "two words"),
        (r"ACEMQ_PASSWORD=C:\new\data", r"C:\new\data"),
        (r"ACEMQ_PASSWORD=C:\new", r"C:\new"),
        ("ACEMQ_PASSWORD=old\nACEMQ_PASSWORD=it's", "it's"),
        (r#"ACEMQ_PASSWORD=a"b c"\d"#, r#"a"b c"\d"#),
        ("A=1\rACEMQ_PASSWORD=pw\r", "pw"),
    ])
    .await;
}

#[tokio::test]
async fn quotes_and_variables_are_read_as_the_manual_says() {
    let path = std::env::var("PATH").unwrap();
    assert_passwords(&[
        ("\u{feff}export ACEMQ_PASSWORD = \"a b\" # c\r\n", "a b"),
        ("acemq_password=first\nACEMQ_PASSWORD=a#b", "a#b"),
        ("ACEMQ_PREFETCH= # none\nACEMQ_PASSWORD=pw", "pw"),
        ("PW=pw\nACEMQ_PASSWORD=$PW-${PW}${NOT_SET}", "pw-pw"),
        ("PATH=beneath\nACEMQ_PASSWORD=${PATH}", &path),
        (r"ACEMQ_PASSWORD='${PATH}\\$PATH'", r"${PATH}\\$PATH"),
        (r#"ACEMQ_PASSWORD="\$PATH\"\\\nb""#, "$PATH\"\\\nb"),
        ("ACEMQ_PASSWORD=\"two\nlines\"", "two\nlines"),
    ])
    .await;
}

#[tokio::test]
async fn the_lines_of_other_programs_do_no_harm() {
    let foreign: [&[u8]; 9] = [
        b"APP_NAME=My Shop",
        br#"OPTS={"a": 1}"#,
        br"DIR=C:\data",
        b"DEBUG",
        b"[section]",
        b"some words",
        b"TAG=${NOT_SET:?give a tag}",
        b"log-level=debug",
        b"CITY=K\xf6ln",
    ];
    let files = foreign.map(|line| ([line, b"\nACEMQ_PASSWORD=pw\n", line].concat(), "pw"));
    assert_passwords(&files).await;
}

#[tokio::test]
async fn a_quote_that_another_program_left_open_does_not_hide_our_line() {
    assert_passwords(&[("A=\"open\nACEMQ_PASSWORD=pw", "pw")]).await;
    let error = read("A=\"open\nACEMQ_PASSWORD=pw\nB=\"closed\"").unwrap_err().to_string();
    assert!(error.starts_with("ACEMQ_PASSWORD: line 1 of .env "), "{error}");
}

#[test]
fn json_needs_no_quotes_around_it() {
    for list in [r#"[{"name":"orders"}]"#, r#"[{"name": "orders"}]"#, r#"'[{"name": "orders"}]'"#] {
        let topology = read(format!("ACEMQ_TOPOLOGY__QUEUES={list}")).unwrap().topology();
        assert!(topology.to_string().contains(r#"queue "orders""#), "{list}");
    }
}

#[tokio::test]
async fn utf_16_is_read_and_a_virtual_environment_is_passed_over() {
    let text = "\u{feff}ACEMQ_PASSWORD=pässword\r\n".encode_utf16();
    assert_passwords(&[(text.flat_map(u16::to_le_bytes).collect::<Vec<_>>(), "pässword")]).await;
    read_in(|path| std::fs::create_dir(path).unwrap()).unwrap();
}

#[test]
fn a_line_of_ours_that_cannot_be_read_is_refused_by_name_without_its_value() {
    let lines: [(&[u8], &str); 8] = [
        (br#"ACEMQ_PASSWORD='hunter2'"'"'s'"#, "is not NAME=value"),
        (b"ACEMQ_PASSWORD=\"hunter2", "is not NAME=value"),
        (b"ACEMQ_PASSWORD: hunter2", "is not NAME=value"),
        (b"ACEMQ_PASSWORD:hunter2", "is not NAME=value"),
        (b"ACEMQ_PASSWORD:hunter2==", "is not NAME=value"),
        (b"set ACEMQ_PASSWORD=hunter2", "is not NAME=value"),
        (b"ACEMQ_PASSWORD=hunter2\xe4", "UTF-8"),
        (b"ACEMQ_PASSWORD=hunter2${NOT_SET:?}", "NOT_SET"),
    ];
    for (line, cause) in lines {
        let error = read([b"# first\n", line].concat()).unwrap_err().to_string();
        assert!(error.starts_with("ACEMQ_PASSWORD: line 2 of .env "), "{error}");
        assert!(error.contains(cause) && !error.to_lowercase().contains("hunter2"), "{error}");
    }
}
