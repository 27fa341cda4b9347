//! C++ and Rust names as their authors wrote them.

use std::fmt;

/// A mangled name can refer back to its own parts, and double in length with each.
const LONGEST: usize = 64 << 10;

struct Bounded(String);

impl fmt::Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0.push_str(text);
        if self.0.len() > LONGEST { Err(fmt::Error) } else { Ok(()) }
    }
}

/// Only a name with a mangling prefix is tried. blazesym would read a C function `w` as `wchar_t`.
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
        let parts =
            "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ".chars().map(|it| format!("S_IS{it}_S{it}_E"));
        let name = |count| format!("_Z1f1aIiiE{}", String::from_iter(parts.clone().take(count)));
        assert_eq!(super::demangle(&name(1)), "f(a<int, int>, a<a<int, int>, a<int, int> >)");
        assert_eq!(super::demangle(&name(36)), name(36));
    }
}
