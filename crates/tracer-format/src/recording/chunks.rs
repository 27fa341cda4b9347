//! Records in compressed, checksummed chunks, behind a magic number and a format version.

use std::io::{self, Read, Write};

use anyhow::{Context, Result, bail, ensure};

use super::Record;

/// As in PNG, the first and last bytes reveal a transfer that treated the file as text.
pub const MAGIC: [u8; 8] = *b"\x89TRACER\n";
const VERSION: u32 = 1;
/// What every recording begins with.
pub const HEADER: [u8; 12] = {
    let mut header = [0; 12];
    let (magic, version) = header.split_at_mut(MAGIC.len());
    magic.copy_from_slice(&MAGIC);
    version.copy_from_slice(&VERSION.to_le_bytes());
    header
};
/// A chunk is closed once it holds this much before compression.
const FULL_CHUNK: usize = 1 << 20;
/// The most bytes that a reader decompresses from one chunk.
const MAX_CHUNK: usize = 256 << 20;
/// Beyond the first [`UNCHECKED_BYTES`], a recording may decompress to at most this many times its
/// size, so that a small file cannot demand much memory. Real recordings have a ratio of about ten.
const MAX_RATIO: usize = 500;
const UNCHECKED_BYTES: usize = 16 << 20;
/// The memory that the densest records take when decoded, for each encoded byte.
const MEMORY_PER_BYTE: usize = 40;
const COMPRESSION_LEVEL: i32 = 6;
/// The magic number of a zstd frame that decoders skip.
const SKIPPABLE: u32 = 0x184d_2a50;

/// The error message for a recording that tracer cannot have written.
pub const MALFORMED: &str = "it is malformed; record it again";

/// The bytes of all chunks so far.
#[derive(Default)]
struct Totals {
    compressed: usize,
    decompressed: usize,
}

impl Totals {
    /// How many more bytes may be decompressed.
    fn remaining(&self) -> usize {
        (UNCHECKED_BYTES + MAX_RATIO * self.compressed).saturating_sub(self.decompressed)
    }
}

pub struct Writer<W> {
    sink: W,
    chunk: Vec<u8>,
    totals: Totals,
}

impl<W: Write> Writer<W> {
    pub fn new(mut sink: W) -> io::Result<Self> {
        sink.write_all(&HEADER)?;
        Ok(Self { sink, chunk: Vec::new(), totals: Totals::default() })
    }

    pub fn write(&mut self, record: &Record) -> io::Result<()> {
        let (tag, body) = record.encode().map_err(io::Error::other)?;
        self.append(tag, &body)
    }

    fn append(&mut self, tag: u32, body: &[u8]) -> io::Result<()> {
        postcard::to_io(&(tag, body.len() as u64), &mut self.chunk).map_err(io::Error::other)?;
        self.chunk.extend_from_slice(body);
        if self.chunk.len() >= FULL_CHUNK { self.flush() } else { Ok(()) }
    }

    /// Closes the chunk. What has been written so far can be read whatever happens next.
    pub fn flush(&mut self) -> io::Result<()> {
        if !self.chunk.is_empty() {
            let mut compressed = zstd::bulk::compress(&self.chunk, COMPRESSION_LEVEL)?;
            // Pad a chunk that compresses too well, so that readers do not reject its ratio.
            let min_len =
                self.chunk.len().saturating_sub(self.totals.remaining()).div_ceil(MAX_RATIO);
            if let padding @ 1.. = min_len.saturating_sub(compressed.len()) {
                compressed.extend([SKIPPABLE, padding as u32].map(u32::to_le_bytes).as_flattened());
                compressed.resize(compressed.len() + padding, 0);
            }
            self.totals.compressed += compressed.len();
            self.totals.decompressed += self.chunk.len();
            let head =
                [compressed.len() as u32, crc32fast::hash(&compressed)].map(u32::to_le_bytes);
            self.sink.write_all(&[head.as_flattened(), &compressed].concat())?;
            self.chunk.clear();
        }
        self.sink.flush()
    }
}

/// Builds a recording whose only chunk holds these bytes.
#[cfg(any(test, feature = "fuzzing"))]
pub fn from_chunk(chunk: &[u8]) -> Vec<u8> {
    let mut writer =
        Writer { sink: HEADER.to_vec(), chunk: chunk.into(), totals: Totals::default() };
    writer.flush().expect("memory can be written");
    writer.sink
}

/// Where reading a recording stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    AfterChunk,
    InsideChunk,
    /// A chunk failed its checksum. That chunk and the rest of the file were not read.
    Damaged,
}

pub struct Reader<R> {
    source: R,
}

impl<R: Read> Reader<R> {
    pub fn new(source: R) -> Result<Self> {
        let mut reader = Self { source };
        let head = reader.take(HEADER.len())?;
        if !head.is_empty() && HEADER.starts_with(&head) {
            return Ok(reader);
        }
        let version = head.strip_prefix(&MAGIC).and_then(|rest| rest.try_into().ok());
        match version.map(u32::from_le_bytes) {
            Some(version) => bail!(
                "it has recording format {version}, and this release, {}, reads format {VERSION}; \
                 use a newer tracer",
                env!("CARGO_PKG_VERSION")
            ),
            None => bail!(
                "it is not a recording; give a file that `tracer run`, `attach` or `agent` wrote"
            ),
        }
    }

