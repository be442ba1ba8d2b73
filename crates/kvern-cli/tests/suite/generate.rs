//! `run`, `chat` and `tokenize`.

use std::fs;
use std::process::Command;

use crate::support::*;

fn run(flags: &str) -> Command {
    kvern(&format!("run {TINY} --device cpu -n 12 --ignore-eos {flags}"))
}

#[test]
fn the_text_goes_to_standard_output_and_the_rest_to_the_log() {
    let printed = run("-p stone --temp 0 -ctv tbq3_0 -c 200 -t 1").succeeds();
    printed.assert_logged("device: CPU");
    printed.assert_logged("cache: kv4 keys, tbq3_0 values, up to 200 tokens, in host memory");
    printed.assert_logged("generated: 12 tokens at ");
    assert!(printed.out.len() > 8 && !printed.out.contains("tokens"), "{:?}", printed.out);
}

#[test]
fn the_log_says_which_layers_forget_and_a_chat_reuses_them() {
    let turns = format!("{}\nAnd then?\n", "Who turns the stone? ".repeat(40));
    for (family, kept) in [
        ("gemma3", "2 of 3 layers keep only a window of 100 tokens, and 2 checkpoints"),
        ("qwen35", "2 of 3 layers keep only an f32 recurrent state, and 2 checkpoints"),
    ] {
        let chat = format!("chat -m testdata/families/{family}/hf -dev cpu -n 200 -ctxcp 2");
        let printed = kvern(&chat).succeeds_given(&turns);
        printed.assert_logged(kept);
        printed.assert_logged(" reused)");
    }
    let bench = "bench -m testdata/families/rwkv6qwen2/model.gguf -dev cpu -p 8 -n 2 -d 130 -r 2";
    kvern(bench).succeeds().assert_logged("cache: no keys or values");
    run("-p stone --ctx-checkpoints 99999999999").fails_with(&["at most 1024 checkpoints"]);
}

#[test]
fn short_and_long_flags_and_both_file_formats_give_one_text() {
    let short = format!(
        "run {TINY} -dev cpu -p stone -sys mill -n 12 -c 256 -b 64 -ub 32 -t 2 -s 5 -ctk f32 \
         -ctv f32 -fa on -ngl 99 --temp 0.9 --top-k 30 --top-p 0.9 --min-p 0.01 \
         --repeat-penalty 1.1"
    );
    let long = format!(
        "run {TINY_GGUF} --device none --prompt stone --system-prompt mill --predict 12 \
         --ctx-size 256 --batch-size 64 --ubatch-size 32 --threads -1 --seed 5 --cache-type-k f32 \
         --cache-type-v=f32 --flash-attn 1 --gpu-layers all --temperature 0.9 --top_k 30 \
         --top-p 0.9 --min-p 0.01 --repeat-penalty 1.1"
    );
    let text = kvern(&short).succeeds().out;
    assert_eq!(kvern(&long).succeeds().out, text);
    assert_ne!(kvern(&short).args(["-s", "6"]).succeeds().out, text);
}

#[test]
fn a_random_seed_is_logged_and_repeats_its_text() {
    let first = run("-p stone -s -1").succeeds();
    let seed = first.log.lines().find_map(|line| line.strip_prefix("seed: ")).unwrap();
    assert_eq!(run(&format!("-p stone -s {seed}")).succeeds().out, first.out);
}

#[test]
fn plain_completion_has_no_template_and_a_prompt_may_look_like_a_flag() {
    let ids = kvern(&format!("tokenize {TINY} -p -hf --ids")).succeeds().json();
    let count = ids.as_array().unwrap().len();
    let printed = run("-no-cnv -p -hf -fa off").succeeds();
    printed.assert_logged(&format!("prompt: {count} tokens"));
    printed.assert_logged("attention is always fused");
}

#[test]
fn generation_stops_at_the_end_of_the_context_and_says_so() {
    let printed = run("-no-cnv -p a -n -1 -c 140").succeeds();
    printed.assert_logged("stopped: the context of 140 tokens is full");
    printed.assert_logged("generated: 139 tokens");
}

#[test]
fn a_utf16_file_is_the_same_prompt_as_its_text() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let units = "\u{feff}石\n臼\r\n".encode_utf16();
    fs::write(&file, Vec::from_iter(units.flat_map(u16::to_le_bytes))).unwrap();
    let from_file = run("-no-cnv --temp 0 -f").arg(file.path()).succeeds();
    assert_eq!(from_file.out, run(r"-no-cnv --temp 0 -p 石\n臼").succeeds().out);
    assert_ne!(from_file.out, run(r"-no-cnv --temp 0 -p 石\n臼 --no-escape").succeeds().out);
}

