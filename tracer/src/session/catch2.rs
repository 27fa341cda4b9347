//! Names the functions of Catch2's test cases, whose symbols have only a number, from their source.

use tracer_analysis::is_catch2_test;
use tracer_format::{model::Model, recording::Record};

use crate::source_lines;

const MACROS: [&str; 3] = ["TEST_CASE", "SCENARIO", "TEMPLATE_"];

/// Appends the quoted name of the test to each such function of a frame.
pub fn add_test_names(model: &Model, record: &mut Record) {
    let Record::Frame(frame) = record else { return };
    for symbol in frame.symbols.iter_mut().filter(|symbol| is_catch2_test(&symbol.name)) {
        let lines = source_lines::lines(model, &symbol.file).into_iter().flatten();
        if let Some(name) = last_test_name(lines.take(symbol.line as usize)) {
            symbol.name += &format!(" \"{name}\"");
        }
    }
}

/// The first string after the last of Catch2's macros.
fn last_test_name(lines: impl Iterator<Item = String>) -> Option<String> {
    let (mut name, mut is_awaited) = (None, false);
    for line in lines {
        let code = line.trim_start_matches("CATCH_");
        if MACROS.iter().any(|start| code.starts_with(start)) {
            (name, is_awaited) = (None, true);
        }
        if let Some(quoted) = line.split('"').nth(1).filter(|_| is_awaited) {
            (name, is_awaited) = (Some(quoted.to_owned()), false);
        }
    }
    name
}

#[cfg(test)]
mod tests {
    #[test]
    fn name_is_the_first_string_of_the_nearest_macro_above() {
        let source =
            ["TEST_CASE(\"a\") {", "TEST_CASE_METHOD(F,", "\"b c\", \"[tag]\") {", "f(\"d\");"];
        let name_at = |line| super::last_test_name(source.into_iter().take(line).map(String::from));
        assert_eq!([0, 1, 2, 4].map(name_at), [None, Some("a".into()), None, Some("b c".into())]);
    }
}
