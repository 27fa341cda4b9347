//! Folded stacks, `root;...;leaf VALUE`, for flame graph tools.

use std::{
    borrow::Cow,
    collections::BTreeMap,
    io::{self, Write},
};

use tracer_format::model::{Model, Place};

use super::{
    Options,
    weights::{WeightedStack, Weights},
};

pub fn write(model: &Model, options: &Options, out: &mut dyn Write) -> io::Result<()> {
    lines(model, options, |place| place.name.as_str().into())
        .iter()
        .try_for_each(|line| writeln!(out, "{line}"))
}

pub fn lines(model: &Model, options: &Options, name_of: fn(&Place) -> Cow<str>) -> Vec<String> {
    let weights = Weights::new(model, options);
    let several = model.processes().nth(1).is_some();
    let mut lines: BTreeMap<String, u64> = BTreeMap::new();
    for process in model.processes() {
        for WeightedStack { thread, places, value } in weights.stacks(process) {
            let labels = [
                several.then(|| process.label()),
                options.per_thread.then(|| model.thread(thread).label()),
            ];
            let names =
                labels.into_iter().flatten().map(Cow::Owned).chain(places.into_iter().map(name_of));
            let sum = lines.entry(stack(names)).or_default();
            *sum = sum.saturating_add(value);
        }
    }
    let mut lines: Vec<_> = lines
        .into_iter()
        .filter(|&(_, value)| value > 0)
        .map(|(stack, value)| format!("{stack} {value}"))
        .collect();
    // Sort again, because lines and stacks order differently when a name contains a space.
    lines.sort_unstable();
    lines
}

pub fn stack(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    names.into_iter().map(|name| frame(name.as_ref())).collect::<Vec<_>>().join(";")
}

/// Sanitizes a frame's name, since the format has no escapes. Parsers split at `;`, take a leading
/// `#` for a comment, and take a number at the end of a name for the first of two values.
fn frame(name: &str) -> String {
    let mut name = name.trim().replace(';', ":");
    if name.is_empty() || name.starts_with('#') {
        name.insert(0, '_');
    }
    if let Some((start, last)) = name.rsplit_once(' ')
        && last.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.')
    {
        return format!("{start}_{last}");
    }
    name
}

#[cfg(test)]
mod tests {
    #[test]
    fn names_cannot_be_mistaken_for_syntax() {
        let names = ["a;b", "# note", "worker 12", " ", "f(int, char)"].map(super::frame);
        assert_eq!(names, ["a:b", "_# note", "worker_12", "_", "f(int, char)"]);
    }
}
