//! How models mark their thinking.

#[derive(Debug, PartialEq)]
pub(crate) struct ThinkingSyntax {
    /// A template that has this has the syntax.
    pub sign: &'static str,
    pub open: &'static str,
    pub close: &'static str,
    /// What models write on the inner side of each of the two.
    pub padding: &'static str,
    pub channels: Option<Channels>,
    /// The parts of all these that may be control tokens.
    pub markers: &'static [&'static str],
}

/// A turn that is several messages, each with a header that says whom it is for. The thinking's
/// `open` is then a header, and its `close` ends any message.
#[derive(Debug, PartialEq)]
pub(crate) struct Channels {
    /// Comes before each header. The prompt ends with the first.
    pub start: &'static str,
    /// Ends a header.
    pub body: &'static str,
    /// A header with this is one of thinking.
    pub thinking: &'static str,
    /// The whole header of the answer.
    pub answer: &'static str,
}

pub(crate) const THINK: ThinkingSyntax = ThinkingSyntax {
    sign: "</think>",
    open: "<think>",
    close: "</think>",
    padding: "\n",
    channels: None,
    markers: &["<think>", "</think>"],
};

pub(super) const ALL: &[ThinkingSyntax] = &[
    // gpt-oss's Harmony.
    ThinkingSyntax {
        sign: "<|channel|>analysis",
        open: "<|channel|>analysis<|message|>",
        close: "<|end|>",
        padding: "",
        channels: Some(Channels {
            start: "<|start|>assistant",
            body: "<|message|>",
            thinking: "analysis",
            answer: "<|channel|>final<|message|>",
        }),
        markers: &["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"],
    },
    // Muse Glimmer.
    ThinkingSyntax {
        sign: "to=self<|message|>",
        open: " to=self<|message|>",
        close: "<|eom|>",
        padding: "",
        channels: Some(Channels {
            start: "<|start|>assistant",
            body: "<|message|>",
            thinking: "to=self",
            answer: " to=user<|message|>",
        }),
        markers: &["<|start|>", "<|message|>", "<|eom|>"],
    },
    // Gemma 4.
    ThinkingSyntax {
        sign: "<channel|>",
        open: "<|channel>thought",
        close: "<channel|>",
        markers: &["<|channel>", "<channel|>"],
        ..THINK
    },
    // Mistral.
    ThinkingSyntax {
        sign: "[THINK]",
        open: "[THINK]",
        close: "[/THINK]",
        padding: "",
        channels: None,
        markers: &["[THINK]", "[/THINK]"],
    },
    THINK,
];

impl ThinkingSyntax {
    /// `None` for a template that knows of no thinking.
    pub fn of(source: &str) -> Option<&'static Self> {
        ALL.iter().find(|syntax| source.contains(syntax.sign))
    }

    /// What stands between the end of the thinking and the text of an answer, but for white space.
    pub fn before_answer(&self) -> String {
        self.channels.as_ref().map(|it| [it.start, it.answer].concat()).unwrap_or_default()
    }
}
