//! People get short names. The data formats, and the page on demand, have the full ones.

use crate::harness::*;

const FULL_NAME: &str = "Cache<std::__cxx11::basic_string<char, std::char_traits<char>";

#[test]
fn methods_of_a_template_are_short_for_people_and_whole_in_the_data() {
    let traced = run("", "long_names");
    let verdict = traced.process()["findings"][0]["summary"].as_str().unwrap();
    assert!(verdict.contains("from Cache<…>::remember.") && verdict.len() < 200, "{verdict}");
    for options in ["", "--tree top-down", "--tree bottom-up"] {
        let text = traced.report(options);
        assert!(text.contains("Cache<…>::prefetch") && !text.contains("basic_string"), "{text}");
    }
    for format in ["json", "folded", "speedscope"] {
        assert!(traced.report(&format!("--format {format}")).contains(FULL_NAME), "{format}");
    }
    assert!(traced.report("--format svg").contains("Cache&lt;…&gt;::remember"));
    let seen = browse(&traced.write("it.html", ""), "labels");
    let labels = seen["labels"].to_string();
    assert!(
        labels.contains("Cache<…>::remember long_names.cpp:12")
            && labels.contains("Cache<…>::prefetch"),
        "{labels}"
    );
    assert!(seen["hovers"].to_string().contains(FULL_NAME), "{seen}");
}
