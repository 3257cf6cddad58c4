//! Users' text, made safe for a terminal, and numbers in words.

use std::time::Duration;

const LONGEST_LINE: usize = 300;
const MOST_LINES: usize = 20;

/// One line of bounded length, with nothing in it that a terminal would obey.
pub(super) fn printable(text: &str) -> String {
    let mut line = String::new();
    for character in text.chars().take(LONGEST_LINE) {
        if character.is_control() || moves_text(character) {
            line.extend(character.escape_default());
        } else {
            line.push(character);
        }
    }
    if text.chars().nth(LONGEST_LINE).is_some() {
        line.push('…');
    }
    line
}

/// For the text of an assertion. Its later lines are marked, so that none can pass for one of ours.
pub(super) fn printable_lines(text: &str) -> String {
    let mut lines: Vec<_> = text.lines().take(MOST_LINES).map(printable).collect();
    if text.lines().nth(MOST_LINES).is_some() {
        lines.push("…".to_owned());
    }
    lines.join("\n  | ")
}

/// Unicode's line separators, and its marks that change the direction of writing.
fn moves_text(character: char) -> bool {
    matches!(character, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

pub(super) fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub(super) fn time(time: Duration) -> String {
    let seconds = time.as_secs_f64();
    match time.as_secs() {
        0..10 => format!("{} ms", time.as_millis()),
        10..600 => format!("{seconds:.2} s"),
        600..7200 => format!("{:.1} min", seconds / 60.0),
        7200..172_800 => format!("{:.1} h", seconds / 3600.0),
        _ => format!("{:.1} days", seconds / 86_400.0),
    }
}
