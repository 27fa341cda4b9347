//! Reads the text files that users write: settings, secrets, certificates and suppressions.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

const MAX_TEXT_BYTES: u64 = 1 << 20;

/// Reads a file of at most 1 MiB and decodes it as [`decode`] does.
pub fn read_text(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_TEXT_BYTES {
        return Err(io::Error::other("it is larger than 1 MiB"));
    }
    decode(&bytes).ok_or_else(|| {
        io::Error::other(
            "it is not text in UTF-8, or in UTF-16 with a byte order mark (save it as UTF-8)",
        )
    })
}

/// Decodes UTF-8, or the encoding that a byte order mark names, and turns every line ending into
/// `\n`. Returns `None` for malformed text and for text with a NUL, which is how binary files and
/// UTF-16 without a byte order mark look.
pub fn decode(bytes: &[u8]) -> Option<String> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    (!is_malformed && !text.contains('\0')).then(|| text.replace("\r\n", "\n").replace('\r', "\n"))
}

#[cfg(test)]
mod tests {
    use super::{decode, read_text};

    fn utf16(text: &str, to_bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
        text.encode_utf16().flat_map(to_bytes).collect()
    }

    #[test]
    fn byte_order_marks_and_line_endings_do_not_change_the_text() {
        let marked = "\u{feff}é\r\nb";
        let (little, big) = (utf16(marked, u16::to_le_bytes), utf16(marked, u16::to_be_bytes));
        for saved in ["é\nb".as_bytes(), "é\rb".as_bytes(), marked.as_bytes(), &little, &big] {
            assert_eq!(decode(saved).as_deref(), Some("é\nb"));
        }
    }

    #[test]
    fn file_that_is_not_text_is_refused_with_the_fix() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let unmarked = utf16("leak:a\n", u16::to_le_bytes);
        for saved in [&b"\xe9\n"[..], b"\x7fELF\0", b"\xff\xfea\0b", &unmarked] {
            std::fs::write(&file, saved).unwrap();
            let error = read_text(file.path()).unwrap_err().to_string();
            assert!(error.contains("save it as UTF-8"), "{error}");
        }
    }
}
