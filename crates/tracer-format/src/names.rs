//! Shortens the names of functions and types for people. The data formats keep the full names.

use std::borrow::Cow;

const ELLIPSIS: &str = "…";
/// Template arguments up to this length say more than they cost, as in `vector<int>`.
const MAX_KEPT_ARGUMENTS: usize = 12;
/// A type keeps its outer arguments for as long as it fits into this.
const MAX_TYPE_WIDTH: usize = 56;
/// Demanglers refuse names that nest more deeply.
const MAX_NESTING: usize = 256;

fn is_in_word(letter: char) -> bool {
    letter.is_alphanumeric() || letter == '_'
}

fn width(text: &str) -> usize {
    text.chars().count()
}

/// The length of the name of a C++ operator that `text` begins with, whose brackets do not pair up.
fn operator_len(text: &str) -> Option<usize> {
    let rest = text.strip_prefix("operator")?;
    let symbols = ["<=>", "<<=", ">>=", "->*", "<<", ">>", "<=", ">=", "->", "()", "[]", "<", ">"];
    Some("operator".len() + symbols.into_iter().find(|it| rest.starts_with(it))?.len())
}

/// A name as a sequence of pieces. A piece is a character, an operator, or a pair of brackets with their
/// contents. Returns `None` if the brackets do not pair up.
fn pieces(name: &str) -> Option<Vec<&str>> {
    let (mut pieces, mut closers, mut start, mut at) = (Vec::new(), Vec::new(), 0, 0);
    while let Some(letter) = name[at..].chars().next() {
        let rest = &name[at..];
        // Rust's older mangling has `.>` for an arrow.
        let unpaired =
            operator_len(rest).or((rest.starts_with("->") || rest.starts_with(".>")).then_some(2));
        match "<({[".find(letter) {
            _ if unpaired.is_some() => {}
            Some(kind) if closers.len() < MAX_NESTING => closers.push(b">)}]"[kind] as char),
            _ if "<({[>)}]".contains(letter) => (closers.pop()? == letter).then_some(())?,
            _ => {}
        }
        at += unpaired.unwrap_or(letter.len_utf8());
        if closers.is_empty() {
            pieces.push(&name[std::mem::replace(&mut start, at)..at]);
        }
    }
    closers.is_empty().then_some(pieces)
}

fn inside(piece: &str, opener: char) -> Option<&str> {
    piece.strip_prefix(opener)?.get(..piece.len().checked_sub(2)?)
}

/// A C++ or Rust function without its return type, its parameters and any long arguments of templates, as
/// in `Cache<…>::remember`. A name of any other form stays as it is.
pub fn function(name: &str) -> Cow<'_, str> {
    let short = name.contains(['<', '(', '{']).then(|| short_function(name)).flatten();
    short.filter(|it| !it.is_empty()).map_or(name.into(), Cow::Owned)
}

fn short_function(name: &str) -> Option<String> {
    let (mut short, mut has_parameters) = (String::new(), false);
    let (mut own_start, mut is_operator) = (0, false);
    for piece in pieces(&name.replace("{{closure}}", "{closure}"))? {
        let follows_name =
            short.ends_with(|it| is_in_word(it) || ">}]".contains(it)) || is_operator;
        match (inside(piece, '<'), inside(piece, '('), inside(piece, '{')) {
            (Some(arguments), ..)
                if follows_name || short.ends_with("::") && !arguments.starts_with("impl ") =>
            {
                short.truncate(short.trim_end_matches([':', ' ']).len());
                let is_kept = arguments.len() <= MAX_KEPT_ARGUMENTS && !arguments.contains('<');
                short += &format!("<{}>", if is_kept { arguments } else { ELLIPSIS });
            }
            // Rust's `<T as Trait>::method` and `<impl Trait for T>::method` are methods of `T`.
            (Some(implementation), ..) if short.is_empty() || short.ends_with("::") => {
                let parts = pieces(implementation)?;
                let position = |word: &str| {
                    let word = Vec::from_iter(word.split_inclusive(|_| true));
                    parts.windows(word.len()).position(|it| it == word)
                };
                let start =
                    position(" for ").map(|at| at + 5).or(position("impl ").map(|at| at + 5));
                let own = parts.get(start.unwrap_or(0)..position(" as ").unwrap_or(parts.len()))?;
                short =
                    if name == piece { piece.into() } else { type_within(&own.concat(), 0).into() };
            }
            (_, Some(parameters), _) if follows_name && parameters != "anonymous namespace" => {
                short.drain(..std::mem::take(&mut own_start));
                (has_parameters, is_operator) = (true, false);
            }
            (.., Some(closure))
                if closure.starts_with("lambda") || closure.starts_with("closure") =>
            {
                let kind = if closure.starts_with("lambda") { "{lambda}" } else { "{closure}" };
                match short.strip_suffix("::").filter(|it| it.ends_with(kind)) {
                    Some(outer) => short.truncate(outer.len()),
                    None => short += kind,
                }
            }
            _ => {
                is_operator |= piece.len() > 1 && piece.starts_with("operator")
                    || short.ends_with("operator") && !piece.starts_with(is_in_word);
                short += piece;
                if piece == " " && !is_operator && !has_parameters {
                    own_start = short.len();
                }
            }
        }
    }
    let short = short
        .replace("(anonymous namespace)::", "")
        .replace("[abi:cxx11]", "")
        .replace(" const::", "::");
    let short = short.strip_suffix(" const").filter(|_| has_parameters).unwrap_or(&short);
    Some(short.replace("{lambda}::operator()", "{lambda}"))
}

