//! Takes apart the names that V8 and HotSpot give to the code that they compile.

use tracer_format::recording::{Language, Symbol};

/// V8 has changed the first of these several times.
const V8_KINDS: [&str; 6] =
    ["JS", "LazyCompile", "Function", "InterpretedFunction", "Script", "Eval"];
/// The marks of V8's interpreter and compilers.
const V8_TIERS: [char; 5] = ['~', '^', '+', '*', '\''];

/// Any other name stays as it is, and has no language.
pub fn parse(name: &str) -> (Option<Language>, Symbol) {
    let javascript = javascript(name).map(|it| (Some(Language::JavaScript), it));
    let java = || java(name).map(|it| (Some(Language::Java), it));
    javascript.or_else(java).unwrap_or_else(|| (None, Symbol::named(name.into())))
}

/// As in `JS:*remember /srv/app.js:3:18`. The line is the one on which the function begins.
fn javascript(name: &str) -> Option<Symbol> {
    let (_, rest) = name.split_once(':').filter(|(kind, _)| V8_KINDS.contains(kind))?;
    let rest = rest.trim_start_matches(V8_TIERS);
    // Both the function's name and the path may have spaces.
    let path_start = [" /", " file://", " node:"].into_iter().filter_map(|it| rest.find(it)).min();
    let (function, place) = rest.split_at(path_start.or(rest.rfind(' ')).unwrap_or(rest.len()));
    let mut parts = place.trim_start().trim_start_matches("file://").rsplitn(3, ':').skip(1);
    let line = parts.next().and_then(|line| line.parse().ok()).unwrap_or(0);
    Some(Symbol {
        name: if function.is_empty() { "<anonymous>" } else { function }.into(),
        file: parts.next().unwrap_or_default().into(),
        line,
    })
}

/// As in `void app.Cache.remember(int, java.lang.String)`.
fn java(name: &str) -> Option<Symbol> {
    let (signature, _) = name.strip_suffix(')')?.split_once('(')?;
    let (_, method) = signature.split_once(' ')?;
    (method.contains('.') && !method.contains(' ')).then(|| Symbol::named(method.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(name: &str) -> String {
        let (language, Symbol { name, file, line }) = parse(name);
        format!("{}|{name}|{file}|{line}", language.map_or("", Language::module))
    }

    #[test]
    fn function_has_one_name_in_every_tier() {
        for name in ["JS:~get a /my app/b.js:3:18", "LazyCompile:*get a file:///my app/b.js:3:18"] {
            assert_eq!(parsed(name), "[javascript]|get a|/my app/b.js|3");
        }
        assert_eq!(parsed("JS:^ node:buffer:10:1"), "[javascript]|<anonymous>|node:buffer|10");
        assert_eq!(parsed("void a.B.keep(int, byte[])"), "[java]|a.B.keep||0");
    }

    #[test]
    fn other_code_keeps_its_name() {
        for name in ["Builtin:ArrayPush", "Interpreter", "StubRoutines (1)", "JS"] {
            assert_eq!(parsed(name), format!("|{name}||0"));
        }
    }
}
