//! A tracepoint's number and fields, from tracefs.

use std::{fs, path::Path};

use anyhow::{Context, Result, bail};
use tracer_format::escape;
use tracer_linux::{procfs::path_of, sys};

#[derive(Clone, Debug, PartialEq, Eq)]
enum Shape {
    Number {
        signed: bool,
    },
    Text,
    /// A length and an offset, in 16 bits each, of text further on in the record.
    TextElsewhere,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Field {
    name: String,
    offset: usize,
    size: usize,
    shape: Shape,
}

#[derive(Clone, Debug, Default)]
pub struct Format {
    pub id: u64,
    fields: Vec<Field>,
}

impl Format {
    pub fn read(subsystem: &str, name: &str) -> Result<Self> {
        let mount = sys::perf::tracefs();
        let root = mount.as_ref().map_or("/sys/kernel/tracing".into(), path_of).join("events");
        let plain = |part: &str| {
            part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
        };
        let text = fs::read_to_string(root.join(subsystem).join(name).join("format"));
        if let Some(text) = text.ok().filter(|_| plain(subsystem) && plain(name)) {
            return Self::parse(&text).context("its format cannot be read");
        }
        match (
            list(&root.join(subsystem), name).filter(|_| plain(subsystem)),
            list(&root, subsystem),
        ) {
            (Some(names), _) => bail!("there is no such tracepoint; {subsystem} has {names}"),
            (None, Some(names)) => bail!("there is no such subsystem; this machine has {names}"),
            (None, None) => bail!("tracefs cannot be mounted; mount it at /sys/kernel/tracing"),
        }
    }

    fn parse(text: &str) -> Option<Self> {
        let id = text.lines().find_map(|line| line.strip_prefix("ID: "))?.parse().ok()?;
        Some(Self { id, fields: text.lines().filter_map(Field::parse).collect() })
    }

    /// Each field's name and value.
    pub fn decode(&self, record: &[u8]) -> Vec<(String, String)> {
        self.fields
            .iter()
            .filter_map(|field| Some((field.name.clone(), field.decode(record)?)))
            .collect()
    }
}

/// The folders in `folder`, those that begin most like `wanted` first.
fn list(folder: &Path, wanted: &str) -> Option<String> {
    const MOST: usize = 20;
    let entries =
        fs::read_dir(folder).ok()?.filter_map(Result::ok).filter(|entry| entry.path().is_dir());
    let mut names: Vec<_> = entries.map(|entry| escape::text(entry.file_name())).collect();
    let shared = |name: &str| {
        name.bytes().zip(wanted.bytes()).take_while(|(ours, theirs)| ours == theirs).count()
    };
    names.sort_by_cached_key(|name| (std::cmp::Reverse(shared(name)), name.clone()));
    let more = if names.len() > MOST {
        format!(" and {} more", names.len() - MOST)
    } else {
        String::new()
    };
    names.truncate(MOST);
    Some(names.join(", ") + &more)
}

impl Field {
    /// `field:unsigned int fd; offset:16; size:8; signed:0;`. Pointers are left out, since a
    /// recording holds no addresses.
    fn parse(line: &str) -> Option<Self> {
        let part = |key| line.split(';').find_map(|part| part.trim().strip_prefix(key));
        let (kind, name) = part("field:")?.rsplit_once(' ')?;
        let shape = match (kind, name.contains('[')) {
            _ if kind.contains('*') || name.starts_with("common_") || name == "__syscall_nr" => {
                return None;
            }
            ("__data_loc char[]", _) => Shape::TextElsewhere,
            ("char", true) => Shape::Text,
            (_, false) if !kind.contains('[') => Shape::Number { signed: part("signed:")? == "1" },
            _ => return None,
        };
        let name = name.split('[').next()?.to_owned();
        Some(Self {
            name,
            offset: part("offset:")?.parse().ok()?,
            size: part("size:")?.parse().ok()?,
            shape,
        })
    }

    fn decode(&self, record: &[u8]) -> Option<String> {
        let bytes = record.get(self.offset..)?.get(..self.size)?;
        let text = |bytes: &[u8]| bytes.split(|&byte| byte == 0).next().map(escape::bytes);
        let number =
            || bytes.iter().rev().fold(0u64, |number, &byte| number << 8 | u64::from(byte));
        match self.shape {
            Shape::Text => text(bytes),
            Shape::TextElsewhere => text(record.get(number() as usize & 0xffff..)?),
            _ if !(1..=8).contains(&self.size) => None,
            Shape::Number { signed: false } => Some(number().to_string()),
            Shape::Number { signed: true } => {
                let unused = 64 - 8 * self.size;
                Some((((number() << unused) as i64) >> unused).to_string())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn numbers_and_text_are_decoded_and_pointers_left_out() {
        let format = "ID: 7\n\tfield:int common_pid;\toffset:0;\tsize:4;\tsigned:1;\n\
                      \tfield:short prio;\toffset:0;\tsize:2;\tsigned:1;\n\
                      \tfield:char comm[2];\toffset:2;\tsize:2;\tsigned:0;\n\
                      \tfield:const char * buf;\toffset:0;\tsize:8;\tsigned:0;\n\
                      \tfield:__data_loc char[] name;\toffset:4;\tsize:4;\tsigned:0;\n";
        let decoded = super::Format::parse(format).unwrap().decode(b"\xfe\xffa\0\x08\0\x03\0bc\0");
        let decoded: Vec<_> =
            decoded.iter().map(|(name, value)| format!("{name}={value}")).collect();
        assert_eq!(decoded, ["prio=-2", "comm=a", "name=bc"]);
    }
}
