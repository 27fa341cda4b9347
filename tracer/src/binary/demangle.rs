//! C++ and Rust names as their authors wrote them.

/// Only a name with a mangling prefix is tried. blazesym would read a C function `w` as `wchar_t`.
pub fn demangle(name: &str) -> String {
    if !name.starts_with("_Z") && !name.starts_with("_R") {
        return name.to_owned();
    }
    let rust = rustc_demangle::try_demangle(name).ok().map(|name| format!("{name:#}"));
    let cpp = || cpp_demangle::Symbol::new(name).ok()?.demangle().ok();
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
}
