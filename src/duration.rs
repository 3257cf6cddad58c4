use std::time::Duration;

use jiff::{Span, SpanRelativeTo};

/// Reads seconds (`20`, `0.5`), units (`20s`, `1m 30s`, `2 days`) or ISO 8601 (`PT20S`), as the settings do.
///
/// # Errors
/// With words for the person who typed it.
#[cfg_attr(not(feature = "inspect"), allow(unreachable_pub))]
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    // A comma may mark a fraction or thousands, and `M` minutes or months.
    let has_comma_in_a_number =
        text.split(',').skip(1).any(|rest| rest.starts_with(|it: char| it.is_ascii_digit()));
    let is_ambiguous = has_comma_in_a_number
        || text.strip_suffix('M').is_some_and(|number| number.trim().parse::<f64>().is_ok());
    let duration = match text.parse::<f64>() {
        _ if is_ambiguous => None,
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => text
            .parse::<Span>()
            .or_else(|_| text.to_lowercase().parse())
            .and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()))
            .ok()
            .and_then(|signed| signed.try_into().ok()),
    };
    duration.ok_or_else(|| format!("{text:?} is not a duration such as 20, 20s, 1m 30s or PT20S"))
}
