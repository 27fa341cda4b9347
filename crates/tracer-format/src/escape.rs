//! Escapes untrusted text, so that it cannot control the terminal or inject markup into a report.

use std::{ffi::OsStr, fmt::Write};

/// Escapes control characters, direction overrides, the two code points that XML forbids, and bytes
/// that are not UTF-8.
pub fn bytes(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            let _ = match u32::from(character) {
                code @ (0..0x20 | 0x7f) => write!(text, "\\x{code:02x}"),
                code @ (0x80..0xa0
                | 0x61c
                | 0x200e
                | 0x200f
                | 0x2028..=0x202e
                | 0x2066..=0x2069
                | 0xfffe..=0xffff) => {
                    write!(text, "\\u{{{code:x}}}")
                }
                _ => text.write_char(character),
            };
        }
        for byte in chunk.invalid() {
            let _ = write!(text, "\\x{byte:02x}");
        }
    }
    text
}

/// Like [`bytes`], for a path or a string. Escaping twice gives the same result as escaping once.
pub fn text(text: impl AsRef<OsStr>) -> String {
    bytes(text.as_ref().as_encoded_bytes())
}

/// Escapes the text of an HTML or SVG element. The result is not safe in an attribute.
pub fn markup(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;")
}

#[cfg(test)]
mod tests {
    #[test]
    fn controls_are_spelled_out_and_letters_kept() {
        let shown = super::bytes(b"a\x1b[2J\n\xff\xc2\x9b\xe2\x80\xae\xc3\xa9");
        assert_eq!(shown, r"a\x1b[2J\x0a\xff\u{9b}\u{202e}é");
        assert_eq!(super::text(&shown), shown);
    }
}