    /// Reads up to `len` bytes. The buffer grows with the data, so a false length cannot exhaust
    /// memory.
    fn take(&mut self, len: usize) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.source.by_ref().take(len as u64).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// Passes each record of each complete chunk to `visit`. Before a large chunk is decoded,
    /// `check_memory` is called with the bytes that its records could take, and may refuse.
    pub fn read(
        mut self,
        check_memory: impl Fn(usize) -> Result<()>,
        mut visit: impl FnMut(Record) -> Result<()>,
    ) -> Result<Ending> {
        let mut totals = Totals::default();
        loop {
            let head = self.take(8)?;
            let (len, checksum) = match *head.as_chunks().0 {
                [len, checksum] => (u32::from_le_bytes(len) as usize, u32::from_le_bytes(checksum)),
                _ if head.is_empty() => return Ok(Ending::AfterChunk),
                _ => return Ok(Ending::InsideChunk),
            };
            // A crash can leave a file's tail as zeros, which would pass the checksum.
            if len == 0 || len > MAX_CHUNK {
                return Ok(Ending::Damaged);
            }
            let compressed = self.take(len)?;
            if compressed.len() < len {
                return Ok(Ending::InsideChunk);
            }
            if crc32fast::hash(&compressed) != checksum {
                return Ok(Ending::Damaged);
            }
            totals.compressed += len;
            let chunk = decompress(&compressed, totals.remaining()).context(MALFORMED)?;
            totals.decompressed += chunk.len();
            check_memory(chunk.len().saturating_sub(2 * FULL_CHUNK) * MEMORY_PER_BYTE)?;
            let mut rest = chunk.as_slice();
            while !rest.is_empty() {
                next_record(&mut rest).context(MALFORMED)?.map_or(Ok(()), &mut visit)?;
            }
        }
    }
}

fn decompress(compressed: &[u8], remaining: usize) -> Result<Vec<u8>> {
    let (mut chunk, limit) = (Vec::new(), remaining.min(MAX_CHUNK));
    zstd::Decoder::with_buffer(compressed)?.take(limit as u64 + 1).read_to_end(&mut chunk)?;
    ensure!(chunk.len() <= MAX_CHUNK, "a chunk unpacks to more than 256 MiB");
    ensure!(chunk.len() <= remaining, "it unpacks to more than {MAX_RATIO} times its size");
    Ok(chunk)
}

/// Returns `None` for a kind of record that a later release added.
fn next_record(rest: &mut &[u8]) -> postcard::Result<Option<Record>> {
    let ((tag, body), after) = postcard::take_from_bytes::<(u32, &[u8])>(rest)?;
    *rest = after;
    Record::decode(tag, body)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::recording::End;

    /// Three chunks of one record each, and the offset at which each chunk ends.
    fn sample() -> (Vec<u8>, Vec<usize>) {
        let mut writer = Writer::new(Vec::new()).unwrap();
        let ends = (0..3).map(|time| {
            writer.append(9999, b"a kind from a later release").unwrap();
            writer.write(&End { time }.into()).unwrap();
            writer.flush().unwrap();
            writer.sink.len()
        });
        let ends = ends.collect();
        (writer.sink, ends)
    }

    fn read(bytes: &[u8]) -> Result<(usize, Ending)> {
        let mut seen = 0;
        let ending = Reader::new(bytes)?.read(
            |_| Ok(()),
            |record| {
                assert_eq!(record, End { time: seen as u64 }.into());
                seen += 1;
                Ok(())
            },
        )?;
        Ok((seen, ending))
    }

    #[test]
    fn cut_at_any_byte_gives_the_whole_chunks_before_it() {
        let (bytes, ends) = sample();
        for cut in 1..=bytes.len() {
            let whole = ends.iter().filter(|&&end| end <= cut).count();
            let between = ends.contains(&cut) || cut <= HEADER.len();
            let ending = if between { Ending::AfterChunk } else { Ending::InsideChunk };
            assert_eq!(read(&bytes[..cut]).unwrap(), (whole, ending), "cut at {cut}");
        }
    }

    #[test]
    fn damage_stops_the_reading_at_its_chunk() {
        let (mut bytes, ends) = sample();
        assert_eq!(read(&[&bytes[..], &[0; 64]].concat()).unwrap(), (3, Ending::Damaged));
        bytes[ends[0] + 12] ^= 1;
        assert_eq!(read(&bytes).unwrap(), (1, Ending::Damaged));
    }

    #[test]
    fn file_that_unpacks_too_far_is_refused_and_none_is_ever_written() {
        let mut writer = Writer::new(Vec::new()).unwrap();
        (0..3).for_each(|_| writer.append(9999, &vec![0; UNCHECKED_BYTES / 2]).unwrap());
        assert_eq!(read(&writer.sink).unwrap(), (0, Ending::AfterChunk));
        writer.totals.decompressed = 0;
        writer.append(9999, &vec![0; UNCHECKED_BYTES]).unwrap();
        assert!(format!("{:#}", read(&writer.sink).unwrap_err()).contains("500 times its size"));
    }

    #[test]
    fn newer_format_is_refused_by_number() {
        let (mut bytes, _) = sample();
        bytes[8] = 7;
        assert!(read(&bytes).unwrap_err().to_string().contains("format 7"));
    }
}
