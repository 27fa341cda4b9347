//! Files of `leak:PATTERN` lines, as LeakSanitizer and heaptrack read them.

use tracer_format::{
    escape,
    model::{Model, Place},
};

const MAX_PATTERNS: usize = 10_000;

#[derive(Clone, Debug)]
pub struct Suppression {
    pub file: String,
    pub line: usize,
    pub pattern: String,
}

/// Parses a suppression file. `file` is the name to give in messages.
pub fn parse(file: &str, text: &str) -> Result<Vec<Suppression>, String> {
    let lines = (1..)
        .zip(text.lines().map(str::trim))
        .filter(|(_, text)| !text.is_empty() && !text.starts_with('#'));
    let all = lines.map(|(line, text)| {
        let (kind, pattern) =
            text.split_once(':').map_or(("", ""), |(kind, pattern)| (kind.trim(), pattern.trim()));
        let wrong = |fix| Err(format!("{file}, line {line}: {fix}"));
        if !kind.eq_ignore_ascii_case("leak") {
            return wrong("expected leak:PATTERN, or # for a comment");
        }
        if pattern.is_empty() {
            return wrong(
                "there is no pattern; give part of a function's, source file's or library's name",
            );
        }
        if pattern.contains(" #") || pattern.contains("\t#") {
            return wrong(
                "a comment here would be part of the pattern; put it on a line of its own",
            );
        }
        Ok(Suppression { file: escape::text(file), line, pattern: escape::text(pattern) })
    });
    let all = all.collect::<Result<Vec<_>, _>>()?;
    if all.len() > MAX_PATTERNS {
        Err(format!("{file} has more than {MAX_PATTERNS} patterns; join some with *"))
    } else {
        Ok(all)
    }
}

impl Suppression {
    /// Whether the pattern matches any frame's function, source file, or executable or library.
    pub fn covers(&self, model: &Model, places: &[&Place]) -> bool {
        let is_match = |text: &str| !text.is_empty() && matches(&self.pattern, text);
        let by_path = |place: &Place| {
            self.pattern.contains('/') && model.stacks.paths(&place.module).any(is_match)
        };
        places.iter().any(|place| {
            is_match(&place.name)
                || is_match(&place.file)
                || is_match(&place.module)
                || by_path(place)
        })
    }
}

/// A pattern matches anywhere in the text. `*` is a wildcard, and `^` and `$` are anchors.
fn matches(pattern: &str, mut text: &str) -> bool {
    let (from_start, pattern) =
        pattern.strip_prefix('^').map_or((false, pattern), |rest| (true, rest));
    let (to_end, pattern) = pattern.strip_suffix('$').map_or((false, pattern), |rest| (true, rest));
    let mut parts = pattern.split('*').enumerate().peekable();
    while let Some((index, part)) = parts.next() {
        let rest = match (from_start && index == 0, to_end && parts.peek().is_none()) {
            (true, true) => (text == part).then_some(""),
            (true, false) => text.strip_prefix(part),
            (false, true) => text.ends_with(part).then_some(""),
            (false, false) => text.split_once(part).map(|(_, rest)| rest),
        };
        let Some(rest) = rest else { return false };
        text = rest;
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pattern_matches_anywhere_unless_it_is_anchored() {
        for pattern in
            ["Cache", "^app::", "add(int)$", "app*add", "^app::Cache::add(int)$", "*", "^a*t)$"]
        {
            assert!(matches(pattern, "app::Cache::add(int)"), "{pattern}");
        }
        for pattern in ["cache", "^Cache", "add$", "add*app", "^app$", "(int)*)$"] {
            assert!(!matches(pattern, "app::Cache::add(int)"), "{pattern}");
        }
    }

    #[test]
    fn error_names_the_invalid_line() {
        let good = parse("f", "# known\n\n  Leak : app::load \nleak:libx.so").unwrap();
        assert_eq!(
            good.iter().map(|it| (it.line, &*it.pattern)).collect::<Vec<_>>(),
            [(3, "app::load"), (4, "libx.so")]
        );
        for wrong in ["app::load", "race:load", "leak:", "leak:load # why"] {
            assert!(
                parse("f", &format!("leak:a\n{wrong}")).unwrap_err().starts_with("f, line 2: "),
                "{wrong}"
            );
        }
    }
}
