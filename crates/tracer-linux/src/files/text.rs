//! Reads the text files that people write.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

/// No settings, secret, certificates or patterns are longer.
const MAX_TEXT: u64 = 1 << 20;

/// Text as any editor saves it: UTF-8 or UTF-16, with any line ends.
pub fn read_text(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_TEXT + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_TEXT {
        return Err(io::Error::other("it is larger than 1 MiB"));
    }
    decode(&bytes).ok_or_else(|| io::Error::other("it is not text in UTF-8 or UTF-16"))
}

pub fn decode(bytes: &[u8]) -> Option<String> {
    let wide = |unit: fn([u8; 2]) -> u16| {
        char::decode_utf16(bytes.as_chunks().0.iter().copied().map(unit))
            .collect::<Result<_, _>>()
            .ok()
    };
    let text: String = match bytes {
        [0xff, 0xfe, ..] | [1..=255, 0, ..] => wide(u16::from_le_bytes)?,
        [0xfe, 0xff, ..] | [0, 1..=255, ..] => wide(u16::from_be_bytes)?,
        _ => str::from_utf8(bytes).ok()?.into(),
    };
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    (!text.contains('\0')).then_some(text)
}

#[cfg(test)]
mod tests {
    use super::decode;

    #[test]
    fn text_reads_the_same_however_it_was_saved() {
        let wide: Vec<u8> = "\u{feff}é\r\nb".encode_utf16().flat_map(u16::to_le_bytes).collect();
        for saved in ["é\nb".as_bytes(), "\u{feff}é\r\nb".as_bytes(), "é\rb".as_bytes(), &wide] {
            assert_eq!(decode(saved).as_deref(), Some("é\nb"));
        }
        assert_eq!([decode(b"\xe9\n"), decode(b"\x7fELF\0")], [None, None]);
    }
}
