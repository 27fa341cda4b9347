//! Sizes, durations and counts as people type and read them.

use std::time::Duration;

use crate::ids::{Nanos, SECOND};

/// Splits off a leading decimal number.
fn number(text: &str) -> Option<(f64, &str)> {
    let end =
        text.find(|c: char| !c.is_ascii_digit() && c != '.' && c != '_').unwrap_or(text.len());
    let value = text[..end].replace('_', "").parse().ok().filter(|&it: &f64| it < 1e100)?;
    Some((value, text[end..].trim_start()))
}

/// Bytes. `k` and `KiB` are 1,024, and `kB` is 1,000, as in GNU tools.
pub fn parse_size(text: &str) -> Result<f64, String> {
    let wrong = || "expected a size such as 4096, 512k, 1.5MiB or 200MB".to_owned();
    let (value, unit) = number(text.trim()).ok_or_else(wrong)?;
    let unit = unit.to_ascii_lowercase();
    if matches!(&*unit, "" | "b" | "byte" | "bytes") {
        return Ok(value);
    }
    let mut letters = unit.chars();
    let power = letters.next().and_then(|prefix| "kmgt".find(prefix)).ok_or_else(wrong)?;
    let base: f64 = match letters.as_str() {
        "" | "i" | "ib" => 1024.0,
        "b" => 1000.0,
        _ => return Err(wrong()),
    };
    Ok(value * base.powi(power as i32 + 1))
}

/// A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    const MAX_SECONDS: f64 = 10.0 * 365.0 * 86_400.0;
    let wrong = || "expected a duration such as 30, 30s, 500ms or 1m30s".to_owned();
    let text = text.trim().to_ascii_lowercase();
    let (mut rest, mut seconds) = (text.as_str(), 0.0);
    loop {
        let (value, after) = number(rest).ok_or_else(wrong)?;
        let end = after.find(|c: char| !c.is_alphabetic()).unwrap_or(after.len());
        seconds += value
            * match &after[..end] {
                "" if rest.len() == text.len() && after.is_empty() => 1.0,
                "ms" => 0.001,
                "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
                "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
                "h" | "hr" | "hour" | "hours" => 3600.0,
                "d" | "day" | "days" => 86_400.0,
                _ => return Err(wrong()),
            };
        rest = after[end..].trim_start();
        if rest.is_empty() {
            break;
        }
    }
    if !(1e-9..=MAX_SECONDS).contains(&seconds) {
        return Err("expected a duration above zero and under ten years".to_owned());
    }
    Ok(Duration::from_secs_f64(seconds))
}

/// To three significant digits, in binary units.
pub fn size(bytes: u64) -> String {
    if bytes < 1024 {
        return format!("{bytes} B");
    }
    let power = (bytes.ilog2() / 10) as usize;
    let value = bytes as f64 / (1u64 << (10 * power)) as f64;
    let places = usize::from(value < 99.95) + usize::from(value < 9.995);
    format!("{value:.places$} {}iB", &"KMGTPE"[power - 1..power])
}

pub fn signed_size(bytes: i128) -> String {
    let sign = ["-", "", "+"][(bytes.signum() + 1) as usize];
    format!("{sign}{}", size(u64::try_from(bytes.unsigned_abs()).unwrap_or(u64::MAX)))
}

/// With thousands separators.
pub fn count(value: u64) -> String {
    match value {
        0..1000 => value.to_string(),
        _ => format!("{},{:03}", count(value / 1000), value % 1000),
    }
}

/// A count and its noun, which takes an `s` unless the count is one.
pub fn counted(value: u64, noun: &str) -> String {
    format!("{} {noun}{}", count(value), if value == 1 { "" } else { "s" })
}

pub fn duration(nanos: Nanos) -> String {
    match nanos / SECOND {
        0 => format!("{} ms", nanos.div_ceil(1_000_000)),
        1..120 => format!("{:.1} s", nanos as f64 / SECOND as f64),
        seconds @ 120..7200 => format!("{} min {} s", seconds / 60, seconds % 60),
        seconds => format!("{} h {} min", seconds / 3600, seconds / 60 % 60),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_as_typed() {
        for (text, bytes) in [
            ("512k", 524_288.0),
            ("512 KiB", 524_288.0),
            (" 1.5M ", 1_572_864.0),
            ("200MB", 2e8),
            ("2Gi", 2_147_483_648.0),
            ("1_000 bytes", 1000.0),
        ] {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
        for text in ["", "k", "-1", "1,5M", "1.2.3", "5 kilos", "1e3", "5é", "inf"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn durations_read_as_typed() {
        for (text, millis) in [
            ("30", 30_000),
            ("30s", 30_000),
            ("1m30s", 90_000),
            ("1 min 5 s", 65_000),
            ("250ms", 250),
        ] {
            assert_eq!(parse_duration(text), Ok(Duration::from_millis(millis)), "{text}");
        }
        for text in
            ["", "0", "s", "-1", "1m30", "1:30", "1 2", "5 parsecs", "99999999999999999999d"]
        {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn figures_print_short() {
        let sizes = [1023, 1024, 10_235, 102_400, u64::MAX].map(size);
        assert_eq!(sizes, ["1023 B", "1.00 KiB", "10.0 KiB", "100 KiB", "16.0 EiB"]);
        assert_eq!(
            [counted(1, "block"), counted(1_002_003, "block")],
            ["1 block", "1,002,003 blocks"]
        );
        assert_eq!([1, 1_500_000_000, 125 * SECOND].map(duration), ["1 ms", "1.5 s", "2 min 5 s"]);
    }
}
