use std::collections::HashSet;
use std::path::Path;

use clap::CommandFactory;

use super::*;

fn built() -> Command {
    let mut command = crate::Cli::command();
    command.build();
    command
}

fn translated_in(line: &str, variables: &[(&str, &str)]) -> Result<(String, Vec<String>)> {
    let environment = |name: &str| variables.iter().find(|it| it.0 == name).map(|it| it.1.into());
    let found = translate(&built(), line.split(' ').map(OsString::from), &environment)?;
    Ok((found.arguments.join(" ".as_ref()).into_string().unwrap(), found.notes))
}

fn translated(line: &str) -> String {
    translated_in(line, &[]).unwrap().0
}

#[test]
fn flags_are_translated_and_values_are_not() {
    assert_eq!(
        translated("kvern run -p -hf -hf a/b -sys --top_k --top_k 1 -n -1 -ctk=f16 -t2 -- -cmoe"),
        "kvern run --prompt=-hf --hf-repo=a/b --system-prompt=--top_k --top-k=1 --n-predict=-1 \
         --cache-type-k=f16 -t2 -- -cmoe"
    );
}

#[test]
fn a_letter_means_what_the_subcommand_says() {
    assert_eq!(translated("kvern bench -p 8"), "kvern bench --n-prompt=8");
    assert_eq!(translated("kvern ops test -o cpy"), "kvern ops test --op=cpy");
}

#[test]
fn a_switch_takes_a_value_only_if_that_can_be_one() {
    assert_eq!(
        translated("kvern run -fa -no-cnv -fa 1 --color on -fa --color Hello"),
        "kvern run --flash-attn --no-conversation --flash-attn=1 --flash-attn Hello"
    );
}

#[test]
fn what_only_tunes_is_left_out_with_a_note_for_each_reason() {
    let (line, notes) =
        translated_in("kvern run --prio 2 --jinja --mlock --numa=x -n 1 --mirostat 0", &[])
            .unwrap();
    assert_eq!(line, "kvern run --n-predict=1");
    assert!(
        notes.len() == 2 && notes[0].starts_with("note: ignored --prio, --numa ("),
        "{notes:?}"
    );
}

#[test]
fn all_refusals_come_at_once() {
    let line = "kvern run --lora a -mx --mirostat 2 -i --port 1 --dynatemp-range 0.5";
    let error = translated_in(line, &[("LLAMA_ARG_RPC", "a")]).unwrap_err().to_string();
    for part in [
        "--lora (",
        "-mx (",
        "--mirostat, --dynatemp-range (",
        "`kvern chat`",
        "--port (that is for `kvern serve`)",
        "LLAMA_ARG_RPC (",
    ] {
        assert!(error.contains(part), "{part}: {error}");
    }
}

#[test]
fn variables_count_unless_the_command_line_says_otherwise() {
    let variables = [
        ("LLAMA_ARG_MODEL", "a.gguf"),
        ("LLAMA_ARG_CTX_SIZE", "8"),
        ("LLAMA_ARG_PORT", "1"),
        ("LLAMA_ARG_CPU_MOE", "0"),
        ("LLAMA_ARG_OFFLINE", "True"),
        ("LLAMA_ARG_UI", "false"),
    ];
    let found = |line| translated_in(line, &variables).unwrap().0;
    assert_eq!(
        found("kvern serve -c 4"),
        "kvern serve --no-webui --port=1 --offline --model=a.gguf --ctx-size=4"
    );
    assert_eq!(found("kvern run -hf a/b"), "kvern run --ctx-size=8 --offline --hf-repo=a/b");
    assert_eq!(found("kvern bench"), "kvern bench");
}

#[test]
fn the_table_agrees_with_the_commands() {
    let root = built();
    let commands = ["run", "chat", "serve"].map(|name| root.find_subcommand(name).unwrap());
    let mut names = HashSet::new();
    for row in Row::all() {
        assert!(row.names().all(|name| names.insert(name)), "{} is there twice", row.long_name());
        let mut args = commands.iter().flat_map(|it| it.get_arguments());
        let arg = args.find(|arg| arg.get_long() == Some(row.long_name()));
        let works = matches!(row.answer, Answer::Works | Answer::WorksOrIsIgnored);
        let takes_values = arg.map(|arg| arg.get_num_args().unwrap_or_default().takes_values());
        assert_eq!(takes_values, works.then_some(row.values() > 0), "{}", row.long_name());
    }
}

fn page() -> String {
    let mut page = String::from(
        "# llama.cpp's flags\n\n\
         What `kvern run`, `chat` and `serve` make of each flag of llama-cli, llama-completion and llama-server. An ignored flag gets a\n\
         note, and all that are refused are named in one error. A variable counts unless the command line has its flag; for one\n\
         with `NO_`, the same without that and a false value does too. [cli.md](cli.md) describes those that work.\n\n\
         | Answer | Flags and variables |\n|---|---|\n",
    );
    for &(answer, _) in table::TABLE {
        let text = match answer {
            Answer::Works => "**Works,** in the commands that list it".to_owned(),
            Answer::WorksOrIsIgnored => "**Works,** and the other commands ignore it".to_owned(),
            Answer::Always => "Accepted: kvern always does that".to_owned(),
            Answer::AlwaysIn(command) => format!("Accepted by `{command}`, which always does that"),
            Answer::Means(words) => format!("The same as `kvern {}`", words.join(" ")),
            Answer::Ignored(reason) => format!("Ignored: {reason}"),
            Answer::Refused(instead) => format!("**Refused:** {instead}"),
        };
        let describe = |row: Row| {
            let names =
                Vec::from_iter(row.names().map(str::to_owned).chain(row.variable())).join(" ");
            let neutral = row.neutral_value().map(|value| format!(" unless it is {value}"));
            format!("`{names}`{}", neutral.unwrap_or_default())
        };
        let rows = Vec::from_iter(Row::all().filter(|row| row.answer == answer).map(describe));
        page += &format!("| {text} | {} |\n", rows.join(", "));
    }
    page
}

#[test]
fn the_manuals_page_is_current() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/llama-cpp-flags.md");
    let found = std::fs::read_to_string(&path).unwrap_or_default().replace("\r\n", "\n");
    if found != page() {
        std::fs::write(&path, page()).unwrap();
        panic!("{} was out of date, and has been written anew", path.display());
    }
}

/// `KVERN_LLAMA_CPP_MODELS` names the `models` folder of a llama.cpp checkout.
#[test]
fn every_flag_in_llama_cpps_manuals_has_an_answer() {
    let Some(models) = std::env::var_os("KVERN_LLAMA_CPP_MODELS") else { return };
    let known = HashSet::<&str>::from_iter(Row::all().flat_map(Row::names));
    for tool in ["server", "cli", "completion"] {
        let manual =
            std::fs::read_to_string(Path::new(&models).join(format!("../tools/{tool}/README.md")))
                .unwrap();
        let rows = manual.lines().filter_map(|line| line.strip_prefix("| `-")?.split('`').next());
        let rows = Vec::from_iter(rows.map(|row| format!("-{row}")));
        let flags = rows.iter().flat_map(|row| row.split([' ', ',']));
        let unknown =
            Vec::from_iter(flags.filter(|word| word.starts_with('-') && !known.contains(word)));
        assert!(rows.len() > 100 && unknown.is_empty(), "{tool}: {unknown:?}");
    }
}
