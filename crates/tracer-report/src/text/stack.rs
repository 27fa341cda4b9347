//! The lines that name one stack.

use std::io::{self, Write};

use tracer_analysis::{headline_frame, in_runtime, innermost_program_frame, is_native_runtime};
use tracer_format::{model::Place, names::fit};

use super::layout::{WIDTH, list};

const MAX_CALLERS: usize = 6;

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
        writeln!(out, "    | {}", fit(&line, WIDTH - 6))?;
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
    let mut separator = ">";
    if let [first, _, .., last] = inner[..] {
        (inner, separator) = (vec![first, last], "> ... >");
    }
    let locate = |place: &&Place| locate(place, WIDTH - 16);
    list(out, "calling", separator, &Vec::from_iter(inner.iter().map(locate)))?;
    let callers = Vec::from_iter(places.iter().copied().take(head).rev().filter(is_shown));
    let mut shown = Vec::from_iter(callers.iter().take(MAX_CALLERS).map(locate));
    shown.extend(
        (callers.len() > MAX_CALLERS).then(|| format!("{} more", callers.len() - MAX_CALLERS)),
    );
    list(out, "called from", "<", &shown)
}

/// A function and its file and line, in at most `max_width` columns unless one word is longer.
fn locate(place: &Place, max_width: usize) -> String {
    let file = fit(place.file_name(), max_width / 2);
    let source = match place.line {
        _ if file.is_empty() => String::new(),
        0 => format!(" ({file})"),
        line => format!(" ({file}:{line})"),
    };
    format!(
        "{}{source}",
        fit(&place.short_name(), max_width.saturating_sub(source.chars().count()))
    )
}
