//! How models write their calls. A run of calls is
//!
//! ```text
//! opener list.start head arguments (list.next head arguments)* tail
//! ```
//!
//! The patterns are regular expressions, spaced as the templates write, in which `NAME` is a name.
//! A model may write any white space or none for a space or a `\n`, and also at a `~`.

#[derive(Debug, PartialEq)]
pub(crate) struct CallSyntax {
    /// A template that has all of these has the syntax.
    pub signs: &'static [&'static str],
    pub opener: Opener,
    pub list: Option<List>,
    /// The ways to begin a call, up to its arguments.
    pub heads: &'static [&'static str],
    pub arguments: Arguments,
    pub tail: &'static str,
    /// A pattern of what stands between two runs. `None` where a turn has only one.
    pub between_runs: Option<&'static str>,
    /// The parts of all these that may be control tokens.
    pub markers: &'static [&'static str],
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Opener {
    /// Any of these, anywhere in the answer. The first is the usual one.
    Markers(&'static [&'static str]),
    /// None: the answer is a call if it starts as a call to one of the tools does.
    StartOfAnswer,
    /// None: the head is the header of a message, which names a recipient.
    Header,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct List {
    pub start: &'static str,
    pub next: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Arguments {
    /// An object, in JSON or something like it.
    Literal(Literals),
    Tagged(Tags),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Literals {
    Json,
    /// `(key='text', other=True)`
    Python,
    /// `{key:<|"|>text<|"|>}`, whose strings have no escapes.
    Gemma,
}

impl Literals {
    pub const GEMMA_QUOTE: &str = r#"<|"|>"#;
}

/// Each argument between tags. A string is written as it is, and anything else as JSON.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Tags {
    /// A pattern of all that comes before a value.
    pub key: &'static str,
    /// What is written on both sides of a value, and is no part of it.
    pub padding: &'static str,
    /// The text that ends a value.
    pub close: &'static str,
    /// A pattern of what follows the last argument.
    pub end: &'static str,
}

const JSON: Arguments = Arguments::Literal(Literals::Json);
const JSON_HEAD: &str = r#"~\{~"name": "NAME", "arguments": "#;
const JSON_LIST: List = List { start: r"~\[", next: r"~\}~, " };

/// Qwen 2.5 and 3, SmolLM3, Granite 4 and Hermes. A template that has no syntax is given this one.
pub(crate) const GENERIC: CallSyntax = CallSyntax {
    signs: &["<tool_call>", "arguments"],
    opener: Opener::Markers(&["<tool_call>"]),
    list: None,
    heads: &[r#"\n\{~"name": "NAME", "arguments": "#],
    arguments: JSON,
    tail: r"~\}\n</tool_call>",
    between_runs: Some(r"\n"),
    markers: &["<tool_call>", "</tool_call>"],
};

const MISTRAL: CallSyntax = CallSyntax {
    signs: &["[TOOL_CALLS]", "[ARGS]"],
    opener: Opener::Markers(&["[TOOL_CALLS]"]),
    list: None,
    heads: &[r"NAME(?:\[CALL_ID\][A-Za-z0-9]{9})?\[ARGS\]"],
    arguments: JSON,
    tail: "",
    between_runs: Some(""),
    markers: &["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
};

const LFM2: CallSyntax = CallSyntax {
    signs: &["List of tools: "],
    opener: Opener::Markers(&["<|tool_call_start|>"]),
    list: Some(List { start: r"~\[", next: "~, " }),
    heads: &[r"~NAME\("],
    arguments: Arguments::Literal(Literals::Python),
    tail: r"~\]~<\|tool_call_end\|>",
    between_runs: None,
    markers: &["<|tool_call_start|>", "<|tool_call_end|>"],
};

/// The first whose signs a template has is its syntax.
pub(super) const ALL: &[CallSyntax] = &[
    // Qwen 3.5 to 4, and Coder.
    CallSyntax {
        signs: &["<tool_call>", "<parameter="],
        heads: &[r"\n<function=NAME>\n"],
        arguments: Arguments::Tagged(Tags {
            key: "~<parameter=NAME>",
            padding: "\n",
            close: "</parameter>\n",
            end: "~</function>",
        }),
        tail: r"\n</tool_call>",
        ..GENERIC
    },
    // GLM and Spark. The head ends with the `<` of the first tag, so that the name has an end.
    CallSyntax {
        signs: &["<tool_call>", "<arg_key>"],
        heads: &["~NAME~<"],
        arguments: Arguments::Tagged(Tags {
            key: "(?:~<)?arg_key>NAME</arg_key>~<arg_value>",
            padding: "",
            close: "</arg_value>",
            end: "(?:~<)?/tool_call>",
        }),
        tail: "",
        markers: &[
            "<tool_call>",
            "</tool_call>",
            "<arg_key>",
            "</arg_key>",
            "<arg_value>",
            "</arg_value>",
        ],
        ..GENERIC
    },
    // Gemma 4.
    CallSyntax {
        signs: &["<|tool_call>call:"],
        opener: Opener::Markers(&["<|tool_call>"]),
        list: None,
        heads: &[r"call:NAME\{"],
        arguments: Arguments::Literal(Literals::Gemma),
        tail: r"<tool_call\|>",
        between_runs: Some(""),
        markers: &["<|tool_call>", "<tool_call|>", Literals::GEMMA_QUOTE],
    },
    // gpt-oss's Harmony, whose recipient comes before or after the channel.
    CallSyntax {
        signs: &["<|channel|>commentary"],
        opener: Opener::Header,
        list: None,
        heads: &[
            r"\x20to=functions\.NAME<\|channel\|>(?:commentary|analysis)(?:\x20?(?:<\|constrain\|>)?(?:json|code))?<\|message\|>",
            r"<\|channel\|>(?:commentary|analysis)\x20to=functions\.NAME(?:(?:\x20|\x20?<\|constrain\|>)(?:json|code))?<\|message\|>",
        ],
        arguments: JSON,
        tail: "",
        between_runs: None,
        markers: &[],
    },
    // Muse Glimmer.
    CallSyntax {
        signs: &["<atem:function_calls>"],
        opener: Opener::Header,
        list: None,
        heads: &[r#"\x20to=NAME<\|message\|><atem:function_calls>\n<atem:invoke\x20name="NAME">"#],
        arguments: Arguments::Tagged(Tags {
            key: r#"\n<atem:parameter\x20name="NAME">"#,
            padding: "",
            close: "</atem:parameter>",
            end: r"\n</atem:invoke>",
        }),
        tail: r"\n</atem:function_calls>",
        between_runs: Some(r"<\|eom\|><\|start\|>assistant"),
        markers: &[],
    },
    MISTRAL,
    // Mistral's models up to Nemo.
    CallSyntax {
        signs: &["[TOOL_CALLS]"],
        list: Some(List { start: r"~\[", next: r#"(?:, "id": "[A-Za-z0-9]{9}")?~\}~, "# }),
        heads: &[JSON_HEAD],
        tail: r#"(?:, "id": "[A-Za-z0-9]{9}")?~\}~\]"#,
        between_runs: None,
        ..MISTRAL
    },
    LFM2,
    // Granite 3, whose small models also write the opener of the others.
    CallSyntax {
        signs: &["<|tool_call|>", "<|start_of_role|>"],
        opener: Opener::Markers(&["<|tool_call|>", "<tool_call>"]),
        list: Some(JSON_LIST),
        heads: &[JSON_HEAD],
        tail: r"~\}~\]",
        between_runs: None,
        markers: &["<|tool_call|>", "<tool_call>"],
        ..GENERIC
    },
    GENERIC,
    // Llama 3.
    CallSyntax {
        signs: &["ipython", r#""parameters""#],
        opener: Opener::StartOfAnswer,
        list: None,
        heads: &[r#"\{~(?:"type": "function", )?"name": "NAME", "(?:parameters|arguments)": "#],
        arguments: JSON,
        tail: r"~\}",
        between_runs: None,
        markers: &[],
    },
];

impl CallSyntax {
    pub fn of(source: &str) -> Option<&'static Self> {
        ALL.iter().find(|syntax| syntax.signs.iter().all(|sign| source.contains(sign)))
    }

    /// The opener that the model should write, which is nothing where the head comes first.
    pub fn usual_opener(&self) -> &'static str {
        match self.opener {
            Opener::Markers(markers) => markers[0],
            Opener::StartOfAnswer | Opener::Header => "",
        }
    }
}
