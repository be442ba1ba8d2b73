//! llama.cpp's tokenizer cases and chat templates, from the folder that `KVERN_LLAMA_CPP_MODELS` names.

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use kvern_model::{Message, ModelFiles};
use serde_json::json;

use crate::support::{HfCopy, plain};

const VOCABULARIES: &[&str] = &[
    "llama-bpe",
    "llama-spm",
    "qwen2",
    "gpt-2",
    "command-r",
    "deepseek-coder",
    "deepseek-llm",
    "falcon",
    "gemma-4",
    "mpt",
    "phi-3",
    "qwen35",
    "refact",
    "starcoder",
];

fn models_folder(what: &str) -> Option<PathBuf> {
    let folder = std::env::var_os("KVERN_LLAMA_CPP_MODELS").map(PathBuf::from);
    if folder.is_none() {
        // Written directly, because the test harness hides what `eprintln!` prints.
        let advice = "set KVERN_LLAMA_CPP_MODELS to its models folder";
        let _ = writeln!(std::io::stderr(), "skipped llama.cpp's {what}: {advice}");
    }
    folder
}

#[test]
fn gpt_osss_own_template_renders() {
    let Some(folder) = models_folder("chat templates") else { return };
    let source = fs::read(folder.join("templates/openai-gpt-oss-120b.jinja")).unwrap();
    let template = HfCopy::new().write("chat_template.jinja", source).open().chat_template();
    let parameters = json!({ "type": "object", "properties": { "city": { "type": "string" } } });
    let function = json!({ "name": "weather", "description": "Rain?", "parameters": parameters });
    let variables = json!({ "tools": [{ "type": "function", "function": function }] });
    let template =
        template.unwrap().unwrap().with_variables(variables.as_object().unwrap().clone());

    let text = template.render(&[Message::new("user", "Hi")], true).unwrap();
    assert!(text.starts_with("<|start|>system<|message|>"), "{text}");
    assert!(text.contains("type weather = (_: {\ncity?: string,\n}) => any;"), "{text}");
    assert!(text.ends_with("<|start|>user<|message|>Hi<|end|><|start|>assistant"), "{text}");
}

#[test]
fn every_case_gives_llama_cpps_ids() {
    let Some(folder) = models_folder("tokenizer cases") else { return };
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
