//! An interactive flame graph, drawn by inferno.

use std::{
    borrow::Cow,
    io::{self, Write},
};

use inferno::flamegraph::{
    self,
    color::{BackgroundColor, Color, PaletteMap},
};
use rustc_hash::FxHashSet;
use tracer_format::{
    amount::about,
    escape,
    model::{Model, Place},
    units::{count, duration, size},
};

use super::{Options, folded, weights::Weights};

/// inferno multiplies a difference by 150 to pick its colour.
const MAX_DRAWN: u128 = i64::MAX as u128 / 150;

pub fn write(model: &Model, options: &Options, out: &mut dyn Write) -> io::Result<()> {
    let (lines, weights) = (folded::lines(model, options, label), Weights::new(model, options));
    let (unit, sampled) = (weights.unit(), weights.is_estimated());
    let values = lines.iter().filter_map(|line| line.rsplit(' ').next()?.parse().ok());
    let total = values.fold(0, u64::saturating_add);
    let total = match unit {
        "bytes" => size(total),
        "microseconds" => duration(total.saturating_mul(1000)),
        "blocks" => format!("{} blocks", count(total)),
        _ => count(total),
    };
    let total = if weights.is_unknown() {
        "not traced".into()
    } else {
        format!("{}{total}", about(sampled))
    };
    let title = format!("{}: {total}", weights.title());
    let mut notes = match &model.processes().collect::<Vec<_>>()[..] {
        [process] => vec![process.label()],
        all => vec![format!("{} processes", all.len())],
    };
    notes.extend(options.filter.describe().map(|it| format!("only {it}")));
    notes.extend((!options.suppressions.is_empty()).then(|| "without what is suppressed".into()));
    notes.extend(sampled.then(|| "estimated from samples".into()));
    notes.extend(model.is_truncated().then(|| "the recording is cut short".into()));
    let unit = format!("{unit}{}", if sampled { ", estimated" } else { "" });
    draw(&lines, title, notes.join(" · "), &unit, out)
}

/// A frame shows the start of its label, and the whole label on hover. So the full name follows a short
/// one that leaves something out.
fn label(place: &Place) -> Cow<'_, str> {
    match place.short_name() {
        short if short.contains('…') => format!("{short} = {}", place.name).into(),
        short => short,
    }
}

/// Lines with two values give a differential graph.
pub fn draw(
    lines: &[String],
    title: String,
    subtitle: String,
    unit: &str,
    out: &mut dyn Write,
) -> io::Result<()> {
    let mut options = flamegraph::Options::default();
    let mut palette = PaletteMap::default();
    let stacks = lines.iter().filter_map(|line| Some(line.rsplit_once(' ')?.0));
    for name in stacks.flat_map(|it| it.split(';')).chain([""]).collect::<FxHashSet<_>>() {
        palette.insert(name, colour(name));
    }
    options.palette_map = Some(&mut palette);
    options.bgcolors = Some(BackgroundColor::Flat(Color { r: 250, g: 250, b: 248 }));
    (options.title, options.subtitle, options.count_name) = (title, Some(subtitle), unit.into());
    (options.deterministic, options.frame_height) = (true, 18);
    options.text_truncate_direction = flamegraph::TextTruncateDirection::Right;
    let values = lines
        .iter()
        .flat_map(|line| line.rsplit(' ').take(2).filter_map(|it| it.parse::<u64>().ok()));
    if values.map(u128::from).sum::<u128>() > MAX_DRAWN {
        return Err(io::Error::other("its figures are too large to draw"));
    }
    if lines.iter().all(|line| line.ends_with(" 0")) {
        // inferno returns an error if all values are zero.
        let title = escape::markup(&options.title);
        let style = r#"x="50%" y="36" text-anchor="middle" font-family="sans-serif""#;
        return writeln!(
            out,
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="1200" height="60" total_samples="0"><text {style}>{title}. There is nothing to draw.</text></svg>"#
        );
    }
    flamegraph::from_lines(&mut options, lines.iter().map(String::as_str), out)
}

/// Picks a colour that is light enough for black text. Some of inferno's own colours are too dark.
fn colour(name: &str) -> Color {
    let [one, other, ..] = crc32fast::hash(name.as_bytes()).to_le_bytes();
    match name {
        _ if name.is_empty() || name.starts_with('[') => Color { r: 200, g: 205, b: 214 },
        _ if name.ends_with("_[k]") => Color { r: 150, g: 190 + one % 30, b: 230 },
        _ => Color { r: 248, g: 155 + one % 70, b: 105 + other % 30 },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn difference_is_drawn_or_refused_however_large() {
        let draw = |bytes: u128| {
            let lines = [format!("a 0 {bytes}"), format!("b {} {}", bytes / 400, bytes / 200)];
            draw(&lines, String::new(), String::new(), "bytes", &mut io::sink())
        };
        assert!(draw(MAX_DRAWN / 100 * 99).is_ok());
        assert!(draw(MAX_DRAWN / 100 * 140).is_err());
    }
}
