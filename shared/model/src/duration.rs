//! Durations as Go writes them: `90s`, `1h30m`, `1.5h`, `0`.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

/// Go's own limit, about 292 years. It also keeps sums of durations and instants from overflowing.
const MAX_SECONDS: f64 = i64::MAX as f64 / 1e9;
const DAY: Duration = Duration::from_hours(24);

static ROUNDS: AtomicBool = AtomicBool::new(false);

/// Reads a duration. Fails on a negative one, a missing or unknown unit, or more than Go allows.
pub fn parse(text: &str) -> Result<Duration, String> {
    let invalid =
        || format!("{text:?} is not a duration; write a number and a unit, as in 90s, 15m or 1h30m");
    let mut rest = text.strip_prefix('+').unwrap_or(text);
    if rest == "0" {
        return Ok(Duration::ZERO);
    }
    let numeric = |c: char| c.is_ascii_digit() || c == '.';
    let mut seconds = 0.0;
    loop {
        let (number, tail) = rest.split_at(rest.find(|c| !numeric(c)).ok_or_else(invalid)?);
        let (unit, tail) = tail.split_at(tail.find(numeric).unwrap_or(tail.len()));
        let scale = match unit {
            "ns" => 1e-9,
            "us" | "µs" | "μs" => 1e-6,
            "ms" => 1e-3,
            "s" => 1.0,
            "m" => 60.0,
            "h" => 3600.0,
            _ => return Err(invalid()),
        };
        seconds += number.parse::<f64>().map_err(|_| invalid())? * scale;
        if seconds > MAX_SECONDS {
            return Err(format!("{text:?} is too long a duration"));
        }
        if tail.is_empty() {
            return Ok(Duration::from_secs_f64(seconds));
        }
        rest = tail;
    }
}

/// Like [`parse`], and also reads whole days at the start, which Go does not: `30d`, `1d12h`.
pub fn parse_with_days(text: &str) -> Result<Duration, String> {
    let Some((days, rest)) = text.split_once('d') else { return parse(text) };
    let days: u16 =
        days.parse().map_err(|_| format!("{text:?} is not a duration; write it as in 30d, 1d12h or 90m"))?;
    let rest = if rest.is_empty() { Duration::ZERO } else { parse(rest)? };
    Ok(DAY * days.into() + rest)
}

/// Like [`show`], with whole days as days.
pub fn show_with_days(duration: Duration) -> String {
    let (days, rest) = (duration.as_secs() / DAY.as_secs(), duration.as_secs() % DAY.as_secs());
    match (days, rest) {
        (0, _) => show(duration),
        (_, 0) => format!("{days}d"),
        _ => format!("{days}d{}", show(Duration::from_secs(rest))),
    }
}

/// Writes a duration for people: whole seconds from one second up, with no zero parts.
pub fn show(duration: Duration) -> String {
    let seconds = duration.as_secs();
    if seconds == 0 {
        return if duration.as_millis() == 0 { "0s".into() } else { format!("{}ms", duration.as_millis()) };
    }
    let parts = [(seconds / 3600, "h"), (seconds / 60 % 60, "m"), (seconds % 60, "s")];
    parts.iter().filter(|(count, _)| *count > 0).map(|(count, unit)| format!("{count}{unit}")).collect()
}

/// Makes [`show_measured`] round from now on. That is for a terminal: scripts get the exact figures.
pub fn round_for_people() {
    ROUNDS.store(true, Ordering::Relaxed);
}

/// Like [`show`], for an age or an estimate, where a limit that someone has set must stay exact.
pub fn show_measured(duration: Duration) -> String {
    if ROUNDS.load(Ordering::Relaxed) { show_rounded(duration) } else { show(duration) }
}

/// Like [`show_measured`], with whole days as days for scripts too.
pub fn show_measured_with_days(duration: Duration) -> String {
    if ROUNDS.load(Ordering::Relaxed) { show_rounded(duration) } else { show_with_days(duration) }
}

/// As people say it: `45s`, `12m`, `2h10m`, `14h`, `3d`.
fn show_rounded(duration: Duration) -> String {
    let seconds = duration.as_secs();
    let step = match seconds / 60 {
        0..2 => return show(duration),
        2..60 => 60,
        60..360 => 600,
        360..2880 => 3600,
        _ => DAY.as_secs(),
    };
    show_with_days(Duration::from_secs(seconds.saturating_add(step / 2) / step * step))
}

/// The time from `earlier` to `now`, or zero if clocks disagree on their order.
pub fn since(earlier: jiff::Timestamp, now: jiff::Timestamp) -> Duration {
    Duration::try_from(now.duration_since(earlier)).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn go_durations_are_read() {
        for (text, millis) in [("0", 0), ("90s", 90_000), ("1h30m", 5_400_000), ("1.5s", 1500), (".5ms", 0)] {
            assert_eq!(parse(text).unwrap().as_millis(), millis, "{text}");
        }
    }

    #[test]
    fn anything_else_is_refused() {
        for text in ["", "5", "-1s", "1d", "s", "1m30", "1 m", "1..2s", "9999999999h"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn days_are_read_and_shown_where_they_are_asked_for() {
        for text in ["30d", "1d12h", "90s", "23h"] {
            assert_eq!(parse_with_days(text).map(show_with_days).unwrap(), text.replace("90s", "1m30s"));
        }
        for text in ["d", "-1d", "1.5d", "1h1d", "1d1", "99999d", "30 days"] {
            assert!(parse_with_days(text).is_err(), "{text}");
        }
    }

    #[test]
    fn longer_times_are_rounded_further() {
        for (exact, said) in
            [("1m23s", "1m23s"), ("59m40s", "1h"), ("2h7m9s", "2h10m"), ("24h8s", "1d"), ("70h", "3d")]
        {
            assert_eq!(show_rounded(parse(exact).unwrap()), said);
        }
    }

    #[test]
    fn durations_are_shown_without_zero_parts() {
        assert_eq!(show(Duration::from_secs(3605)), "1h5s");
        assert_eq!(show(Duration::from_millis(250)), "250ms");
    }
}
