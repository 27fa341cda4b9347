//! Finds a function by its symbol or by its demangled name. Namespaces, template arguments and
//! parameters may be omitted.

use std::collections::BTreeMap;

use tracer_linux::binary::{Binary, Function, demangle};

/// Words that a mangled name abbreviates, so that they cannot be searched for in a symbol.
const ABBREVIATED: [&str; 6] = ["operator", "new", "delete", "std", "allocator", "anonymous"];

fn is_word(letter: char) -> bool {
    letter.is_alphanumeric() || letter == '_'
}

/// Removes each pair of these brackets, with its contents.
fn strip_brackets(name: &str, [open, close]: [char; 2]) -> String {
    let mut depth = 0u32;
    let outside = name.chars().filter(|&letter| {
        let before = depth;
        depth = (depth + u32::from(letter == open)).saturating_sub(u32::from(letter == close));
        before == 0 && depth == 0
    });
    outside.collect()
}

/// A demangled name without its parameters.
pub fn short(name: &str) -> String {
    strip_brackets(name.trim_end_matches(" const"), ['(', ')'])
}

/// Whether the name that the user `typed` refers to the function `demangled`.
fn name_matches(demangled: &str, typed: &str) -> bool {
    let packed = |text: &str| text.replace(' ', "");
    let (typed, whole, bare) =
        (packed(typed), demangled.trim_end_matches(" const"), short(demangled));
    let forms = [
        demangled,
        whole,
        &strip_brackets(whole, ['<', '>']),
        &bare,
        &strip_brackets(&bare, ['<', '>']),
    ];
    // The typed name may omit a leading namespace, or a template's return type.
    let ends_with_typed = |form: &str| {
        let mut starts = form.char_indices().filter(|&(at, _)| !form[..at].ends_with(is_word));
        starts.any(|(at, _)| packed(&form[at..]) == typed)
    };
    !demangled.contains("[clone") && forms.into_iter().any(ends_with_typed)
}

/// The functions that `typed` matches, keyed by full name. If a symbol matches exactly, only that
/// symbol is returned.
pub fn find(binary: &Binary, typed: &str) -> BTreeMap<String, Vec<Function>> {
    let bare = strip_brackets(&short(typed), ['<', '>']);
    // Demangling is slow, so only symbols that contain the longest typed word are demangled.
    let word = bare
        .split(|it| !is_word(it))
        .filter(|it| !ABBREVIATED.contains(it))
        .max_by_key(|it| it.len());
    let mut found: BTreeMap<String, Vec<Function>> = BTreeMap::new();
    binary.symbols(|symbol, function| {
        let (Ok(symbol), Some(function)) = (str::from_utf8(symbol), function) else { return };
        let may_match = symbol.starts_with('_') && symbol.contains(word.unwrap_or_default());
        let name = match symbol == typed {
            true => Some(symbol.to_owned()),
            false => may_match
                .then(|| demangle(symbol))
                .filter(|name| name != symbol && name_matches(name, typed)),
        };
        if let Some(same) = name.map(|name| found.entry(name).or_default()) {
            same.extend((!same.contains(&function)).then_some(function));
        }
    });
    found.remove_entry(typed).map_or(found, |exact| [exact].into())
}

#[cfg(test)]
mod tests {
    #[test]
    fn parameters_templates_and_namespaces_may_be_left_out() {
        let name = "void* app::Pool<int, 4>::get(unsigned long) const";
        for typed in [
            "get",
            "Pool::get",
            "Pool::get(unsigned long)",
            "app::Pool<int,4>::get",
            "Pool<int, 4>::get(unsigned long)",
        ] {
            assert!(super::name_matches(name, typed), "{typed}");
        }
        for typed in ["et", "Pool", "Pool<long, 4>::get", "get(int)"] {
            assert!(!super::name_matches(name, typed), "{typed}");
        }
    }
}
