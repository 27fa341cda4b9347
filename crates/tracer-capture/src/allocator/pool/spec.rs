//! Parses the argument of `--pool ALLOC:FREE`.

use std::fmt;

use tracer_format::units;

use crate::arch::ARGUMENT_REGISTERS;

const USAGE: &str =
    "expected ALLOC:FREE, such as pool_get:pool_put or 'Pool::get,size=arg1:Pool::put,ptr=arg1'";

#[derive(Clone, Debug, PartialEq)]
pub struct Spec {
    /// The function or marker that hands out a block.
    pub take: Side,
    /// The function or marker that returns a block to the pool.
    pub give: Side,
}

/// One half of a pool's specification.
#[derive(Clone, Debug, PartialEq)]
pub struct Side {
    pub file: Option<String>,
    pub name: Name,
    /// The number of the argument that holds the block. For an allocating function, this is the
    /// out-parameter through which the block is stored, and `None` means the return value.
    pub pointer: Option<usize>,
    pub size: Size,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Name {
    Function(String),
    /// A USDT marker's provider and name.
    Marker(String, String),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Size {
    Argument(usize),
    /// A size in bytes, or zero if the size is unknown.
    Fixed(u64),
}

impl fmt::Display for Name {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Function(name) => out.write_str(name),
            Self::Marker(provider, name) => write!(out, "usdt:{provider}:{name}"),
        }
    }
}

/// Splits `text` at each `separator` that is outside brackets and is not doubled, as in `::`.
fn split(text: &str, separator: u8) -> Vec<&str> {
    let (bytes, mut parts, mut depth, mut start) = (text.as_bytes(), Vec::new(), 0u32, 0);
    for (at, &byte) in bytes.iter().enumerate() {
        let doubled = || bytes.get(at + 1) == Some(&byte) || (at > 0 && bytes[at - 1] == byte);
        match byte {
            b'(' | b'<' | b'[' => depth += 1,
            b')' | b'>' | b']' => depth = depth.saturating_sub(1),
            _ if byte == separator && depth == 0 && !doubled() => {
                parts.push(text[start..at].trim());
                start = at + 1;
            }
            _ => {}
        }
    }
    parts.push(text[start..].trim());
    parts
}

pub fn parse(text: &str) -> Result<Spec, String> {
    let mut words = split(text, b':').into_iter();
    let (take, give) = (side(&mut words, true)?, side(&mut words, false)?);
    match (words.next(), take.name == give.name) {
        (None, false) => Ok(Spec { take, give }),
        (None, true) => Err("ALLOC and FREE are the same; name the two sides of the pool".into()),
        _ => Err(USAGE.into()),
    }
}

fn side<'a>(words: &mut impl Iterator<Item = &'a str>, takes: bool) -> Result<Side, String> {
    let mut word = || words.next().filter(|word| !word.is_empty()).ok_or(USAGE);
    let first = word()?;
    let (file, mut rest) =
        match first.split_once('!').filter(|(file, _)| !file.ends_with("operator")) {
            Some((file, rest)) => (Some(file.trim().to_owned()), rest.trim()),
            None => (None, first),
        };
    let provider = (rest == "usdt").then(&mut word).transpose()?;
    if provider.is_some() {
        rest = word()?;
    }
    let parts = split(rest, b',');
    let name = Some(parts[0].to_owned()).filter(|name| !name.is_empty()).ok_or(USAGE)?;
    let (name, pointer, size) = match (provider, takes) {
        (Some(provider), true) => (Name::Marker(provider.into(), name), Some(0), Size::Argument(1)),
        (Some(provider), false) => (Name::Marker(provider.into(), name), Some(0), Size::Fixed(0)),
        (None, true) => (Name::Function(name), None, Size::Argument(0)),
        (None, false) => (Name::Function(name), Some(0), Size::Fixed(0)),
    };
    let mut side = Side { file, name, pointer, size };
    let pointer_key = if takes && provider.is_none() { "out" } else { "ptr" };
    for option in &parts[1..] {
        let (key, value) =
            option.split_once('=').map_or((*option, ""), |(key, value)| (key.trim(), value.trim()));
        let number = value.strip_prefix("arg").and_then(|it| it.parse().ok());
        let number = number.filter(|&it| it < ARGUMENT_REGISTERS || provider.is_some());
        match (key, number, units::parse_size(value)) {
            ("size", Some(number), _) => side.size = Size::Argument(number),
            ("size", None, Ok(bytes)) if bytes >= 1.0 => side.size = Size::Fixed(bytes as u64),
            (_, Some(number), _) if key == pointer_key => side.pointer = Some(number),
            _ => {
                let name = &side.name;
                return Err(format!(
                    "after {name}, expected size=BYTES, size=argN or {pointer_key}=argN, from arg0 to arg5"
                ));
            }
        }
    }
    match side.size {
        Size::Argument(size) if side.pointer == Some(size) => Err(format!(
            "arg{size} of {} cannot be both the block and its size; add size=argN or size=BYTES",
            side.name
        )),
        _ => Ok(side),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_keep_their_colons_and_commas() {
        let spec = parse(
            "libp.so!Pool<int, 2>::get(int, long), size=arg2,out=arg1 : Pool<int, 2>::put,ptr=arg1",
        )
        .unwrap();
        let name = Name::Function("Pool<int, 2>::get(int, long)".into());
        assert_eq!(
            spec.take,
            Side { file: Some("libp.so".into()), name, pointer: Some(1), size: Size::Argument(2) }
        );
        assert_eq!(
            (spec.give.name.to_string(), spec.give.pointer),
            ("Pool<int, 2>::put".into(), Some(1))
        );
        let spec = parse("usdt:app:take,size=4k:app!usdt:app:give").unwrap();
        assert_eq!(
            (spec.take.size, spec.give.name.to_string()),
            (Size::Fixed(4096), "usdt:app:give".into())
        );
    }

    #[test]
    fn malformed_specs_are_refused() {
        for text in [
            "",
            "get",
            "get:",
            "a:b:c",
            "a:a",
            "a::b",
            "a,size=arg6:b",
            "a,ptr=arg1:b",
            "a,out=arg0:b",
            "usdt:a:b",
            "!:é",
        ] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
