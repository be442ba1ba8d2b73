//! llama.cpp's spellings of flags. clap reads `-ctk` as three flags, so they are translated first.

use std::ffi::OsString;

use anyhow::{Result, bail};
use clap::{Arg, Command};

/// Each short flag of several letters, with a long name of the same flag. Help shows the first
/// that a flag has.
const SPELLINGS: &[(&str, &str)] = &[
    ("-cb", "cont-batching"),
    ("-cmoe", "cpu-moe"),
    ("-cram", "cache-ram"),
    ("-ctk", "cache-type-k"),
    ("-ctkd", "spec-draft-type-k"),
    ("-ctv", "cache-type-v"),
    ("-ctvd", "spec-draft-type-v"),
    ("-ctxcp", "ctx-checkpoints"),
    ("-dev", "device"),
    ("-fa", "flash-attn"),
    ("-fit", "fit"),
    ("-fitc", "fit-ctx"),
    ("-fitt", "fit-target"),
    ("-hf", "hf-repo"),
    ("-hfd", "spec-draft-hf"),
    ("-hfr", "hf-repo"),
    ("-hfrd", "spec-draft-hf"),
    ("-jf", "json-schema-file"),
    ("-kvu", "kv-unified"),
    ("-md", "spec-draft-model"),
    ("-mg", "main-gpu"),
    ("-ncmoe", "n-cpu-moe"),
    ("-ngl", "n-gpu-layers"),
    ("-ngld", "spec-draft-ngl"),
    ("-no-cnv", "no-conversation"),
    ("-np", "parallel"),
    ("-ot", "override-tensor"),
    ("-rea", "reasoning"),
    ("-sm", "split-mode"),
    ("-st", "single-turn"),
    ("-sys", "system-prompt"),
    ("-sysf", "system-prompt-file"),
    ("-ts", "tensor-split"),
    ("-ub", "ubatch-size"),
];

/// Rewrites each flag as `--long` or `--long=value`. Values are never changed, and joining them to
/// their flags lets them start with a dash. `root` must have been built.
pub fn translate(
    root: &Command,
    arguments: impl IntoIterator<Item = OsString>,
) -> Result<Vec<OsString>> {
    let mut arguments = arguments.into_iter().peekable();
    let mut translated = Vec::from_iter(arguments.next());
    let mut command = root;
    while let Some(argument) = arguments.next() {
        let text = argument.to_str().unwrap_or_default();
        let (flag, attached) = text.split_once('=').map_or((text, None), |(f, v)| (f, Some(v)));
        let Some((arg, long)) = find(command, flag).and_then(|arg| Some((arg, arg.get_long()?)))
        else {
            // clap would take `-mx` for `-m x`. A number, as in `-n16`, is no such trap.
            if let [b'-', b'a'..=b'z', b'a'..=b'z' | b'-', ..] = flag.as_bytes() {
                let name = command.get_bin_name().unwrap_or(command.get_name());
                bail!("{name} has no flag {flag}: see `{name} --help`");
            }
            command = command.find_subcommand(text).unwrap_or(command);
            translated.push(argument);
            continue;
        };
        let values = arg.get_num_args().unwrap_or_default();
        let is_value = |next: &OsString| {
            values.min_values() > 0
                || values.takes_values() && !next.as_encoded_bytes().starts_with(b"-")
        };
        let mut joined = OsString::from(format!("--{long}"));
        if let Some(value) = attached.map(OsString::from).or_else(|| arguments.next_if(is_value)) {
            joined.push("=");
            joined.push(value);
        }
        translated.push(joined);
    }
    Ok(translated)
}

fn find<'a>(command: &'a Command, flag: &str) -> Option<&'a Arg> {
    let spelled = SPELLINGS.iter().find(|(short, _)| *short == flag).map(|(_, long)| *long);
    // llama.cpp takes `--top_k` for `--top-k`.
    let long = spelled.or(flag.strip_prefix("--")).map(|long| long.replace('_', "-"));
    command.get_arguments().find(|arg| match long.as_deref() {
        Some(long) => {
            arg.get_long() == Some(long) || arg.get_all_aliases().is_some_and(|a| a.contains(&long))
        }
        None => arg.get_short().is_some_and(|short| flag == format!("-{short}")),
    })
}

/// Writes the spellings into clap's help, where a short flag would stand.
pub fn annotate(help: &str) -> String {
    let annotate_line = |line: &str| {
        let flag = line.strip_prefix("      --").and_then(|rest| rest.split(' ').next());
        match SPELLINGS.iter().find(|(_, long)| Some(*long) == flag) {
            Some((short, _)) => format!("  {short}, {}\n", line.trim_start()),
            None => format!("{line}\n"),
        }
    };
    help.lines().map(annotate_line).collect()
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    fn translated(line: &str) -> Result<String> {
        let mut command = crate::Cli::command();
        command.build();
        let words = translate(&command, line.split(' ').map(OsString::from))?;
        Ok(words.join(" ".as_ref()).into_string().unwrap())
    }

    #[test]
    fn flags_are_translated_and_values_are_not() {
        assert_eq!(
            translated("kvern run -p -hf -hf a/b -sys --top_k --top_k 1 -n -1 -ctk=f16 -t2")
                .unwrap(),
            "kvern run --prompt=-hf --hf-repo=a/b --system-prompt=--top_k --top-k=1 \
             --n-predict=-1 --cache-type-k=f16 -t2"
        );
    }

    #[test]
    fn a_letter_means_what_the_subcommand_says() {
        assert_eq!(translated("kvern bench -p 8").unwrap(), "kvern bench --n-prompt=8");
        assert_eq!(translated("kvern ops test -o cpy").unwrap(), "kvern ops test --op=cpy");
    }

    #[test]
    fn flash_attention_may_have_a_value() {
        assert_eq!(
            translated("kvern run -fa -no-cnv -fa 1").unwrap(),
            "kvern run --flash-attn --no-conversation --flash-attn=1"
        );
    }

    #[test]
    fn an_unknown_flag_is_not_read_as_a_letter_and_its_value() {
        let error = translated("kvern run -mx 0").unwrap_err().to_string();
        assert_eq!(error, "kvern run has no flag -mx: see `kvern run --help`");
    }
}
