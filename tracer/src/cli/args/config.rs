//! Reads options from `TRACER_*` environment variables and from a TOML file.
//!
//! Flags take precedence over variables, and variables over the file. Each setting is turned into
//! the equivalent flag, unless a source with higher precedence gave that flag or a conflicting one.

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

/// The values given for one option.
struct Setting {
    values: Vec<String>,
    /// The variable or file that the values came from, for error messages.
    origin: String,
}

/// The settings from one source, by the long name of the option.
type Settings = BTreeMap<String, Setting>;

impl Cli {
    pub fn parse_with_config() -> Result<Self, Error> {
        let mut arguments: Vec<OsString> = std::env::args_os().collect();
        let mut root = Self::command();
        let typed = root.clone().ignore_errors(true).try_get_matches_from(&arguments)?;
        root.build();
        let Some((name, typed)) = typed.subcommand() else {
            return Self::try_parse_from(arguments);
        };
        let Some(command) = root.find_subcommand(name) else {
            return Self::try_parse_from(arguments);
        };
        let is_typed = |option: &&Arg| {
            typed.value_source(option.get_id().as_str()) == Some(ValueSource::CommandLine)
        };
        let mut given: Vec<_> = options(command).filter(is_typed).collect();
        let variables = from_variables(command);
        let file = typed.get_one::<PathBuf>("config").cloned();
        let file = file.or_else(|| Some(variables.get("config")?.values.first()?.into()));
        let file = file.map(|path| from_file(command, &path)).transpose()?;
        let (mut added, mut origins) = (Vec::new(), Vec::new());
        for settings in [variables].into_iter().chain(file) {
            let overriding = given.clone();
            for option in options(command)
                .filter(|option| !overriding.iter().any(|other| excludes(command, other, option)))
            {
                if let Some(setting) = option.get_long().and_then(|long| settings.get(long)) {
                    added.extend(flags(name, option, setting)?);
                    given.push(option);
                    origins.push(setting.origin.clone());
                }
            }
        }
        // Insert right after the subcommand, because the last arguments may belong to a traced
        // program.
        let at = arguments
            .iter()
            .skip(1)
            .position(|word| word == name)
            .map_or(arguments.len(), |at| at + 2);
        arguments.splice(at..at, added.into_iter().map(OsString::from));
        Self::try_parse_from(arguments).inspect_err(|error| {
            if error.use_stderr() && !origins.is_empty() {
                say(format!("besides the flags, options came from: {}", origins.join(", ")));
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

fn long_names(command: &Command) -> impl Iterator<Item = &str> {
    options(command).filter_map(Arg::get_long)
}

/// One file or environment can serve several subcommands, so each ignores the others' options.
fn is_option_of_any_command(long: &str) -> bool {
    long == "verbose"
        || Cli::command().get_subcommands().flat_map(long_names).any(|known| known == long)
}

fn excludes(command: &Command, one: &Arg, other: &Arg) -> bool {
    let conflicts = |one, other| command.get_arg_conflicts_with(one).contains(&other);
    let in_exclusive_group = command.get_groups().any(|group| {
        let has = |option: &Arg| group.get_args().any(|id| id == option.get_id());
        has(one) && has(other) && !group.clone().is_multiple()
    });
    one == other || in_exclusive_group || conflicts(one, other) || conflicts(other, one)
}

fn invalid(message: String) -> Error {
    Error::raw(ErrorKind::InvalidValue, escape::text(message) + "\n")
}

fn variable_name(long: &str) -> String {
    format!("{PREFIX}{}", long.to_uppercase().replace('-', "_"))
}

/// An unknown variable is not an error, because Kubernetes sets several `TRACER_*` variables for a
/// service named tracer. It gets a warning only if it resembles an option.
fn from_variables(command: &Command) -> Settings {
    let mut settings = Settings::new();
    for (name, value) in std::env::vars_os() {
        let name = name.to_string_lossy();
        let Some(rest) = name.strip_prefix(PREFIX).filter(|_| !value.is_empty()) else { continue };
        let (long, value) = (rest.to_lowercase().replace('_', "-"), value.to_string_lossy());
        if let Some(option) = options(command).find(|option| option.get_long() == Some(&long)) {
            let values = match option.get_action() {
                // A single `--pool` value can contain commas.
                ArgAction::Append if long != "pool" => split_list(&value),
                _ => vec![value.into()],
            };
            settings.insert(long, Setting { values, origin: name.into() });
        } else if !is_option_of_any_command(&long)
            && let Some(near) = spelling::nearest(&long, long_names(command), 1).pop()
        {
            say(format!(
                "warning: {name} is no option, and is ignored; did you mean {}?",
                variable_name(near)
            ));
        }
    }
    settings
}

/// Splits at the commas that are outside a `{group,of,events}`.
fn split_list(list: &str) -> Vec<String> {
    let mut depth = 0;
    let items = list.split(|letter| {
        depth += i32::from(letter == '{') - i32::from(letter == '}');
        letter == ',' && depth == 0
    });
    items.map(str::trim).filter(|item| !item.is_empty()).map(String::from).collect()
}

fn from_file(command: &Command, path: &Path) -> Result<Settings, Error> {
    let file = path.display();
    let text = files::read_text(path).map_err(|error| {
        invalid(format!("cannot read {file}: {}; give --config a TOML file", files::cause(&error)))
    })?;
    let table: Table = text.parse().map_err(|error: toml::de::Error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        let line = before.matches('\n').count() + 1;
        invalid(format!(
            "{file}, line {line}: {}; write each option as key = \"value\"",
            error.message()
        ))
    })?;
    let mut settings = Settings::new();
    for (key, value) in table {
        let (long, origin) = (key.to_lowercase().replace('_', "-"), format!("{key} in {file}"));
        let known = || long_names(command).filter(|&long| long != "config");
        if !is_option_of_any_command(&long) {
            let fix = match spelling::nearest(&long, known(), 1).pop() {
                _ if value.is_table() => "write the options without a [table]".into(),
                Some(near) => format!("did you mean {near}?"),
                None => format!("`tracer {} --help` lists them", command.get_name()),
            };
            return Err(invalid(format!(
                "{origin} is no option of `tracer {}`; {fix}",
                command.get_name()
            )));
        }
        let values = match value {
            Value::Array(items) => items.into_iter().map(scalar).collect(),
            Value::Table(pairs) => pairs
                .into_iter()
                .map(|(key, value)| Some(format!("{key}={}", scalar(value)?)))
                .collect(),
            other => scalar(other).map(|value| vec![value]),
        };
        let values = values.ok_or_else(|| {
            invalid(format!("{origin} must be a string, a number or a list of those"))
        })?;
        if let Some(first) = settings.insert(long, Setting { values, origin }) {
            return Err(invalid(format!("{} is also given as {key}; keep one", first.origin)));
        }
    }
    Ok(settings)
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

/// Turns a setting into flags. Each value is parsed alone, so that an error can name its origin.
fn flags(
    command: &str,
    option: &Arg,
    Setting { values, origin }: &Setting,
) -> Result<Vec<String>, Error> {
    let long = option.get_long().unwrap_or_default();
    if values.len() != 1 && !matches!(option.get_action(), ArgAction::Append) {
        return Err(invalid(format!("{origin} takes one value, not a list")));
    }
    let flag = |value: &String| {
        if !option.get_action().takes_values() {
            return match value.trim().to_lowercase().as_str() {
                "true" | "yes" | "on" | "1" => Ok(Some(format!("--{long}"))),
                "false" | "no" | "off" | "0" => Ok(None),
                _ => Err(invalid(format!("{origin} is {value}; make it true or false"))),
            };
        }
        let flag = format!("--{long}={value}");
        match Cli::command().try_get_matches_from(["tracer", command, &flag]) {
            Err(error)
                if matches!(error.kind(), ErrorKind::InvalidValue | ErrorKind::ValueValidation) =>
            {
                let choices = error
                    .get(ContextKind::ValidValue)
                    .map(|valid| format!("expected one of {valid}"));
                let fix = std::error::Error::source(&error).map(ToString::to_string).or(choices);
                Err(invalid(format!("{origin} cannot be '{value}': {}", fix.unwrap_or_default())))
            }
            _ => Ok(Some(flag)),
        }
    };
    values.iter().filter_map(|value| flag(value).transpose()).collect()
}
