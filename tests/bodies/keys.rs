//! Keys, as people store them.

use tower_rabbitmq::body::*;

use crate::fixtures::*;

/// One key, whose base64 differs between the two alphabets.
const HEX: &str = "fbefbeffffff0102030405060708090a0b0c0d0e0f101112131415161718191a";
const BASE64: &str = "++++////AQIDBAUGBwgJCgsMDQ4PEBESExQVFhcYGRo=";

fn with(keyring: Keyring) -> BodyLayer {
    BodyLayer::new().encryption(EncryptionLayer::new(keyring))
}

fn with_bytes(id: &str, bytes: &[u8]) -> BodyLayer {
    with(Keyring::new(Key::from_bytes(id, bytes).unwrap()))
}

#[tokio::test]
async fn every_usual_spelling_gives_the_same_key() {
    let sent = encoded(&with_bytes("k", &unhex(HEX)), "hello").await;
    for spelling in [
        HEX.to_owned(),
        HEX.to_uppercase(),
        format!("0x{HEX}"),
        format!("hex:{HEX}"),
        format!("{}\n{}\n", &HEX[..60], &HEX[60..]),
        format!("{BASE64}\n"),
        format!("\u{feff}{BASE64}\r\n"),
        format!(" \"{BASE64}\" "),
        format!("'base64:{BASE64}'"),
        BASE64.replace('=', ""),
        BASE64.replace('+', "-").replace('/', "_"),
    ] {
        let key = Key::parse("k", &spelling).unwrap_or_else(|error| panic!("{spelling}: {error}"));
        assert_eq!(read(&with(Keyring::new(key)), &sent).await.body(), "hello");
    }
}

#[tokio::test]
async fn text_that_is_both_is_hex_unless_it_says_otherwise() {
    let both = "A".repeat(32);
    for (text, bytes) in [(both.clone(), vec![0xAA; 16]), (format!("base64:{both}"), vec![0; 24])] {
        let sent = encoded(&with_bytes("k", &bytes), "hello").await;
        let parsed = with(Keyring::new(Key::parse("k", text).unwrap()));
        assert_eq!(read(&parsed, &sent).await.body(), "hello");
    }
}

#[tokio::test]
async fn a_keyring_writes_with_its_first_entry_and_reads_with_all() {
    let old = encoded(&with_bytes("old", &[0x11; 16]), "hello").await;
    let old_key = "11".repeat(16);
    for text in [
        format!("new={BASE64},old={old_key}"),
        format!("\"new = {BASE64}, old = {old_key},\"\n"),
        format!("\u{feff}# rotated, in July\r\nnew='{BASE64}'\r\n\r\nold=\"{old_key}\"\r\n"),
    ] {
        let bodies = with(text.parse().unwrap());
        assert_eq!(read(&bodies, &old).await.body(), "hello");
        let new = encoded(&bodies, "hello").await;
        assert_eq!(read(&with_bytes("new", &unhex(HEX)), &new).await.body(), "hello");
    }
}

#[test]
fn a_mistake_is_named_and_nothing_of_the_key_is_quoted() {
    let keyring = |text: String| text.parse::<Keyring>().unwrap_err();
    for (error, words) in [
        (Key::parse("k", &HEX[..62]).unwrap_err(), "this has 31 once it is decoded"),
        (Key::parse("k", format!("{BASE64}!")).unwrap_err(), "neither hex nor base64"),
        (Key::parse("k", "").unwrap_err(), "this has 0"),
        (Key::parse(BASE64, "2026-01").unwrap_err(), "key"),
        (Key::from_bytes("k", BASE64).unwrap_err(), "this has 44; for hex or base64"),
        (Key::parse("", HEX).unwrap_err(), "1 to 255 bytes, not 0"),
        (Key::parse("é".repeat(128), HEX).unwrap_err(), "not 256"),
        (keyring(" \n".into()), "empty"),
        (keyring(BASE64.into()), "entry 1 of the keyring: it is not of the form `id=key`"),
        (keyring(format!("a={HEX},{HEX}")), "entry 2 of the keyring: it is not of the form"),
        (keyring(format!("a={HEX},a={BASE64}")), "entry 2 of the keyring: an earlier key has"),
    ] {
        let said = format!("{error} {error:?}");
        assert_says(&said, words);
        assert!(!said.contains(&HEX[..8]) && !said.contains(&BASE64[8..16]), "{said}");
    }
}

#[test]
fn debug_shows_the_id_and_does_not_depend_on_the_key() {
    let shown = format!("{:?}", with_bytes("2026-01", &[1; 32]));
    assert_says(&shown, "2026-01");
    assert_eq!(shown, format!("{:?}", with_bytes("2026-01", &[2; 16])));
}

#[tokio::test]
async fn the_longest_id_fits_the_frame() {
    let bodies = with_bytes(&"k".repeat(255), &[1; 24]);
    assert_eq!(read(&bodies, &encoded(&bodies, "hello").await).await.body(), "hello");
}

#[test]
fn a_keyring_may_have_a_comment_after_a_key() {
    let (new, old) = ("ab".repeat(32), "cd".repeat(32));
    format!("2026={new}  # since July, for now\n2025={old}\t# only read")
        .parse::<Keyring>()
        .unwrap();
}
