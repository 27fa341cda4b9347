//! Finds a function by its symbol, or by its demangled name with as much left out as is not needed.

use std::collections::BTreeMap;

use tracer_linux::binary::{Binary, Function, demangle};

/// These are not spelt out in a mangled name.
const ABBREVIATED: [&str; 6] = ["operator", "new", "delete", "std", "allocator", "anonymous"];

fn is_word(letter: char) -> bool {
    letter.is_alphanumeric() || letter == '_'
}

/// Without what stands between these brackets, and without them.
fn without(name: &str, [open, close]: [char; 2]) -> String {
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
    without(name.trim_end_matches(" const"), ['(', ')'])
}

fn fits(demangled: &str, typed: &str) -> bool {
    let packed = |text: &str| text.replace(' ', "");
    let (typed, whole, bare) =
        (packed(typed), demangled.trim_end_matches(" const"), short(demangled));
    let forms = [demangled, whole, &without(whole, ['<', '>']), &bare, &without(&bare, ['<', '>'])];
    // A namespace, or a template's return type, may come before it.
    let ends_so = |form: &str| {
        let mut starts = form.char_indices().filter(|&(at, _)| !form[..at].ends_with(is_word));
        starts.any(|(at, _)| packed(&form[at..]) == typed)
    };
    !demangled.contains("[clone") && forms.into_iter().any(ends_so)
}

/// The functions that `typed` names, by their whole names. Its exact symbol goes before all others.
pub fn find(binary: &Binary, typed: &str) -> BTreeMap<String, Vec<Function>> {
    let bare = without(&short(typed), ['<', '>']);
    let word = bare
        .split(|it| !is_word(it))
        .filter(|it| !ABBREVIATED.contains(it))
        .max_by_key(|it| it.len());
    let mut found: BTreeMap<String, Vec<Function>> = BTreeMap::new();
    binary.symbols(|symbol, function| {
        let (Ok(symbol), Some(function)) = (str::from_utf8(symbol), function) else { return };
        let may_fit = symbol.starts_with('_') && symbol.contains(word.unwrap_or_default());
        let name = match symbol == typed {
            true => Some(symbol.to_owned()),
            false => {
                may_fit.then(|| demangle(symbol)).filter(|name| name != symbol && fits(name, typed))
            }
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
            assert!(super::fits(name, typed), "{typed}");
        }
        for typed in ["et", "Pool", "Pool<long, 4>::get", "get(int)"] {
            assert!(!super::fits(name, typed), "{typed}");
        }
    }
}
