//! The lines that name one stack.

use std::io::{self, Write};

use tracer_analysis::{headline_frame, in_runtime, innermost_program_frame, is_native_runtime};
use tracer_format::model::Place;

use super::layout::{WIDTH, shorten};

const MAX_CALLERS: usize = 2;

/// Writes the program's innermost function and its nearest callers.
pub fn describe_stack(
    number: usize,
    places: &[&Place],
    source: Option<String>,
    out: &mut dyn Write,
) -> io::Result<()> {
    let marker = places
        .first()
        .filter(|it| it.module.is_empty() && places.len() > 1 && it.name.starts_with('['));
    let marker = marker.map(|it| format!(" {}", it.name)).unwrap_or_default();
    let head = headline_frame(places);
    if let Some(head) = places.get(head) {
        let name = locate(head, (WIDTH - 4).saturating_sub(marker.len()));
        writeln!(out, "{number:>2}. {name}{marker}")?;
    }
    if let Some(line) = source {
        writeln!(out, "    | {}", shorten(&line, WIDTH - 6))?;
    }
    let is_native = places.iter().all(|it| it.language().is_none());
    let is_shown = |it: &&Place| {
        !in_runtime(it)
            && it.name != "_start"
            && !it.name.starts_with('[')
            && (is_native || !is_native_runtime(it))
    };
    // Of the libraries' frames inside the headline, the first and the last say the most.
    let inner = places.iter().copied().take(innermost_program_frame(places) + 1).skip(head + 1);
    let mut inner = Vec::from_iter(inner.filter(is_shown));
    let mut separator = " > ";
    if let [first, _, .., last] = inner[..] {
        (inner, separator) = (vec![first, last], " > ... > ");
    }
    list("calling", &inner, separator, out)?;
    let callers = places.iter().copied().take(head).rev().filter(is_shown);
    list("called from", &Vec::from_iter(callers.take(MAX_CALLERS)), " < ", out)
}

fn list(label: &str, places: &[&Place], separator: &str, out: &mut dyn Write) -> io::Result<()> {
    if places.is_empty() {
        return Ok(());
    }
    let max_width = (WIDTH - 16) / places.len() - 3;
    let places: Vec<_> = places.iter().map(|place| locate(place, max_width)).collect();
    writeln!(out, "    {label} {}", places.join(separator))
}

/// A function and its file and line, in at most `max_width` columns.
fn locate(place: &Place, max_width: usize) -> String {
    let file = shorten(place.file_name(), max_width / 2);
    let source = match place.line {
        _ if file.is_empty() => String::new(),
        0 => format!(" ({file})"),
        line => format!(" ({file}:{line})"),
    };
    shorten(&place.name, max_width.saturating_sub(source.chars().count())) + &source
}
