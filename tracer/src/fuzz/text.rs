//! Fuzz targets for the parsers of text that users write.

use tracer_analysis::suppress;
use tracer_capture::allocator::pool;
use tracer_format::{
    escape,
    model::{Model, Place},
    recording::Start,
    units,
};
use tracer_linux::files;

/// Parses the input as a size, as a duration and as a `--pool` value.
pub fn sizes(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    if let Ok(bytes) = units::parse_size(&text) {
        assert!(bytes >= 0.0 && bytes.is_finite(), "{bytes}");
        let shown = units::size(bytes as u64);
        let is_near = |again: f64| (again - bytes).abs() <= 1.0 + bytes / 100.0;
        assert!(units::parse_size(&shown).map_or(bytes > 1e15, is_near), "{bytes} as {shown}");
    }
    if let Ok(duration) = units::parse_duration(&text) {
        assert!(!duration.is_zero());
        units::duration(duration.as_nanos() as u64);
    }
    let _ = pool::parse(&text);
}

/// Parses the input as a suppression file in any supported encoding. Each line is also used as a
/// function name to match against.
pub fn suppressions(input: &[u8]) {
    let Some(text) = files::decode(input) else { return };
    let Ok(all) = suppress::parse("fuzzed", &text) else { return };
    let model = Model::new(Start::unknown());
    let places: Vec<_> = text.lines().map(|line| Place::marker(&escape::text(line))).collect();
    for suppression in all {
        assert_eq!(escape::text(&suppression.pattern), suppression.pattern);
        let covers = suppression.covers(&model, &Vec::from_iter(&places));
        assert!(covers || suppression.pattern.contains(['^', '$']), "{suppression:?}");
    }
}
