//! The names of the generated code in one process, by address.

use std::collections::BTreeMap;

use tracer_format::escape;

const OVERHEAD_PER_NAME: u64 = 96;
const MAX_NAME_LEN: usize = 1 << 10;
/// The limit on the bytes that are read and kept for one process. Later names are ignored.
const MAX_COST: u64 = 256 << 20;

struct Code {
    end: u64,
    name: String,
}

#[derive(Default)]
pub struct CodeNames {
    /// Keyed by start address.
    code: BTreeMap<u64, Code>,
    pub cost: u64,
}

impl CodeNames {
    pub fn find(&self, address: u64) -> Option<&str> {
        let (_, Code { end, name }) = self.code.range(..=address).next_back()?;
        (address < *end).then_some(name)
    }

    pub fn is_full(&self) -> bool {
        self.cost >= MAX_COST
    }

    /// Counts an entry of a file, whether or not it has a name.
    pub fn charge(&mut self, bytes: usize) {
        self.cost += bytes as u64 + OVERHEAD_PER_NAME;
    }

    /// Replaces the earlier code that starts inside the new.
    pub fn add(&mut self, start: u64, len: u64, name: &[u8]) -> Option<()> {
        let (end, mut name) = (start.checked_add(len)?, escape::bytes(name));
        name.truncate(name.floor_char_boundary(MAX_NAME_LEN));
        name.shrink_to_fit();
        self.code.extract_if(start..end, |_, _| true).for_each(drop);
        self.code.insert(start, Code { end, name });
        Some(())
    }
}