/// A type or a variable, with the inner arguments of its templates left out if it is long.
pub fn of_type(name: &str) -> Cow<'_, str> {
    type_within(name, MAX_TYPE_WIDTH)
}

pub fn type_within(name: &str, max_width: usize) -> Cow<'_, str> {
    if width(name) <= max_width || !name.contains('<') {
        return name.into();
    }
    let fits =
        (1..=2).rev().filter_map(|depth| to_depth(name, depth)).find(|it| width(it) <= max_width);
    fits.or_else(|| to_depth(name, 0)).map_or(name.into(), Cow::Owned)
}

/// Keeps the template arguments of the outer `depth` levels.
fn to_depth(name: &str, depth: usize) -> Option<String> {
    let shorten = |piece: &str| match inside(piece, '<') {
        Some(arguments) if depth > 0 => {
            Some(format!("<{}>", to_depth(arguments, depth - 1)?.trim_end()))
        }
        Some(arguments) if arguments.len() > MAX_KEPT_ARGUMENTS => Some(format!("<{ELLIPSIS}>")),
        _ => Some(piece.into()),
    };
    pieces(name)?.into_iter().map(shorten).collect()
}

/// Leaves whole words out of the middle of a text until it fits. The end of a name says more than its
/// start, so it is kept first. A text of one word stays as it is.
pub fn fit(text: &str, max_width: usize) -> Cow<'_, str> {
    if width(text) <= max_width {
        return text.into();
    }
    let letters = Vec::from_iter(text.chars());
    let is_boundary = |&at: &usize| {
        !(is_in_word(letters[at - 1]) && is_in_word(letters[at]))
            && letters[at - 1..=at] != [':', ':']
    };
    let boundaries = || (1..letters.len()).filter(is_boundary);
    let last_word = boundaries().rfind(|&at| is_in_word(letters[at]));
    let tail = boundaries()
        .find(|at| letters.len() - at <= max_width * 2 / 3)
        .into_iter()
        .chain(last_word)
        .min();
    let Some(tail) = tail else { return text.into() };
    let room = max_width.saturating_sub(letters.len() - tail + 1);
    let head = boundaries().rfind(|&at| at <= room).unwrap_or(0);
    format!(
        "{}{ELLIPSIS}{}",
        String::from_iter(&letters[..head]),
        String::from_iter(&letters[tail..])
    )
    .into()
}

#[cfg(test)]
mod tests {
    use super::*;

    const STRING: &str =
        "std::__cxx11::basic_string<char, std::char_traits<char>, std::allocator<char> >";

    #[test]
    fn cpp_function_loses_its_return_type_parameters_and_long_arguments() {
        for (name, short) in [
            ("Cache<STRING, std::map<STRING, int> >::remember()", "Cache<…>::remember"),
            ("Pool<int>::get(unsigned long) const", "Pool<int>::get"),
            ("std::vector<STRING > app::load<STRING >(int)", "app::load<…>"),
            ("unsigned long (anonymous namespace)::count<char>(void (*)(int))", "count<char>"),
            ("bool operator< <STRING >(Key const&, Key const&)", "operator<<…>"),
            ("Log::operator<<(STRING const&)", "Log::operator<<"),
            ("Task::operator()(int)", "Task::operator()"),
            ("Key::operator==(Key const&) const", "Key::operator=="),
            ("operator new[](unsigned long)", "operator new[]"),
            ("run(int)::{lambda(STRING)#1}::operator()(STRING) const", "run::{lambda}"),
            ("name[abi:cxx11](int) [clone .cold]", "name [clone .cold]"),
        ] {
            assert_eq!(function(&name.replace("STRING", STRING)), short);
        }
    }

    #[test]
    fn rust_function_loses_its_generics_traits_and_nested_closures() {
        for (name, short) in [
            ("<app::Cache<K, alloc::vec::Vec<V>> as core::ops::Drop>::drop", "app::Cache<…>::drop"),
            (
                "app::serve::<fn() -> u8, app::Handler>::{closure#0}::{closure#1}",
                "app::serve<…>::{closure}",
            ),
            ("app::main::{{closure}}::{{closure}}", "app::main::{closure}"),
            (
                "app::wire::<impl serde::Serialize for app::Order>::serialize",
                "app::Order::serialize",
            ),
            ("<app::Job<fn(u8) .> app::Done> as app::Run>::run", "app::Job<…>::run"),
            ("<app::Cache<u8>>::insert", "app::Cache<u8>::insert"),
        ] {
            assert_eq!(function(name), short);
        }
    }

    #[test]
    fn other_names_stay() {
        for name in [
            "main",
            "main.(*Server).Run",
            "<module>",
            "f.<locals>.g",
            "a<b",
            "x)y(",
            "[stack lost]",
            "()",
        ] {
            assert_eq!(function(name), name);
        }
    }

    #[test]
    fn type_loses_its_innermost_arguments_first() {
        let name = format!("std::pair<long, {STRING} >");
        assert_eq!(of_type(&name), "std::pair<long, std::__cxx11::basic_string<…>>");
        assert_eq!([type_within(&name, 20), type_within(&name, 200)], ["std::pair<…>", &name]);
    }

    #[test]
    fn text_is_cut_only_between_words() {
        assert_eq!(
            fit("server::protocol::Decoder::read_frame", 30),
            "server::…Decoder::read_frame"
        );
        assert_eq!(fit("one::a_word_that_is_too_long", 10), "…a_word_that_is_too_long");
        assert_eq!(fit("a_word_that_is_too_long", 10), "a_word_that_is_too_long");
    }
}
