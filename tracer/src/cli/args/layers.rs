//! Options from `TRACER_*` variables and a TOML file. Each becomes the flag that it stands for,
//! unless a stronger layer has given that flag or one that excludes it.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    path::{Path, PathBuf},
};

use clap::{
    Arg, ArgAction, Command, CommandFactory, Error, Parser,
    error::{ContextKind, ErrorKind},
    parser::ValueSource,
};
use toml::{Table, Value};
use tracer_format::{escape, spelling};
use tracer_linux::files;

use super::Cli;
use crate::cli::say;

const PREFIX: &str = "TRACER_";

/// A value or a list of them for one option, and words for where it is from.
struct Setting {
    values: Vec<String>,
    origin: String,
}

/// By the long name of the option.
type Layer = BTreeMap<String, Setting>;

impl Cli {
    pub fn gather() -> Result<Self, Error> {
        let mut words: Vec<OsString> = std::env::args_os().collect();
        let mut root = Self::command();
        let typed = root.clone().ignore_errors(true).try_get_matches_from(&words)?;
        root.build();
        let Some((name, typed)) = typed.subcommand() else { return Self::try_parse_from(words) };
        let Some(command) = root.find_subcommand(name) else { return Self::try_parse_from(words) };
        let is_typed = |option: &&Arg| {
            typed.value_source(option.get_id().as_str()) == Some(ValueSource::CommandLine)
        };
        let mut given: Vec<_> = options(command).filter(is_typed).collect();
        let variables = from_variables(command);
        let file = typed.get_one::<PathBuf>("config").cloned();
        let file = file.or_else(|| Some(variables.get("config")?.values.first()?.into()));
        let file = file.map(|path| from_file(command, &path)).transpose()?;
        let (mut added, mut origins) = (Vec::new(), Vec::new());
        for layer in [variables].into_iter().chain(file) {
            let stronger = given.clone();
            for option in
                options(command).filter(|it| !stronger.iter().any(|by| excludes(command, by, it)))
            {
                if let Some(setting) = option.get_long().and_then(|long| layer.get(long)) {
                    added.extend(flags(name, option, setting)?);
                    given.push(option);
                    origins.push(setting.origin.clone());
                }
            }
        }
        // Before the command's own words, which may end in a program's.
        let at =
            words.iter().skip(1).position(|word| word == name).map_or(words.len(), |at| at + 2);
        words.splice(at..at, added.into_iter().map(OsString::from));
        Self::try_parse_from(words).inspect_err(|error| {
            if error.use_stderr() && !origins.is_empty() {
                say(format!("beside the flags, these were given: {}", origins.join(", ")));
            }
        })
    }
}

fn options(command: &Command) -> impl Iterator<Item = &Arg> {
    let settable = |option: &&Arg| {
        option.get_long().is_some_and(|long| long != "help") && !option.is_hide_set()
    };
    command.get_arguments().filter(settable)
}

fn longs(command: &Command) -> impl Iterator<Item = &str> {
    options(command).filter_map(Arg::get_long)
}

/// One file or environment can serve several commands, so each passes over the others' options.
fn is_any_commands(long: &str) -> bool {
    long == "verbose" || Cli::command().get_subcommands().flat_map(longs).any(|known| known == long)
}

fn excludes(command: &Command, one: &Arg, other: &Arg) -> bool {
    let conflicts = |one, other| command.get_arg_conflicts_with(one).contains(&other);
    let rivals = command.get_groups().any(|group| {
        let has = |option: &Arg| group.get_args().any(|id| id == option.get_id());
        has(one) && has(other) && !group.clone().is_multiple()
    });
    one == other || rivals || conflicts(one, other) || conflicts(other, one)
}

fn wrong(message: String) -> Error {
    Error::raw(ErrorKind::InvalidValue, escape::text(message) + "\n")
}

fn variable(long: &str) -> String {
    format!("{PREFIX}{}", long.to_uppercase().replace('-', "_"))
}

