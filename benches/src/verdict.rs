//! Whether the ratios of several rounds meet a target.

use std::fmt;

/// The most that the chance may be of the true median lying outside an interval.
const RISK: f64 = 0.05;

#[derive(Clone, Copy)]
pub enum Bound {
    AtLeast(f64),
    AtMost(f64),
}

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Met,
    Undecided,
    Missed,
}

#[derive(Debug, PartialEq)]
pub struct Estimate {
    pub median: f64,
    /// `None` under six rounds, which are too few for one.
    pub interval: Option<(f64, f64)>,
}

impl Estimate {
    /// The interval is the sign test's, which assumes nothing of how the values are distributed.
    pub fn of(mut values: Vec<f64>) -> Option<Self> {
        values.sort_by(f64::total_cmp);
        let count = values.len();
        let median = (values.get(count / 2)? + values[(count - 1) / 2]) / 2.0;

        // Each value is below the true median as often as a coin shows heads.
        let mut interval = None;
        let mut exactly = 0.5_f64.powi(count as i32);
        let mut at_most = exactly;
        for left_out in 0..count / 2 {
            if 2.0 * at_most > RISK {
                break;
            }
            interval = Some((values[left_out], values[count - 1 - left_out]));
            exactly *= (count - left_out) as f64 / (left_out + 1) as f64;
            at_most += exactly;
        }
        Some(Self { median, interval })
    }

    pub fn verdict(&self, bound: Bound) -> Verdict {
        match self.interval.map(|(low, high)| (bound.holds(low), bound.holds(high))) {
            Some((true, true)) => Verdict::Met,
            Some((false, false)) => Verdict::Missed,
            _ => Verdict::Undecided,
        }
    }
}

impl Bound {
    fn holds(self, ratio: f64) -> bool {
        match self {
            Self::AtLeast(least) => ratio >= least,
            Self::AtMost(most) => ratio <= most,
        }
    }
}

impl fmt::Display for Bound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AtLeast(least) => write!(f, "≥ {least:.2}"),
            Self::AtMost(most) => write!(f, "≤ {most:.2}"),
        }
    }
}

impl fmt::Display for Estimate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.2}", self.median)?;
        self.interval.map_or(Ok(()), |(low, high)| write!(f, " ({low:.2}–{high:.2})"))
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Met => "met",
            Self::Undecided => "undecided",
            Self::Missed => "**missed**",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of_rounds(count: u8) -> Estimate {
        Estimate::of((1..=count).rev().map(f64::from).collect()).unwrap()
    }

    #[test]
    fn more_rounds_leave_more_out_of_the_interval() {
        assert_eq!(of_rounds(5), Estimate { median: 3.0, interval: None });
        assert_eq!(of_rounds(6), Estimate { median: 3.5, interval: Some((1.0, 6.0)) });
        assert_eq!(of_rounds(9).interval, Some((2.0, 8.0)));
        assert_eq!(of_rounds(15).interval, Some((4.0, 12.0)));
    }

    #[test]
    fn an_interval_that_spans_its_target_is_undecided() {
        let verdicts = [2.0, 5.0, 8.5].map(|least| of_rounds(9).verdict(Bound::AtLeast(least)));
        assert_eq!(verdicts, [Verdict::Met, Verdict::Undecided, Verdict::Missed]);
        assert_eq!(of_rounds(9).verdict(Bound::AtMost(1.5)), Verdict::Missed);
    }
}
