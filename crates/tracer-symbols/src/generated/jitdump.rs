//! Reads the names in a jitdump file, as the kernel's `jitdump-specification.txt` defines it.

use std::{fs::File, os::unix::fs::FileExt};

use super::code_names::CodeNames;

const MAGIC: u32 = 0x4a69_5444;
const CODE_LOAD: u32 = 0;
/// The offsets of a record's size, and of the fields of a `JIT_CODE_LOAD`.
const RECORD_SIZE: usize = 4;
const CODE_ADDRESS: usize = 32;
const CODE_SIZE: usize = 40;
const NAME: usize = 56;
const MIN_RECORD_BYTES: u32 = 16;

pub struct Jitdump {
    file: File,
    /// Where the next record begins, or zero before the header has been read.
    read: u64,
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

impl Jitdump {
    pub fn new(file: File) -> Self {
        Self { file, read: 0 }
    }

    /// Reads whole records only.
    pub fn read_new_records(&mut self, names: &mut CodeNames) -> Option<()> {
        let (size, mut buffer) = (self.file.metadata().ok()?.len(), [0; 1024]);
        while !names.is_full() {
            let len = self.file.read_at(&mut buffer, self.read).ok()?;
            let (bytes, is_header) = (&buffer[..len], self.read == 0);
            let number = |offset| field(bytes, offset).map(u32::from_le_bytes);
            let record_len = match is_header {
                true => number(8).filter(|_| number(0) == Some(MAGIC)),
                false => number(RECORD_SIZE),
            };
            let record_len = record_len.filter(|&len| len >= MIN_RECORD_BYTES)?;
            self.read = Some(self.read + u64::from(record_len)).filter(|&end| end <= size)?;
            let name = bytes.get(NAME..).filter(|_| !is_header && number(0) == Some(CODE_LOAD));
            let name = name.and_then(|name| name.split(|&byte| byte == 0).next());
            names.charge(name.map_or(0, <[u8]>::len));
            if let Some(name) = name {
                let word = |offset| field(bytes, offset).map(u64::from_le_bytes);
                names.add(word(CODE_ADDRESS)?, word(CODE_SIZE)?, name);
            }
        }
        Some(())
    }
}
