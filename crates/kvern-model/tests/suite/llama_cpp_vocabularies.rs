//! llama.cpp's tokenizer cases, from the folder that `KVERN_LLAMA_CPP_MODELS` names.

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use kvern_model::ModelFiles;

use crate::support::plain;

const VOCABULARIES: &[&str] = &[
    "llama-bpe",
    "llama-spm",
    "qwen2",
    "gpt-2",
    "command-r",
    "deepseek-coder",
    "deepseek-llm",
    "falcon",
    "mpt",
    "phi-3",
    "qwen35",
    "refact",
    "starcoder",
];

#[test]
fn every_case_gives_llama_cpps_ids() {
    let Some(folder) = std::env::var_os("KVERN_LLAMA_CPP_MODELS").map(PathBuf::from) else {
        // Written directly, because the test harness hides what `eprintln!` prints.
        let notice =
            "skipped llama.cpp's tokenizer cases: set KVERN_LLAMA_CPP_MODELS to its models folder";
        return writeln!(std::io::stderr(), "{notice}").unwrap();
    };
    for name in VOCABULARIES {
        let path = |extension| folder.join(format!("ggml-vocab-{name}.gguf{extension}"));
        let tokenizer = ModelFiles::open(path("")).unwrap().tokenizer().unwrap();
        let [inputs, outputs] =
            [".inp", ".out"].map(|extension| fs::read_to_string(path(extension)).unwrap());
        let texts: Vec<_> = inputs.split_terminator("\n__ggml_vocab_test__\n").collect();
        assert!(texts.len() > 40 && texts.len() == outputs.lines().count(), "{name}");

        for (text, line) in texts.into_iter().zip(outputs.lines()) {
            let expected: Vec<u32> =
                line.split_whitespace().map(|id| id.parse().unwrap()).collect();
            assert_eq!(plain(&tokenizer, text), expected, "{name}: {text:?}");
            assert_eq!(tokenizer.decode(&expected), text, "{name}");
        }
    }
}
