//! When the ticks are, and which of them are sent.

use croner::{
    Cron,
    parser::{CronParser, FixedTimeRule, Seconds, Year},
};
use jiff::{SignedDuration, Timestamp, tz::TimeZone};

/// A tick that is less late than this is always sent, so that a deploy or a failover costs none.
const MISSED_AFTER: SignedDuration = SignedDuration::from_mins(1);
const MOST_AT_ONCE: usize = 100;

/// What becomes of the ticks of a [`Recurring`](super::Recurring) that are over a minute late, as they are after
/// no relay has run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Missed {
    /// The latest is sent, unless a tick of the last minute is there to take its place.
    #[default]
    Latest,
    /// Each is sent.
    All,
    /// None is sent.
    Skip,
}

#[derive(Clone, Debug)]
pub(super) struct Calendar {
    cron: Box<Cron>,
    zone: TimeZone,
    rule: String,
}

impl Calendar {
    pub(super) fn new(cron: &str, zone: &str) -> Result<Self, String> {
        let (text, name) = (Vec::from_iter(cron.split_whitespace()).join(" "), zone.trim());
        let parser = CronParser::builder().seconds(Seconds::Optional).year(Year::Disallowed);
        // So that `30 2,14 * * *` is as safe from a change of the clocks as `30 2 * * *`.
        let parser = parser.fixed_time_rule(FixedTimeRule::NoWildcard).build();
        let unreadable = |error: croner::errors::CronError| {
            format!("{text:?} is no cron expression: {}", error.to_string().escape_debug())
        };
        let cron = Box::new(parser.parse(&text).map_err(unreadable)?);
        let zone = TimeZone::get(name).ok().filter(|zone| !zone.is_unknown());
        let zone = zone.ok_or_else(|| {
            format!("{name:?} is no time zone, such as \"Europe/Berlin\" or \"UTC\"")
        })?;

        let rule = format!("{text} {}", zone.iana_name().unwrap_or(name));
        let calendar = Self { cron, zone, rule };
        match calendar.first_from(Timestamp::now()) {
            Some(_) => Ok(calendar),
            None => Err(format!("{text:?} names no time that will come")),
        }
    }

    /// The expression and the zone, as the table has them.
    pub(super) fn rule(&self) -> &str {
        &self.rule
    }

    /// The first tick at or after `time`.
    pub(super) fn first_from(&self, time: Timestamp) -> Option<Timestamp> {
        // Ticks are on whole seconds, so this is the first that follows the second before.
        let before = whole_seconds(time - SignedDuration::from_nanos(1))?;
        let tick =
            self.cron.find_next_occurrence(&before.to_zoned_datetime(self.zone.clone()), false);
        tick.ok().map(|it| it.timestamp())
    }

    fn after(&self, tick: Timestamp) -> Option<Timestamp> {
        self.first_from(tick + SignedDuration::from_secs(1))
    }

    fn last_until(&self, time: Timestamp) -> Option<Timestamp> {
        let time = whole_seconds(time)?.to_zoned_datetime(self.zone.clone());
        self.cron.find_previous_occurrence(&time, true).ok().map(|it| it.timestamp())
    }

    /// The ticks to send `now`, if `next` is the first that has not been dealt with, and the one after them.
    pub(super) fn due(
        &self,
        next: Timestamp,
        now: Timestamp,
        missed: Missed,
    ) -> (Vec<Timestamp>, Option<Timestamp>) {
        let (mut ticks, mut coming) = (Vec::new(), Some(next));
        if missed != Missed::All && next < now - MISSED_AFTER {
            coming = self.first_from(now - MISSED_AFTER);
            if missed == Missed::Latest && coming.is_none_or(|tick| tick > now) {
                ticks.push(self.last_until(now).map_or(next, |latest| latest.max(next)));
            }
        }
        while let Some(tick) = coming.filter(|&tick| tick <= now && ticks.len() < MOST_AT_ONCE) {
            ticks.push(tick);
            coming = self.after(tick);
        }
        (ticks, coming)
    }
}

fn whole_seconds(time: Timestamp) -> Option<Timestamp> {
    Timestamp::from_second(time.as_second()).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn due(cron: &str, zone: &str, from: &str, now: &str, missed: Missed) -> Vec<String> {
        let calendar = Calendar::new(cron, zone).unwrap();
        let next = calendar.first_from(from.parse().unwrap()).unwrap();
        let (ticks, coming) = calendar.due(next, now.parse().unwrap(), missed);
        assert!(ticks.len() == MOST_AT_ONCE || coming.unwrap() > now.parse().unwrap());
        ticks.iter().map(|tick| tick.strftime("%d %H:%M").to_string()).collect()
    }

    // In Berlin, 02:00 becomes 03:00 on 28 March 2027, at 01:00 UTC.
    #[test]
    fn a_time_that_the_clocks_skip_has_its_tick_when_they_have() {
        let ticks = |cron, missed| {
            due(cron, "Europe/Berlin", "2027-03-27T00:00Z", "2027-03-28T12:00Z", missed)
        };
        assert_eq!(ticks("30 2 * * *", Missed::All), ["27 01:30", "28 01:00"]);
        assert_eq!(ticks("30 2 * * *", Missed::Latest), ["28 01:00"]);
        assert_eq!(ticks("30 2,14 * * *", Missed::All), ["27 01:30", "27 13:30", "28 01:00"]);
    }

    // And 03:00 becomes 02:00 on 31 October 2027, at 01:00 UTC.
    #[test]
    fn a_time_that_the_clocks_repeat_has_one_tick() {
        let ticks = |missed| {
            due("30 2 * * *", "Europe/Berlin", "2027-10-30T00:00Z", "2027-10-31T12:00Z", missed)
        };
        assert_eq!(ticks(Missed::All), ["30 00:30", "31 00:30"]);
        assert_eq!(ticks(Missed::Latest), ["31 00:30"]);
    }

    #[test]
    fn an_interval_keeps_its_pace_through_both_changes() {
        for day in ["2027-03-28", "2027-10-31"] {
            let (from, now) = (format!("{day}T00:00Z"), format!("{day}T02:00Z"));
            let ticks = due("*/30 * * * *", "Europe/Berlin", &from, &now, Missed::All);
            let times: Vec<_> = ticks.iter().map(|tick| &tick[3..]).collect();
            assert_eq!(times, ["00:00", "00:30", "01:00", "01:30", "02:00"]);
        }
    }

    #[test]
    fn missed_ticks_follow_their_rule_and_one_of_the_last_minute_is_always_sent() {
        let ticks = |now, missed| due("@hourly", "UTC", "2027-01-01T00:00Z", now, missed);
        let (late, on_time) = ("2027-01-01T02:01:01Z", "2027-01-01T02:00:59Z");
        assert_eq!(ticks(late, Missed::All), ["01 00:00", "01 01:00", "01 02:00"]);
        assert_eq!(ticks(late, Missed::Latest), ["01 02:00"]);
        assert!(ticks(late, Missed::Skip).is_empty());
        assert_eq!(ticks(on_time, Missed::Latest), ["01 02:00"]);
        assert_eq!(ticks(on_time, Missed::Skip), ["01 02:00"]);
        assert_eq!(ticks("2037-01-01T00:00Z", Missed::All).len(), MOST_AT_ONCE);
    }

    #[test]
    fn a_rule_is_the_same_however_it_is_spaced() {
        let typed = Calendar::new(" 0  2\t* * *\r\n", "europe/berlin\n").unwrap();
        assert_eq!(typed.rule(), "0 2 * * * Europe/Berlin");
    }
}
