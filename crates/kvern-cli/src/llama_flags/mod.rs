//! llama.cpp's flags and variables, translated for clap, which would read `-ctk` as three flags.
//! Those that are none of kvern's own are ignored with a note or refused, as the [`table`] says.

mod row;
mod table;
#[cfg(test)]
mod tests;

use std::ffi::OsString;
use std::iter::Peekable;

use anyhow::{Result, bail};
use clap::{Arg, Command};

use self::row::{Row, is_switch_value};
use self::table::Answer;

/// The commands that read llama.cpp's variables.
const READERS: [&str; 4] = ["run", "chat", "serve", "plan"];

pub struct Translated {
    /// Each flag is `--long` or `--long=value`. Values are never changed, and joining them to their
    /// flags lets them start with a dash.
    pub arguments: Vec<OsString>,
    /// What to say of the flags that are left out.
    pub notes: Vec<String>,
}

/// Flags, gathered by what is said of them.
#[derive(Default)]
struct Remarks(Vec<(String, Vec<String>)>);

impl Remarks {
    fn add(&mut self, flag: &str, remark: &str) {
        match self.0.iter_mut().find(|(known, _)| known == remark) {
            Some((_, flags)) if flags.iter().any(|known| known == flag) => {}
            Some((_, flags)) => flags.push(flag.to_owned()),
            None => self.0.push((remark.to_owned(), vec![flag.to_owned()])),
        }
    }

    fn lines(&self) -> impl Iterator<Item = String> {
        self.0.iter().map(|(remark, flags)| format!("{} ({remark})", flags.join(", ")))
    }
}

struct Translator<'a> {
    root: &'a Command,
    command: &'a Command,
    arguments: Vec<OsString>,
    /// Where the command's own arguments start, and those that it has.
    start: usize,
    given: Vec<&'a Arg>,
    ignored: Remarks,
    refused: Remarks,
}

/// `root` must have been built. The error names every flag that is refused.
pub fn translate(
    root: &Command,
    arguments: impl IntoIterator<Item = OsString>,
    environment: &dyn Fn(&str) -> Option<OsString>,
) -> Result<Translated> {
    let mut words = arguments.into_iter().peekable();
    let arguments = Vec::from_iter(words.next());
    let (ignored, refused) = Default::default();
    let mut translator = Translator {
        root,
        command: root,
        arguments,
        start: 1,
        given: Vec::new(),
        ignored,
        refused,
    };
    while let Some(word) = words.next() {
        if word == "--" {
            translator.arguments.extend([word].into_iter().chain(words.by_ref()));
        } else if let Some(meant) = translator.take(word, &mut words) {
            translator.arguments.truncate(1);
            translator.arguments.extend(meant.iter().map(OsString::from));
            return Ok(Translated { arguments: translator.arguments, notes: Vec::new() });
        }
    }
    if READERS.contains(&translator.command.get_name()) {
        translator.read(environment);
    }
    let Translator { command, arguments, ignored, refused, .. } = translator;
    let wants_help = arguments.iter().any(|word| word == "--help");
    if !refused.0.is_empty() && !wants_help {
        let name = command.get_bin_name().unwrap_or(command.get_name());
        bail!(
            "{name} cannot take {}; see `{name} --help`",
            Vec::from_iter(refused.lines()).join(", or ")
        );
    }
    Ok(Translated {
        arguments,
        notes: ignored.lines().map(|line| format!("note: ignored {line}")).collect(),
    })
}

fn joined(arg: &Arg, value: Option<OsString>) -> OsString {
    let mut joined = OsString::from(format!("--{}", arg.get_long().unwrap_or_default()));
    if let Some(value) = value {
        joined.push("=");
        joined.push(value);
    }
    joined
}

