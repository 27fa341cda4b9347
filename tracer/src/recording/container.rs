//! Records in compressed, checksummed chunks, behind a magic number and a format version.

use std::io::{self, Read, Write};

use anyhow::{Context, Result, bail, ensure};

use super::Record;

/// As in PNG, the first and last bytes show up a transfer that treated the file as text.
pub const MAGIC: [u8; 8] = *b"\x89TRACER\n";
const VERSION: u32 = 1;
/// A chunk is closed once it holds this much before compression.
const FULL_CHUNK: usize = 1 << 20;
/// The most that a reader unpacks from one chunk.
const MAX_CHUNK: usize = 256 << 20;
const COMPRESSION: i32 = 6;

pub struct Writer<W> {
    sink: W,
    chunk: Vec<u8>,
}

impl<W: Write> Writer<W> {
    pub fn new(mut sink: W) -> io::Result<Self> {
        sink.write_all(&[&MAGIC[..], &VERSION.to_le_bytes()].concat())?;
        Ok(Self { sink, chunk: Vec::new() })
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
            let packed = zstd::bulk::compress(&self.chunk, COMPRESSION)?;
            let head = [packed.len() as u32, crc32fast::hash(&packed)].map(u32::to_le_bytes);
            self.sink.write_all(&[head.as_flattened(), &packed].concat())?;
            self.chunk.clear();
        }
        self.sink.flush()
    }
}

/// How the bytes of a recording ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    AfterChunk,
    InsideChunk,
    /// A chunk failed its checksum, and nothing from it on was read.
    Damaged,
}

pub struct Reader<R>(R);

impl<R: Read> Reader<R> {
    pub fn new(source: R) -> Result<Self> {
        let mut reader = Self(source);
        let head = reader.take(MAGIC.len() + 4)?;
        let version = head.strip_prefix(&MAGIC).and_then(|rest| rest.try_into().ok());
        let Some(version) = version.map(u32::from_le_bytes) else {
            bail!(
                "it is not a recording; give a file that `tracer run`, `attach` or `agent` wrote"
            );
        };
        ensure!(
            version == VERSION,
            "it has recording format {version}, and this release reads format {VERSION}; \
             use a newer tracer"
        );
        Ok(reader)
    }

    /// Up to `len` bytes. Memory grows with what is there, not with what a header claims.
    fn take(&mut self, len: usize) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.0.by_ref().take(len as u64).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// Hands each record of each whole chunk to `visit`.
    pub fn read(mut self, mut visit: impl FnMut(Record) -> Result<()>) -> Result<Ending> {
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
            let packed = self.take(len)?;
            if packed.len() < len {
                return Ok(Ending::InsideChunk);
            }
            if crc32fast::hash(&packed) != checksum {
                return Ok(Ending::Damaged);
            }
            unpack(&packed, &mut visit).context("it is malformed; record it again")?;
        }
    }
}

fn unpack(packed: &[u8], visit: &mut impl FnMut(Record) -> Result<()>) -> Result<()> {
    let mut chunk = Vec::new();
    zstd::Decoder::with_buffer(packed)?.take(MAX_CHUNK as u64 + 1).read_to_end(&mut chunk)?;
    ensure!(chunk.len() <= MAX_CHUNK, "a chunk unpacks to more than 256 MiB");
    let mut rest = chunk.as_slice();
    while !rest.is_empty() {
        let ((tag, body), after) = postcard::take_from_bytes::<(u32, &[u8])>(rest)?;
        if let Some(record) = Record::decode(tag, body)? {
            visit(record)?;
        }
        rest = after;
    }
    Ok(())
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
        let ending = Reader::new(bytes)?.read(|record| {
            assert_eq!(record, End { time: seen as u64 }.into());
            seen += 1;
            Ok(())
        })?;
        Ok((seen, ending))
    }

    #[test]
    fn cut_at_any_byte_gives_the_whole_chunks_before_it() {
        let (bytes, ends) = sample();
        for cut in 13..=bytes.len() {
            let whole = ends.iter().filter(|&&end| end <= cut).count();
            let ending = if ends.contains(&cut) { Ending::AfterChunk } else { Ending::InsideChunk };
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
    fn newer_format_is_refused_by_number() {
        let (mut bytes, _) = sample();
        bytes[8] = 7;
        assert!(read(&bytes).unwrap_err().to_string().contains("format 7"));
    }
}
