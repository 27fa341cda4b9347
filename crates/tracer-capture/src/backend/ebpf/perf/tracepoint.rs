//! Reads a tracepoint's id and field layout from tracefs, and decodes its records.

use std::{fs, path::Path};

use anyhow::{Context, Result, bail};
use tracer_format::escape;
use tracer_linux::{procfs::path_of, sys};

#[derive(Clone, Debug, PartialEq, Eq)]
enum FieldType {
    Number {
        signed: bool,
    },
    Text,
    /// A `__data_loc` string: the field holds the 16-bit length and 16-bit offset of text later in
    /// the record.
    DynamicText,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Field {
    name: String,
    offset: usize,
    size: usize,
    field_type: FieldType,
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
        let is_valid_name = |part: &str| {
            part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
        };
        let text = fs::read_to_string(root.join(subsystem).join(name).join("format"));
        if let Some(text) = text.ok().filter(|_| is_valid_name(subsystem) && is_valid_name(name)) {
            return Self::parse(&text).context("the tracepoint's format file cannot be parsed");
        }
        match (
            list_similar(&root.join(subsystem), name).filter(|_| is_valid_name(subsystem)),
            list_similar(&root, subsystem),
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

/// Lists the subdirectories of `directory` for an error message. Those that share the longest
/// prefix with `wanted` come first.
fn list_similar(directory: &Path, wanted: &str) -> Option<String> {
    const MAX_LISTED: usize = 20;
    let entries =
        fs::read_dir(directory).ok()?.filter_map(Result::ok).filter(|entry| entry.path().is_dir());
    let mut names: Vec<_> = entries.map(|entry| escape::text(entry.file_name())).collect();
    let common_prefix = |name: &str| {
        name.bytes().zip(wanted.bytes()).take_while(|(left, right)| left == right).count()
    };
    names.sort_by_cached_key(|name| (std::cmp::Reverse(common_prefix(name)), name.clone()));
    let more = if names.len() > MAX_LISTED {
        format!(" and {} more", names.len() - MAX_LISTED)
    } else {
        String::new()
    };
    names.truncate(MAX_LISTED);
    Some(names.join(", ") + &more)
}

impl Field {
    /// Parses a line such as `field:unsigned int fd; offset:16; size:8; signed:0;`. Pointer fields
    /// are skipped, because a recording must not contain addresses.
    fn parse(line: &str) -> Option<Self> {
        let part = |key| line.split(';').find_map(|part| part.trim().strip_prefix(key));
        let (kind, name) = part("field:")?.rsplit_once(' ')?;
        let field_type = match (kind, name.contains('[')) {
            _ if kind.contains('*') || name.starts_with("common_") || name == "__syscall_nr" => {
                return None;
            }
            ("__data_loc char[]", _) => FieldType::DynamicText,
            ("char", true) => FieldType::Text,
            (_, false) if !kind.contains('[') => {
                FieldType::Number { signed: part("signed:")? == "1" }
            }
            _ => return None,
        };
        let name = name.split('[').next()?.to_owned();
        Some(Self {
            name,
            offset: part("offset:")?.parse().ok()?,
            size: part("size:")?.parse().ok()?,
            field_type,
        })
    }

    fn decode(&self, record: &[u8]) -> Option<String> {
        let bytes = record.get(self.offset..)?.get(..self.size)?;
        let text = |bytes: &[u8]| bytes.split(|&byte| byte == 0).next().map(escape::bytes);
        let number =
            || bytes.iter().rev().fold(0u64, |number, &byte| number << 8 | u64::from(byte));
        match self.field_type {
            FieldType::Text => text(bytes),
            FieldType::DynamicText => text(record.get(number() as usize & 0xffff..)?),
            _ if !(1..=8).contains(&self.size) => None,
            FieldType::Number { signed: false } => Some(number().to_string()),
            FieldType::Number { signed: true } => {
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
