//! Demangles C++ and Rust names.

use std::fmt;

/// A mangled name can refer back to its own parts, and each reference can double the output.
const MAX_LEN: usize = 64 << 10;

struct Bounded(String);

impl fmt::Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0.push_str(text);
        if self.0.len() > MAX_LEN { Err(fmt::Error) } else { Ok(()) }
    }
}

/// Only names with a mangling prefix are demangled. blazesym's demangler would turn a C function
/// named `w` into `wchar_t`.
pub fn demangle(name: &str) -> String {
    if !name.starts_with("_Z") && !name.starts_with("_R") {
        return name.to_owned();
    }
    let rust = rustc_demangle::try_demangle(name).ok().map(|name| format!("{name:#}"));
    let cpp = || {
        let (symbol, mut whole) = (cpp_demangle::Symbol::new(name).ok()?, Bounded(String::new()));
        symbol.structured_demangle(&mut whole, &Default::default()).ok().map(|()| whole.0)
    };
    rust.or_else(cpp).unwrap_or_else(|| name.to_owned())
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_mangled_names_are_demangled() {
        let names = ["w", "f", "_Z1fi", "_ZN3app4main17h0123456789abcdefE", "_Rubbish"]
            .map(super::demangle);
        assert_eq!(names, ["w", "f", "f(int)", "app::main", "_Rubbish"]);
    }

    #[test]
    fn name_that_doubles_with_each_part_stays_mangled() {
        let parts = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ"
            .chars()
            .map(|digit| format!("S_IS{digit}_S{digit}_E"));
        let name = |count| format!("_Z1f1aIiiE{}", String::from_iter(parts.clone().take(count)));
        assert_eq!(super::demangle(&name(1)), "f(a<int, int>, a<a<int, int>, a<int, int> >)");
        assert_eq!(super::demangle(&name(36)), name(36));
    }
}