#[test]
fn the_log_says_what_runs_where_on_a_gpu() {
    if !has_gpu() {
        return;
    }
    let on_gpu = |flags| run(&format!("-p stone --temp 0 -ctk f16 -ctv f16 --device gpu {flags}"));
    let whole = on_gpu("").succeeds();
    whole.assert_logged("all 3 layers");
    whole.assert_logged("in the memory of ");
    assert!(!whole.log.contains("fallback"), "{}", whole.log);

    let split = on_gpu("-ngl 2 --cpu-ops set_rows").succeeds();
    split.assert_logged("2 of 3 layers");
    split.assert_logged("fallback: set_rows (1x) runs on the CPU: as asked");
    assert_eq!(split.out, whole.out);
}

#[test]
fn the_log_names_a_recurrent_head_size_that_leaves_the_gpu() {
    if !has_gpu() {
        return;
    }
    let model = "testdata/families/rwkv6qwen2-16/model.gguf";
    let printed = kvern(&format!("bench -m {model} --device gpu -p 0 -n 1 -r 1")).succeeds();
    printed.assert_logged("fallback: gated_linear_attn (2x) runs on the CPU: ");
    printed.assert_logged("heads of 64 or 128, not 16");
}

#[test]
fn a_chat_reuses_its_earlier_turns_until_it_is_cleared() {
    let flags = format!("{TINY} --device cpu -sys mill -n 6 --temp 0 --ignore-eos");
    let input = "a\\\nb\n\nsecond\n/clear\na\\\nb\n/exit\nunread\n";
    let printed = kvern(&format!("chat {flags}")).succeeds_given(input);
    let answer = kvern(&format!(r"run {flags} -p a\nb")).succeeds().out;
    assert!(printed.out.starts_with(&answer) && printed.out.ends_with(&answer), "{}", printed.out);

    let counts = |line: &str| {
        let numbers = line.strip_prefix("prompt: ")?.split([' ', '(']);
        Some(Vec::from_iter(numbers.filter_map(|word| word.parse::<usize>().ok()).take(2)))
    };
    let turns: Vec<_> = printed.log.lines().filter_map(counts).collect();
    let first = turns[0][0];
    assert_eq!(turns.len(), 3);
    assert!(turns[1][0] > first && turns[1][1] >= first, "{turns:?}");
    assert_eq!(turns[2], [first, first - 1]);
}

#[test]
fn tokenize_takes_a_file_whole() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "<|turn|>\n").unwrap();
    let ids = |flags| {
        let mut command = kvern(&format!("tokenize {TINY_GGUF} --ids {flags} -f"));
        serde_json::from_value::<Vec<u32>>(command.arg(file.path()).succeeds().json()).unwrap()
    };
    let plain = ids("");
    assert_eq!((&plain[..2], plain.len()), (&[0, 2][..], 3));
    assert_eq!(ids("--no-bos"), plain[1..]);
    assert!(!ids("--no-parse-special").contains(&2));

    let listed = kvern(&format!("tokenize {TINY} --stdin")).succeeds_given("<|turn|>\n").out;
    assert_eq!(listed.lines().nth(1), Some("     2 -> \"<|turn|>\""));
}

#[test]
fn help_shows_llama_cpps_spellings() {
    let help = kvern("run --help").succeeds().out;
    for flag in ["-hf, --hf-repo", "-ctk, --cache-type-k", "-no-cnv, --no-", "-ngl, --n-gpu-layers"]
    {
        assert!(help.contains(flag), "{flag} is not in:\n{help}");
    }
}

#[test]
fn the_manual_has_every_flag() {
    let manual = fs::read_to_string(root().join("docs/cli.md")).unwrap();
    let commands = "run,chat,bench,perplexity,tokenize,plan,ops test,ops perf,ops support";
    for command in commands.split(',') {
        let help = kvern(&format!("{command} --help")).succeeds().out;
        let words = help.lines().filter(|line| line.trim_start().starts_with('-'));
        let flags = words.flat_map(|line| line.split([' ', ',']));
        for flag in flags.filter(|word| word.starts_with("--")) {
            assert!(manual.contains(flag), "docs/cli.md lacks {flag} of {command}");
        }
    }
}