/// A variable that is no option is only warned of, and only if it looks like one: Kubernetes sets
/// several for a service named tracer.
fn from_variables(command: &Command) -> Layer {
    let mut layer = Layer::new();
    for (name, value) in std::env::vars_os() {
        let name = name.to_string_lossy();
        let Some(rest) = name.strip_prefix(PREFIX).filter(|_| !value.is_empty()) else { continue };
        let (long, value) = (rest.to_lowercase().replace('_', "-"), value.to_string_lossy());
        if let Some(option) = options(command).find(|it| it.get_long() == Some(&long)) {
            let values = match option.get_action() {
                // A pool has commas of its own.
                ArgAction::Append if long != "pool" => split_list(&value),
                _ => vec![value.into()],
            };
            layer.insert(long, Setting { values, origin: name.into() });
        } else if !is_any_commands(&long)
            && let Some(near) = spelling::nearest(&long, longs(command), 1).pop()
        {
            say(format!(
                "warning: {name} is no option, and is ignored; did you mean {}?",
                variable(near)
            ));
        }
    }
    layer
}

/// At the commas that are outside a `{group,of,events}`.
fn split_list(list: &str) -> Vec<String> {
    let mut depth = 0;
    let items = list.split(|letter| {
        depth += i32::from(letter == '{') - i32::from(letter == '}');
        letter == ',' && depth == 0
    });
    items.map(str::trim).filter(|item| !item.is_empty()).map(String::from).collect()
}

fn from_file(command: &Command, path: &Path) -> Result<Layer, Error> {
    let file = path.display();
    let text = files::read_text(path).map_err(|error| {
        wrong(format!("cannot read {file}: {}; give --config a TOML file", files::cause(&error)))
    })?;
    let table: Table = text.parse().map_err(|error: toml::de::Error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        let line = before.matches('\n').count() + 1;
        wrong(format!(
            "{file}, line {line}: {}; write each option as key = \"value\"",
            error.message()
        ))
    })?;
    let mut layer = Layer::new();
    for (key, value) in table {
        let (long, origin) = (key.to_lowercase().replace('_', "-"), format!("{key} in {file}"));
        let known = || longs(command).filter(|&long| long != "config");
        if !is_any_commands(&long) {
            let fix = match spelling::nearest(&long, known(), 1).pop() {
                _ if value.is_table() => "write the options without a [table]".into(),
                Some(near) => format!("did you mean {near}?"),
                None => format!("`tracer {} --help` lists them", command.get_name()),
            };
            return Err(wrong(format!(
                "{origin} is no option of `tracer {}`; {fix}",
                command.get_name()
            )));
        }
        let values = match value {
            Value::Array(items) => items.into_iter().map(scalar).collect(),
            Value::Table(pairs) => {
                pairs.into_iter().map(|(key, it)| Some(format!("{key}={}", scalar(it)?))).collect()
            }
            other => scalar(other).map(|it| vec![it]),
        };
        let values = values.ok_or_else(|| {
            wrong(format!("{origin} must be a string, a number or a list of those"))
        })?;
        if let Some(first) = layer.insert(long, Setting { values, origin }) {
            return Err(wrong(format!("{} is also given as {key}; keep one", first.origin)));
        }
    }
    Ok(layer)
}

fn scalar(value: Value) -> Option<String> {
    Some(match value {
        Value::String(text) => text,
        Value::Integer(number) => number.to_string(),
        Value::Float(number) => number.to_string(),
        Value::Boolean(truth) => truth.to_string(),
        _ => return None,
    })
}

/// Each value is tried alone, so that an error can say where it is from.
fn flags(
    command: &str,
    option: &Arg,
    Setting { values, origin }: &Setting,
) -> Result<Vec<String>, Error> {
    let long = option.get_long().unwrap_or_default();
    if values.len() != 1 && !matches!(option.get_action(), ArgAction::Append) {
        return Err(wrong(format!("{origin} takes one value, not a list")));
    }
    let flag = |value: &String| {
        if !option.get_action().takes_values() {
            return match value.trim().to_lowercase().as_str() {
                "true" | "yes" | "on" | "1" => Ok(Some(format!("--{long}"))),
                "false" | "no" | "off" | "0" => Ok(None),
                _ => Err(wrong(format!("{origin} is {value}; make it true or false"))),
            };
        }
        let flag = format!("--{long}={value}");
        match Cli::command().try_get_matches_from(["tracer", command, &flag]) {
            Err(error)
                if matches!(error.kind(), ErrorKind::InvalidValue | ErrorKind::ValueValidation) =>
            {
                let choices =
                    error.get(ContextKind::ValidValue).map(|it| format!("expected one of {it}"));
                let fix = std::error::Error::source(&error).map(ToString::to_string).or(choices);
                Err(wrong(format!("{origin} cannot be '{value}': {}", fix.unwrap_or_default())))
            }
            _ => Ok(Some(flag)),
        }
    };
    values.iter().filter_map(|value| flag(value).transpose()).collect()
}