impl<'a> Translator<'a> {
    /// Takes one argument, with its values. Returns what it stands for, if that replaces all others.
    fn take(
        &mut self,
        word: OsString,
        rest: &mut Peekable<impl Iterator<Item = OsString>>,
    ) -> Option<&'static [&'static str]> {
        let text = word.to_str().unwrap_or_default();
        let (given, attached) =
            text.split_once('=').map_or((text, None), |(flag, value)| (flag, Some(value.into())));
        // llama.cpp takes `--top_k` for `--top-k`.
        let flag = if given.starts_with("--") { given.replace('_', "-") } else { given.to_owned() };
        let row = Row::all().find(|row| row.names().any(|name| name == flag));
        // A single letter means what the command says, or nothing.
        let by_row = || self.arg_of(row.filter(|_| flag.len() > 2)?);
        if let Some(arg) = self.find(&flag).or_else(by_row) {
            let values = arg.get_num_args().unwrap_or_default();
            let is_value = |next: &OsString| {
                values.min_values() > 0 || values.takes_values() && is_switch_value(next)
            };
            self.arguments.push(joined(arg, attached.or_else(|| rest.next_if(is_value))));
            self.given.push(arg);
        } else if let Some(row) = row {
            if let Answer::Means(meant) = row.answer {
                return Some(meant);
            }
            let mut values = Vec::from_iter(attached);
            values.extend(rest.by_ref().take(row.values().saturating_sub(values.len())));
            if values.is_empty() {
                rest.next_if(|next| row.may_take(next));
            }
            self.answer(row, given, values.first());
        } else if let [b'-', b'a'..=b'z', b'a'..=b'z' | b'-', ..] = flag.as_bytes() {
            // clap would take `-mx` for `-m x`. A number, as in `-n16`, is no such trap.
            self.refused.add(given, "there is no such flag");
        } else {
            if let Some(command) = self.command.find_subcommand(text) {
                self.command = command;
                self.start = self.arguments.len() + 1;
            }
            self.arguments.push(word);
        }
        None
    }

    fn find(&self, flag: &str) -> Option<&'a Arg> {
        self.command.get_arguments().find(|arg| match flag.strip_prefix("--") {
            Some(long) => {
                arg.get_long() == Some(long)
                    || arg.get_all_aliases().is_some_and(|it| it.contains(&long))
            }
            None => arg.get_short().is_some_and(|short| flag == format!("-{short}")),
        })
    }

    fn arg_of(&self, row: Row) -> Option<&'a Arg> {
        let is_own = matches!(row.answer, Answer::Works | Answer::WorksOrIsIgnored);
        self.find(&format!("--{}", row.long_name())).filter(|_| is_own)
    }

    /// For a flag that the command does not have.
    fn answer(&mut self, row: Row, flag: &str, value: Option<&OsString>) {
        let number = value.and_then(|value| value.to_str()?.parse().ok());
        match row.answer {
            _ if number.is_some() && number == row.neutral_value() => {}
            Answer::Always | Answer::Means(_) => {}
            Answer::AlwaysIn(command) if command == self.command.get_name() => {}
            Answer::AlwaysIn(command) => self.refused.add(flag, &format!("use `kvern {command}`")),
            Answer::Works => {
                let has_it = |name: &&str| {
                    let mut args = self
                        .root
                        .find_subcommand(name)
                        .into_iter()
                        .flat_map(Command::get_arguments);
                    args.any(|arg| arg.get_long() == Some(row.long_name()))
                };
                let other = READERS.into_iter().find(has_it).unwrap_or("run");
                self.refused.add(flag, &format!("that is for `kvern {other}`"));
            }
            Answer::WorksOrIsIgnored => self.ignored.add(flag, "that tunes another command"),
            Answer::Ignored(reason) => self.ignored.add(flag, reason),
            Answer::Refused(instead) => self.refused.add(flag, instead),
        }
    }

    /// Adds the flags that variables ask for, unless the command line has them or something in their place.
    fn read(&mut self, environment: &dyn Fn(&str) -> Option<OsString>) {
        for row in Row::all() {
            let Some((variable, value)) = row.asked_by(environment) else { continue };
            let Some(arg) = self.arg_of(row) else {
                if matches!(row.answer, Answer::Ignored(_) | Answer::Refused(_)) {
                    self.answer(row, &variable, value.as_ref());
                }
                continue;
            };
            let excludes = |a: &Arg, b: &Arg| self.command.get_arg_conflicts_with(a).contains(&b);
            if !self
                .given
                .iter()
                .any(|&given| given == arg || excludes(given, arg) || excludes(arg, given))
            {
                self.arguments.insert(self.start, joined(arg, value));
            }
        }
    }
}

/// Writes llama.cpp's short spellings into clap's help, where a short flag would stand.
pub fn annotate(help: &str) -> String {
    let annotate_line = |line: &str| {
        let flag = line.strip_prefix("      --").and_then(|rest| rest.split(' ').next());
        let row = Row::all().find(|row| Some(row.long_name()) == flag);
        match row.and_then(|row| row.names().find(|name| name.len() > 2 && !name.starts_with("--")))
        {
            Some(short) => format!("  {short}, {}\n", line.trim_start()),
            None => format!("{line}\n"),
        }
    };
    help.lines().map(annotate_line).collect()
}
