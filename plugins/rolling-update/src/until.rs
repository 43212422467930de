//! Reads the value of `--until`.

use std::time::Duration;

use jiff::{Timestamp, civil::Time, tz::TimeZone};
use kops_model::duration;

const DAY: Duration = Duration::from_hours(24);
/// A time of day that is further away than this has probably just passed. Taking it for tomorrow's would
/// let a roll that starts late run far beyond its window.
const MAX_HOURS_AHEAD: u64 = 18;

pub(crate) fn parse(text: &str) -> Result<Timestamp, String> {
    parse_at(text, Timestamp::now())
}

fn parse_at(text: &str, now: Timestamp) -> Result<Timestamp, String> {
    let after = |length| now.checked_add(length).map_err(|_| format!("{text:?} is too far away"));
    if let Ok(length) = duration::parse_with_days(text) {
        return after(length);
    }
    if let Ok(time) = text.parse::<Timestamp>() {
        return if time > now { Ok(time) } else { Err(format!("{text} has passed")) };
    }
    let time_of_day = text.strip_suffix('Z').filter(|it| it.contains(':') && !it.contains(['T', '+', '-']));
    let Some(time) = time_of_day.and_then(|it| it.parse::<Time>().ok()) else {
        return Err(
            "write a duration such as 2h, a time in UTC such as 04:30Z, or a date with its offset such as \
                    2026-01-02T04:30:00+01:00"
                .into(),
        );
    };
    let difference = time.duration_since(TimeZone::UTC.to_datetime(now).time());
    let ahead =
        if difference.is_negative() { DAY - difference.unsigned_abs() } else { difference.unsigned_abs() };
    if ahead > Duration::from_hours(MAX_HOURS_AHEAD) {
        return Err(format!(
            "{text} passed {} ago; if you mean the next one, give its date",
            duration::show(DAY - ahead)
        ));
    }
    after(ahead)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at_ten_pm(text: &str) -> Result<String, String> {
        parse_at(text, "2026-01-02T22:00:00Z".parse().unwrap()).map(|time| time.to_string())
    }

    #[test]
    fn a_duration_a_time_of_day_and_a_date_are_read() {
        for text in ["6h30m", "04:30Z", "04:30:00Z", "2026-01-03T04:30:00Z", "2026-01-03T05:30+01:00"] {
            assert_eq!(at_ten_pm(text).as_deref(), Ok("2026-01-03T04:30:00Z"), "{text}");
        }
        assert_eq!(at_ten_pm("23:00Z").as_deref(), Ok("2026-01-02T23:00:00Z"));
    }

    #[test]
    fn a_time_that_has_passed_or_has_no_zone_is_refused() {
        for (text, cause) in [
            ("21:55Z", "passed 5m ago"),
            ("2026-01-02T21:00:00Z", "has passed"),
            ("04:30", "in UTC"),
            ("2026-01-03T04:30:00", "offset"),
            ("04:30+01:00Z", "offset"),
            ("25:00Z", "in UTC"),
            ("", "duration"),
        ] {
            assert!(at_ten_pm(text).is_err_and(|error| error.contains(cause)), "{text}");
        }
    }
}
