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
    let (asked, card) = ("-c 200000 -ctk f16 -ctv f16", [("MIB", "64")]);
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
    let log = generate("", &[("MIB", "0")]).fails_with(&["for weights"]).log;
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