#[test]
fn a_prompt_cache_spares_the_next_run_its_prompt_and_is_never_replaced_by_mistake() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("my prompt.kvs");
    let run = |flags: &str| {
        let mut command = kvern(&format!("run {TINY} --device cpu --temp 0 -n 8 {flags}"));
        command.args(["-p", &"one two ".repeat(40), "--prompt-cache"]).arg(&path);
        command
    };
    run("--prompt-cache-ro").fails_with(&["my prompt.kvs"]);
    let first = run("").succeeds();
    assert!(!first.log.contains("reused"));
    let stored = std::fs::read(&path).unwrap();

    let second = run("--prompt-cache-ro").succeeds();
    let tokens = first.log.split("prompt: ").nth(1).unwrap().split(' ').next().unwrap();
    second.assert_logged(&format!("({} reused)", tokens.parse::<usize>().unwrap() - 1));
    assert_eq!(second.out, first.out);

    run("-ctk f16").fails_with(&["my prompt.kvs", "kv4 (keys)", "not f16"]);
    assert!(std::fs::read(&path).unwrap() == stored);
    run("--prompt-cache-all").succeeds();
    assert!(std::fs::read(&path).unwrap().len() > stored.len());
}

#[test]
fn a_prompt_may_be_piped_in_be_an_argument_or_be_both() {
    let ask = |flags: &str, words: &[&str], input: &str| {
        let mut command = kvern(&format!("run {TINY} -dev cpu --temp 0 -n 8 --ignore-eos {flags}"));
        command.args(words).succeeds_given(input)
    };
    let expected = ask("-p", &["Some grain.\n\nGrind it."], "").out;
    assert_eq!(ask("", &[], "Some grain.\n\nGrind it.\n").out, expected);
    assert_eq!(ask("", &["Some grain.\n\nGrind it."], "").out, expected);
    assert_eq!(ask("", &["Grind it."], "Some grain.\n").out, expected);
    assert_eq!(ask("-f - -p", &["Grind it."], "\u{feff}Some grain.\r\n").out, expected);

    let unread = ask("-p", &["Some grain.\n\nGrind it."], "Chaff");
    assert_eq!(unread.out, expected);
    assert_eq!(unread.log.contains("standard input is not read"), cfg!(unix));
}

#[test]
fn biases_and_lists_of_samplers_steer_the_text() {
    let text = |flags: &str| {
        kvern(&format!("run {TINY} -dev cpu -no-cnv -p a -n 6 -s 1 {flags}")).succeeds().out
    };
    let id = kvern(&format!("tokenize {TINY} --ids --no-bos -p z")).succeeds().json()[0].clone();
    assert_eq!(text(&format!("-l {id}+100")), "zzzzzz\n");
    let unfiltered = text("--top-k 0 --top-p 1 --min-p 0");
    assert_eq!(
        [text("--top-k 1 --samplers temperature"), text("--top-k 1 --sampler-seq t")],
        [unfiltered.as_str(); 2]
    );
}

#[test]
fn a_chat_is_saved_loaded_and_answered_again() {
    let folder = tempfile::tempdir().unwrap();
    let [notes, saved] = ["my notes.txt", "talk.json"].map(|name| folder.path().join(name));
    fs::write(&notes, "Some grain.\n").unwrap();
    let (notes_name, saved_name) = (notes.display(), saved.display());
    let chat = || kvern(&format!("chat {TINY} -dev cpu --temp 0 -n 6 --ignore-eos"));
    let whole = chat()
        .succeeds_given(&format!("/read {notes_name}\nGrind it.\n/save {saved_name}\nAnd then?\n"))
        .out;
    let file: serde_json::Value = serde_json::from_slice(&fs::read(&saved).unwrap()).unwrap();
    assert_eq!(file["messages"][0]["content"], "Some grain.\n\nGrind it.");
    assert_eq!(
        chat().succeeds_given(&format!("/load {saved_name}\n/regen\nAnd then?\n")).out,
        whole
    );

    for command in ["/save", "/load"] {
        fs::write(&saved, format!("{command} {notes_name}\n")).unwrap();
        chat().stdin(fs::File::open(&saved).unwrap()).fails_with(&["my notes.txt", "conversation"]);
    }
    assert_eq!(fs::read_to_string(&notes).unwrap(), "Some grain.\n");
}
