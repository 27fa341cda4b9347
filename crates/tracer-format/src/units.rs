//! Parses and formats sizes, durations and counts.

use std::time::Duration;

use jiff::{SpanRelativeTo, fmt::friendly::SpanParser};
use parse_size::{Config, UnitSystem};

use crate::ids::{Nanos, SECOND};

/// Whether `text` is a plain decimal number, with optional `_` separators.
fn is_number(text: &str) -> bool {
    text.contains(|c: char| c.is_ascii_digit())
        && text.chars().all(|c| c.is_ascii_digit() || c == '.' || c == '_')
}

/// Parses a size, rounded to whole bytes. As in GNU tools, `k` and `KiB` are 1,024 and `kB` is 1,000.
pub fn parse_size(text: &str) -> Result<f64, String> {
    // parse-size 1.1 overflows while it rounds some numbers that have more digits.
    const MAX_DIGITS: usize = 19;
    let invalid = || "expected a size such as 4096, 512k, 1.5MiB or 200MB".to_owned();
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let number = number.trim_end();
    let unit = if matches!(unit, "b" | "byte" | "bytes") { "" } else { unit };
    let system = match unit.strip_prefix(['k', 'm', 'g', 't']) {
        Some("b") => UnitSystem::Decimal,
        Some("" | "i" | "ib") => UnitSystem::Binary,
        None if unit.is_empty() => UnitSystem::Binary,
        _ => return Err(invalid()),
    };
    // parse-size skips spaces, so it would read `1 5M` as `15M`.
    if !is_number(number) {
        return Err(invalid());
    }
    if number.bytes().filter(u8::is_ascii_digit).count() > MAX_DIGITS {
        return Err(format!("expected a size of at most {MAX_DIGITS} digits, such as 1.5G"));
    }
    // The leading zero lets `.5M` parse.
    match Config::new().with_unit_system(system).parse_size(format!("0{number}{unit}")) {
        Ok(bytes) => Ok(bytes as f64),
        Err(parse_size::Error::PosOverflow) => Err("expected a size under 16 EiB".to_owned()),
        Err(_) => Err(invalid()),
    }
}

/// Parses a positive duration. A bare number is seconds, and a day is 24 hours.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    const MAX: Duration = Duration::from_hours(10 * 365 * 24);
    let invalid = || {
        "expected a duration such as 30, 30s, 500ms, 1m30s, 1.5h or 7d, with the largest unit first"
            .to_owned()
    };
    let text = text.trim().to_ascii_lowercase().replace('_', "");
    // jiff takes a comma for a decimal point, so it would read `1,000s` as one second.
    if text.contains(',') {
        return Err(invalid());
    }
    let zero = if text.starts_with('.') { "0" } else { "" };
    let unit = if is_number(&text) { "s" } else { "" };
    let span =
        SpanParser::new().parse_span(format!("{zero}{text}{unit}")).map_err(|_| invalid())?;
    let signed = span.to_duration(SpanRelativeTo::days_are_24_hours()).map_err(|_| invalid())?;
    Duration::try_from(signed)
        .ok()
        .filter(|duration| !duration.is_zero() && *duration <= MAX)
        .ok_or_else(|| "expected a duration above zero and under ten years".to_owned())
}

/// Formats a size to three significant digits, in binary units.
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

/// Formats a number with thousands separators.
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
    use proptest::proptest;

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
            ("4096", 4096.0),
            ("0", 0.0),
            ("64kB", 64_000.0),
            ("64K", 65_536.0),
            (".5k", 512.0),
            ("1G", 1_073_741_824.0),
            ("1T", 1_099_511_627_776.0),
        ] {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
        for text in ["", "k", "-1", "1,5M", "1.2.3", "5 kilos", "1e3", "5é", "inf", "1 5M", "5E"] {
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
            ("1.5", 1500),
            (".5s", 500),
            ("1.5s", 1500),
            ("10M", 600_000),
            ("1 hr", 3_600_000),
            ("7d", 604_800_000),
            ("1_000", 1_000_000),
            ("1000000", 1_000_000_000),
        ] {
            assert_eq!(parse_duration(text), Ok(Duration::from_millis(millis)), "{text}");
        }
        for text in [
            "",
            "0",
            "s",
            "-1",
            "1m30",
            "1:30",
            "1 2",
            "1,000s",
            "5s ago",
            "1mo",
            "3651d",
            "5 parsecs",
            "99999999999999999999d",
        ] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_that_overflow_are_refused() {
        assert!(parse_size("184467440737095516159").unwrap_err().contains("19 digits"));
        assert!(parse_size("1.84467440737095516159").unwrap_err().contains("19 digits"));
        assert!(parse_size("16777216T").unwrap_err().contains("16 EiB"));
    }

    proptest! {
        #[test]
        fn no_text_makes_a_parser_panic(
            text in r"[-+ ]?([0-9._]{0,22} ?(|[kmgtedhswy:,é]|ms|ns|mo|ib|kb|ago)){0,3}|\PC*"
        ) {
            let _ = (parse_size(&text), parse_duration(&text));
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
