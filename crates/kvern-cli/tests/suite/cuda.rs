//! Cards and drivers that are old, small or failing. Only `kvern-cuda`'s emulator can be those, so
//! these run under it, with `--ignored`.

use std::process::Command;

use crate::support::*;

fn emulated(words: &str, settings: &[(&str, &str)]) -> Command {
    assert!(std::env::var_os("KVERN_EMULATOR").is_some(), "run this under emulator/run");
    let mut command = kvern(words);
    command.env("KVERN_EMULATOR_CARDS", "86");
    command.envs(settings.iter().map(|(name, value)| (format!("KVERN_EMULATOR_{name}"), value)));
    command
}

fn generate(flags: &str, settings: &[(&str, &str)]) -> Command {
    emulated(&format!("run {TINY} -p Hello -n 4 --temp 0 {flags}"), settings)
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn a_card_is_chosen_unasked_and_says_what_the_cpu_does() {
    let printed = generate("", &[]).succeeds();
    printed.assert_logged("device: CUDA0 (emulated sm_86), all 3 layers");
    assert_eq!(printed.out, generate("--device cpu", &[]).succeeds().out);
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn an_old_card_or_driver_gives_way_to_vulkan_and_says_why() {
    let flags = if has_gpu() { "--device gpu" } else { "" };
    for (setting, cause) in
        [(("CARDS", "75"), "compute capability 7.5"), (("DRIVER", "12000"), "CUDA 12.0")]
    {
        let printed = generate(flags, &[setting]).succeeds();
        printed.assert_logged("not using CUDA, so trying Vulkan");
        printed.assert_logged(cause);
        printed.assert_logged(if flags.is_empty() { "device: CPU" } else { "device: Vulkan0" });
    }
    generate("", &[("CARDS", "75 86")]).succeeds().assert_logged("device: CUDA1");
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn a_context_that_does_not_fit_is_refused_with_flags_that_do() {
    let (asked, card) = ("-c 200000 -ctk f16 -ctv f16 --fit off", [("MIB", "64")]);
    let sizes =
        ["CUDA0 has 64.0 MiB", "for weights", "for a cache of 200000 tokens", "for scratch"];
    let log = generate(asked, &card).fails_with(&sizes).log;
    let (_, remedies) = log.trim_end().split_once("it would fit with ").unwrap();
    let [context, types, layers] = remedies.split(", or with ").collect::<Vec<_>>()[..] else {
        panic!("{log}")
    };
    assert_eq!((types, layers), ("-ctk kv4 -ctv kv4", "-ngl 1"));
    generate(&format!("{asked} -ngl 2"), &card).fails_with(&["would fit with", layers]);
    for remedy in [context, types, layers] {
        generate(&format!("{asked} {remedy}"), &card).succeeds();
    }
    let longest: usize = context.strip_prefix("-c ").unwrap().parse().unwrap();
    generate(&format!("{asked} -c {}", longest + 1), &card)
        .fails_with(&["would fit with", context]);
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn a_model_that_does_not_fit_is_sent_to_the_cpu() {
    generate("", &[("MIB", "0")]).succeeds().assert_logged("0 of 3 layers");
    let log = generate("--fit off", &[("MIB", "0")]).fails_with(&["for weights"]).log;
    assert!(log.ends_with("it would fit with -ngl 0\n"), "{log}");
    generate("-ngl 0", &[("MIB", "0")]).succeeds();
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn a_card_that_fails_gives_an_error() {
    // While loading, in the prompt, while a graph is recorded, and in its replay.
    for launch in ["1", "25", "55", "85"] {
        let mut command = generate("-n 32 --ignore-eos", &[("FAILING_LAUNCH", launch)]);
        command.fails_with(&["CUDA failed", "unspecified launch failure", "--device cpu"]);
    }
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn a_model_that_does_not_fit_takes_the_other_card_and_then_the_cpu() {
    let flags = "-c 200000 -ctk f16 -ctv f16 --fit-target 1";
    let expected = generate(&format!("{flags} --device cpu"), &[]).succeeds().out;
    for (cards, placed) in
        [("86 86", "devices: all 3 layers: 1 on CUDA0, 2 on CUDA1"), ("86", "2 of 3 layers")]
    {
        let settings = [("CARDS", cards), ("MIB", "128")];
        let printed = generate(flags, &settings).succeeds();
        printed.assert_logged(placed);
        assert_eq!(printed.out, expected);
        emulated(&format!("plan {TINY} {flags}"), &settings).succeeds().assert_logged(placed);
    }
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn llama_cpps_flags_place_layers_and_experts() {
    let run = |flags: &str| {
        let words = format!(
            "run -m testdata/families/qwen3moe/model.gguf -no-cnv -p Hello -n 4 --temp 0 {flags}"
        );
        emulated(&words, &[("CARDS", "86 86")])
    };
    let expected = run("--device cpu").succeeds().out;
    for (flags, logged) in [
        ("-cmoe -ngl 99", "experts: those of 2 layers are in RAM"),
        ("-ncmoe 1", "experts: those of 1 layer are in RAM"),
        (r"-ot blk\.0\.ffn_.*=CUDA0 -ot exps=CPU", "experts: those of 1 layer are in RAM"),
        ("-ts 2,1", "2 on CUDA0, 1 on CUDA1"),
        ("-dev CUDA1,CUDA0 -ts 0.3/0.7 -sm row", "1 on CUDA1, 2 on CUDA0"),
        ("-sm none -mg 1", "device: CUDA1"),
    ] {
        let printed = run(flags).succeeds();
        printed.assert_logged(logged);
        assert_eq!(printed.out, expected, "{flags}");
    }
    run("-ts 1,1,1").fails_with(&["among 3 GPUs, and there are 2"]);
    run("-sm none -mg 2").fails_with(&["-mg 2", "CUDA1"]);
}
