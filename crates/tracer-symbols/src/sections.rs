//! Reads a section of debug data in the symbolizer process.

use std::{borrow::Cow, fs::File, io::Read};

use anyhow::{Result, ensure};
use object::{CompressionFormat, Object, ObjectSection, ReadCache, read::elf::ElfFile64};

const MAX_SECTION_BYTES: u64 = 2 << 30;

pub type Elf<'a> = ElfFile64<'a, object::LittleEndian, &'a ReadCache<File>>;

/// Empty if the file has no such section.
pub fn read<'a>(elf: &Elf<'a>, name: Option<&str>) -> Result<Cow<'a, [u8]>> {
    let Some(section) = name.and_then(|name| elf.section_by_name(name)) else {
        return Ok(Cow::default());
    };
    let len = section.compressed_file_range()?.uncompressed_size;
    ensure!(len <= MAX_SECTION_BYTES, "a section is too large");
    let (stored, mut bytes) = (section.compressed_data()?, Vec::new());
    match stored.format {
        CompressionFormat::None => return Ok(stored.data.into()),
        CompressionFormat::Zstandard => {
            zstd::Decoder::new(stored.data)?.take(len).read_to_end(&mut bytes)?
        }
        _ => flate2::read::ZlibDecoder::new(stored.data).take(len).read_to_end(&mut bytes)?,
    };
    Ok(bytes.into())
}
