//! Recognizes the test in which a block was allocated, from the frames of its stack.

use tracer_format::model::Place;

use crate::runtime::in_runtime;

/// The prefixes of the functions that Catch2's `TEST_CASE` defines, in its versions 3, 2.13 and
/// before. They are numbered, and the test's name is only in its source.
const CATCH2_FUNCTIONS: [&str; 3] =
    ["CATCH2_INTERNAL_TEST_", "C_A_T_C_H_T_E_S_T_", "____C_A_T_C_H____T_E_S_T____"];

/// `places` run from the root to the leaf. `thread` is the name of the allocating thread.
pub fn test_name(places: &[&Place], thread: &str) -> Option<String> {
    let in_frame = |place: &&Place| gtest(&place.name).or_else(|| catch2(place));
    places.iter().find_map(in_frame).or_else(|| rust_harness(places, thread))
}

/// gtest defines the class `Suite_Name_Test`, and asks that neither part have an underscore.
fn gtest(function: &str) -> Option<String> {
    let (class, _) = function.split_once("::TestBody")?;
    let class = class.split('<').next()?.rsplit("::").next()?;
    let (suite, name) = class.strip_suffix("_Test")?.split_once('_')?;
    Some(format!("{suite}.{name}"))
}

/// Whether this is the function of a Catch2 test case.
pub fn is_catch2_test(function: &str) -> bool {
    CATCH2_FUNCTIONS.iter().any(|prefix| function.contains(prefix))
}

fn catch2(place: &Place) -> Option<String> {
    let function = Some(&place.name).filter(|name| is_catch2_test(name))?;
    // The recorder adds the name if it can read the source.
    let name = function.split_once(" \"").and_then(|(_, rest)| rest.strip_suffix('"'));
    Some(match (name, place.line) {
        (Some(name), _) => name.to_owned(),
        (None, 0) => function.clone(),
        (None, line) => format!("at {}:{line}", place.file_name()),
    })
}

/// The harness calls a closure that is named after the test. It also names the thread so, but the
/// kernel keeps only 15 bytes of that.
fn rust_harness(places: &[&Place], thread: &str) -> Option<String> {
    let is_entry = |place: &&Place| place.name.starts_with("test::__rust_begin_short_backtrace");
    let inner = &places[places.iter().position(is_entry)? + 1..];
    let Some(function) = inner.iter().find(|place| !in_runtime(place)) else {
        return Some(thread.to_owned());
    };
    let path = function.name.split("::{").next()?;
    Some(path.split_once("::").map_or(path, |(_, in_crate)| in_crate).to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name_of(frames: &[&str]) -> Option<String> {
        let place =
            |name: &&str| Place { file: "/src/a.cpp".into(), line: 7, ..Place::marker(name) };
        let places: Vec<_> = frames.iter().map(place).collect();
        test_name(&places.iter().collect::<Vec<_>>(), "tests::by_threa")
    }

    #[test]
    fn each_harness_is_recognized_by_its_frames() {
        let entry = "test::__rust_begin_short_backtrace";
        let call = "core::ops::function::FnOnce::call_once";
        for (frames, name) in [
            (&["main", "Parser_Rejects_Test::TestBody()", "f"][..], "Parser.Rejects"),
            (&["app::(anonymous namespace)::A_b_c_Test::TestBody()"], "A.b_c"),
            (&["Typed_Grows_Test<std::pair<int, a_b> >::TestBody()"], "Typed.Grows"),
            (&["CATCH2_INTERNAL_TEST_2() \"it \"works\"\""], "it \"works\""),
            (&["C_A_T_C_H_T_E_S_T_0()", "f"], "at a.cpp:7"),
            (&[entry, call, "app::tests::leaks::{{closure}}", "app::f"], "tests::leaks"),
            (&[entry, call, "app::leaks::{closure#0}"], "leaks"),
            (&[entry, call, "alloc::vec::from_elem"], "tests::by_threa"),
        ] {
            assert_eq!(name_of(frames).as_deref(), Some(name));
        }
        assert_eq!(name_of(&["main", "testing::Test::Run()", "app::TestBody()"]), None);
    }
}
