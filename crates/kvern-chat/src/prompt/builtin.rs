//! Templates that can be asked for by name, under llama.cpp's names.

/// A format in which each message is its role and its text between fixed markers.
struct Turns {
    name: &'static str,
    /// What comes before a message of the system, of the user and of the assistant.
    before: [&'static str; 3],
    after: [&'static str; 3],
}

const FORMATS: &[Turns] = &[
    Turns {
        name: "chatml",
        before: ["<|im_start|>system\n", "<|im_start|>user\n", "<|im_start|>assistant\n"],
        after: ["<|im_end|>\n"; 3],
    },
    Turns {
        name: "command-r",
        before: [
            "<|START_OF_TURN_TOKEN|><|SYSTEM_TOKEN|>",
            "<|START_OF_TURN_TOKEN|><|USER_TOKEN|>",
            "<|START_OF_TURN_TOKEN|><|CHATBOT_TOKEN|>",
        ],
        after: ["<|END_OF_TURN_TOKEN|>"; 3],
    },
    Turns {
        name: "deepseek3",
        before: ["", "<｜User｜>", "<｜Assistant｜>"],
        after: ["\n\n", "", "<｜end▁of▁sentence｜>"],
    },
    Turns {
        name: "gemma",
        before: [NO_ROLE, "<start_of_turn>user\n", "<start_of_turn>model\n"],
        after: ["<end_of_turn>\n"; 3],
    },
    Turns {
        name: "granite",
        before: [
            "<|start_of_role|>system<|end_of_role|>",
            "<|start_of_role|>user<|end_of_role|>",
            "<|start_of_role|>assistant<|end_of_role|>",
        ],
        after: ["<|end_of_text|>\n"; 3],
    },
    Turns { name: "llama2", before: [NO_ROLE, "[INST] ", ""], after: ["", " [/INST]", "</s>"] },
    Turns {
        name: "llama3",
        before: [
            "<|start_header_id|>system<|end_header_id|>\n\n",
            "<|start_header_id|>user<|end_header_id|>\n\n",
            "<|start_header_id|>assistant<|end_header_id|>\n\n",
        ],
        after: ["<|eot_id|>"; 3],
    },
    Turns {
        name: "mistral-v7",
        before: ["[SYSTEM_PROMPT] ", "[INST] ", " "],
        after: ["[/SYSTEM_PROMPT]", "[/INST]", "</s>"],
    },
    Turns {
        name: "mistral-v7-tekken",
        before: ["[SYSTEM_PROMPT]", "[INST]", ""],
        after: ["[/SYSTEM_PROMPT]", "[/INST]", "</s>"],
    },
    Turns {
        name: "phi3",
        before: ["<|system|>\n", "<|user|>\n", "<|assistant|>\n"],
        after: ["<|end|>\n"; 3],
    },
    Turns {
        name: "phi4",
        before: [
            "<|im_start|>system<|im_sep|>",
            "<|im_start|>user<|im_sep|>",
            "<|im_start|>assistant<|im_sep|>",
        ],
        after: ["<|im_end|>"; 3],
    },
    Turns {
        name: "vicuna",
        before: ["", "USER: ", "ASSISTANT: "],
        after: ["\n\n", "\n", "</s>\n"],
    },
    Turns {
        name: "zephyr",
        before: ["<|system|>\n", "<|user|>\n", "<|assistant|>\n"],
        after: ["<|endoftext|>\n"; 3],
    },
];

/// Marks a role that a format lacks. Its template refuses it, and so gets the text from the user.
const NO_ROLE: &str = "\0";

pub(crate) fn names() -> impl Iterator<Item = &'static str> {
    FORMATS.iter().map(|format| format.name)
}

/// The Jinja of the format with this name.
pub(crate) fn source(name: &str) -> Option<String> {
    let Turns { before, after, .. } = FORMATS.iter().find(|format| format.name == name)?;
    let mut source = String::from("{%- for message in messages %}\n{%- if false %}\n");
    for (index, role) in ["system", "user", "assistant"].into_iter().enumerate() {
        let (before, after) = (before[index], after[index]);
        if before != NO_ROLE {
            source += &format!("{{%- elif message.role == {role:?} %}}\n");
            source += &format!("{{{{- {before:?} + message.content + {after:?} }}}}\n");
        }
    }
    source += "{%- else %}\n{{- raise_exception('there is no role ' + message.role) }}\n";
    source += "{%- endif %}\n{%- endfor %}\n";
    // A model writes the space before its first word itself.
    let reply = before[2].trim_end_matches(' ');
    Some(source + &format!("{{%- if add_generation_prompt %}}{{{{ {reply:?} }}}}{{% endif %}}"))
}
