//! A code object of Python: its names, and the line of each instruction.

use tracer_common::python::{CodeHead, Frame, Layout, Part};
use tracer_format::{escape, recording::Symbol};

pub struct Code {
    file: String,
    name: String,
    first_line: u32,
    line_table: Vec<u8>,
}

impl Code {
    /// `None` if the description is not as long as its head says.
    pub fn parse(words: &[u64]) -> Option<(CodeHead, Self)> {
        let (&head, mut rest) = words.split_first_chunk::<{ CodeHead::WORDS }>()?;
        let head: CodeHead = bytemuck::must_cast(head);
        let mut take = |part: Part| {
            let bytes: &[u8] = bytemuck::cast_slice(rest.split_off(..part.words())?);
            bytes.get(..part.bytes as usize)
        };
        let [file, name, table] = head.parts;
        let (file, name) = (text(take(file)?, file)?, text(take(name)?, name)?);
        Some((
            head,
            Self { file, name, first_line: head.first_line, line_table: take(table)?.into() },
        ))
    }

    pub fn bytes(&self) -> usize {
        size_of::<Self>() + self.file.len() + self.name.len() + self.line_table.len()
    }

    /// `None` for the frame that Python 3.13 puts below an `__init__`, which it never shows itself.
    pub fn symbol(&self, layout: &Layout, frame: Frame) -> Option<Symbol> {
        let (table, first) = (&self.line_table[..], i64::from(self.first_line));
        let instructions = (frame.code() as u32).wrapping_add(layout.instructions);
        // The position is negative before the first instruction.
        let signed = |position: u32| i64::from(position as i32);
        let line = match layout.minor_version {
            9 => line_in_lnotab(table, first, signed(frame.position)),
            10 => line_in_ranges(table, first, 2 * signed(frame.position)),
            _ => line_in_locations(table, first, signed(frame.position.wrapping_sub(instructions))),
        };
        let line = line.and_then(|line| line.try_into().ok()).unwrap_or(0);
        (self.file != "__init__").then(|| Symbol {
            name: self.name.clone(),
            file: self.file.clone(),
            line,
        })
    }
}

fn text(bytes: &[u8], part: Part) -> Option<String> {
    let width = Some(part.bytes_per_character as usize).filter(|it| matches!(it, 1 | 2 | 4))?;
    let characters = bytes.chunks_exact(width).map(|bytes| {
        let number = bytes.iter().rev().fold(0, |number, &byte| number << 8 | u32::from(byte));
        char::from_u32(number).unwrap_or(char::REPLACEMENT_CHARACTER)
    });
    Some(escape::text(characters.collect::<String>()))
}

/// Python 3.9: each pair adds to the offset, and to the line that begins there.
fn line_in_lnotab(table: &[u8], mut line: i64, offset: i64) -> Option<i64> {
    let mut start = 0;
    for &[bytes, lines] in table.as_chunks().0 {
        start += i64::from(bytes);
        if start > offset {
            break;
        }
        line += i64::from(lines as i8);
    }
    Some(line)
}

/// Python 3.10: each pair is the length of a range, and what it adds to the line.
fn line_in_ranges(table: &[u8], mut line: i64, offset: i64) -> Option<i64> {
    const NO_LINE: u8 = 0x80;
    let mut end = 0;
    for &[bytes, lines] in table.as_chunks().0 {
        line += if lines == NO_LINE { 0 } else { i64::from(lines as i8) };
        end += i64::from(bytes);
        if offset < end {
            return (lines != NO_LINE).then_some(line);
        }
    }
    None
}

/// From Python 3.11 on: only the first byte of an entry has its top bit set. It has the entry's form,
/// and the number of its instructions.
fn line_in_locations(table: &[u8], mut line: i64, offset: i64) -> Option<i64> {
    const NO_LINE: u8 = 15;
    let mut end = 0;
    for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
        let form = entry[0] >> 3 & 15;
        line += match form {
            10..=12 => i64::from(form - 10),
            13 | 14 => signed_varint(&entry[1..]),
            _ => 0,
        };
        end += 2 * i64::from((entry[0] & 7) + 1);
        if offset < end {
            return (form != NO_LINE).then_some(line);
        }
    }
    None
}

/// Six bits in each byte, the lowest first. The lowest bit is the sign.
fn signed_varint(bytes: &[u8]) -> i64 {
    let len = bytes.iter().take(5).take_while(|&byte| byte & 64 != 0).count() + 1;
    let number =
        bytes.iter().take(len).rev().fold(0, |number, byte| number << 6 | i64::from(byte & 63));
    if number & 1 == 0 { number >> 1 } else { -(number >> 1) }
}

#[cfg(test)]
mod tests {
    use tracer_common::sampler::Random;

    use super::*;

    #[test]
    fn each_kind_of_line_table_gives_its_lines() {
        let lines = |find: fn(&[u8], i64, i64) -> Option<i64>, table: &[u8]| {
            [0, 2, 4, 6].map(|offset| find(table, 100, offset).unwrap_or(0))
        };
        assert_eq!(lines(line_in_lnotab, &[0, 1, 4, 0xfe]), [101, 101, 99, 99]);
        assert_eq!(lines(line_in_ranges, &[2, 1, 2, 0x80, 2, 0xfe]), [101, 0, 99, 0]);
        // One line on, no line, and then 70 lines back for two instructions.
        let table = [0xd8, 4, 9, 0xf8, 0xe9, 64 | 13, 2];
        assert_eq!(lines(line_in_locations, &table), [101, 0, 31, 31]);
    }

    #[test]
    fn description_whose_parts_do_not_fit_is_refused() {
        for seed in 0..500 {
            let mut random = Random::new(seed);
            let words: Vec<_> = (0..40).map(|_| random.draw() & 0x0000_0005_0000_00ff).collect();
            let head: CodeHead = bytemuck::pod_read_unaligned(bytemuck::cast_slice(&words[..8]));
            let has_widths =
                head.parts[..2].iter().all(|it| matches!(it.bytes_per_character, 1 | 4));
            assert_eq!(Code::parse(&words).is_some(), has_widths && head.words() <= 40, "{seed}");
        }
    }
}
