//! The same reply in each dialect, through the parser and the guide.

use kvern_chat::{Grammar, Part, Tool, ToolChoice};
use serde_json::json;

use crate::support::{asking, calls, follow, guide, note, parse, with_signs};

struct Sample {
    signs: &'static str,
    /// Thinks "Hm.", up to where a call may begin.
    thought: &'static str,
    /// Calls `note` with `n` as 25, and with `TEXT` where the first argument's text is.
    call: &'static str,
    /// Answers with the JSON `[7]`, after the thought.
    answer: &'static str,
    escapes_text: bool,
}

const JSON: Sample = Sample {
    signs: "<tool_call> arguments </think>",
    thought: "<think>\nHm.\n</think>\n\n",
    call: "<tool_call>\n{\"name\": \"note\", \"arguments\": {\"text\": \"TEXT\", \"n\": 25, \"urgent\": true, \"tags\": [\"a\", \"b\"]}}\n</tool_call>",
    answer: "[7]",
    escapes_text: true,
};

const SAMPLES: [Sample; 12] = [
    JSON,
    Sample {
        signs: "<tool_call> <parameter= </think>",
        call: "<tool_call>\n<function=note>\n<parameter=text>\nTEXT\n</parameter>\n<parameter=n>\n25\n</parameter>\n\
               <parameter=urgent>\nTrue\n</parameter>\n<parameter=tags>\n[\"a\", \"b\"]\n</parameter>\n</function>\n</tool_call>",
        escapes_text: false,
        ..JSON
    },
    Sample {
        signs: "<tool_call> <arg_key> </think>",
        call: "<tool_call>note<arg_key>text</arg_key><arg_value>TEXT</arg_value><arg_key>n</arg_key><arg_value>25</arg_value>\
               <arg_key>urgent</arg_key><arg_value>true</arg_value><arg_key>tags</arg_key><arg_value>[\"a\", \"b\"]</arg_value></tool_call>",
        escapes_text: false,
        ..JSON
    },
    Sample {
        signs: "<|tool_call>call: <channel|>",
        thought: "<|channel>thought\nHm.\n<channel|>",
        call: r#"<|tool_call>call:note{text:<|"|>TEXT<|"|>,n:25,urgent:true,tags:[<|"|>a<|"|>,<|"|>b<|"|>]}<tool_call|>"#,
        escapes_text: false,
        ..JSON
    },
    Sample {
        signs: "<|channel|>commentary <|channel|>analysis",
        thought: "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
        call: r#"<|channel|>commentary to=functions.note <|constrain|>json<|message|>{"text": "TEXT", "n": 25, "urgent": true, "tags": ["a", "b"]}"#,
        answer: "<|channel|>final<|message|>[7]",
        escapes_text: true,
    },
    Sample {
        signs: "<|channel|>commentary <|channel|>analysis",
        thought: "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
        call: r#" to=functions.note<|channel|>commentary json<|message|>{"text": "TEXT", "n": 25, "urgent": true, "tags": ["a", "b"]}"#,
        answer: "<|channel|>final<|message|>[7]",
        escapes_text: true,
    },
    Sample {
        signs: "<atem:function_calls> to=self<|message|>",
        thought: " to=self<|message|>Hm.<|eom|><|start|>assistant",
        call: " to=note<|message|><atem:function_calls>\n<atem:invoke name=\"note\">\n<atem:parameter name=\"text\">TEXT</atem:parameter>\n\
               <atem:parameter name=\"n\">25</atem:parameter>\n<atem:parameter name=\"urgent\">true</atem:parameter>\n\
               <atem:parameter name=\"tags\">[\"a\", \"b\"]</atem:parameter>\n</atem:invoke>\n</atem:function_calls>",
        answer: " to=user<|message|>[7]",
        escapes_text: false,
    },
    Sample {
        signs: "[TOOL_CALLS] [ARGS] [THINK]",
        thought: "[THINK]Hm.[/THINK]",
        call: r#"[TOOL_CALLS]note[ARGS]{"text": "TEXT", "n": 25, "urgent": true, "tags": ["a", "b"]}"#,
        ..JSON
    },
    Sample {
        signs: "[TOOL_CALLS] </think>",
        call: r#"[TOOL_CALLS][{"name": "note", "arguments": {"text": "TEXT", "n": 25, "urgent": true, "tags": ["a", "b"]}, "id": "abcDEF123"}]"#,
        ..JSON
    },
    Sample {
        signs: "List of tools: </think>",
        call: r#"<|tool_call_start|>[note(text="TEXT", n=25, urgent=True, tags=['a', "b"])]<|tool_call_end|>"#,
        ..JSON
    },
    Sample {
        signs: "<|tool_call|> <|start_of_role|> </think>",
        call: r#"<|tool_call|>[{"name": "note", "arguments": {"text": "TEXT", "n": 25, "urgent": true, "tags": ["a", "b"]}}]"#,
        ..JSON
    },
    Sample {
        signs: r#"ipython "parameters" </think>"#,
        call: r#"{"name": "note", "parameters": {"text": "TEXT", "n": 25, "urgent": true, "tags": ["a", "b"]}}"#,
        ..JSON
    },
];

impl Sample {
    fn reply(&self, text: &str) -> String {
        let quoted = json!(text).to_string();
        let text = if self.escapes_text { &quoted[1..quoted.len() - 1] } else { text };
        [self.thought, &self.call.replace("TEXT", text)].concat()
    }
}

#[test]
fn each_dialect_is_read_whatever_its_text_argument_holds() {
    for sample in &SAMPLES {
        let format = with_signs(sample.signs);
        let request = asking([note()]);
        let (prompt, guide) = (format.prompt(&request).unwrap(), guide(&format, &request));
        for text in ["", "5", "None", " é \"x\" \\n\n\t'y' {[(<a>)]}, ", "`</tool_call>` <think> }"]
        {
            let written = sample.reply(text);
            let reply = parse(&prompt, &written);
            let arguments = json!({ "text": text, "n": 25, "urgent": true, "tags": ["a", "b"] });
            assert_eq!(calls(&reply), json!([["note", arguments]]), "{written}");
            assert_eq!((&*reply.reasoning, &*reply.content), ("Hm.", ""), "{written}");
            assert_eq!(follow(&guide, &written), Ok(()), "{written}");
        }
    }
}

#[test]
fn a_call_that_has_begun_is_held_to_its_schema() {
    for sample in &SAMPLES {
        let format = with_signs(sample.signs);
        for choice in [ToolChoice::Auto, ToolChoice::Required] {
            let mut request = asking([note()]);
            request.tool_choice = choice;
            let guide = guide(&format, &request);
            let good = sample.reply("hello");
            assert_eq!(follow(&guide, &good), Ok(()), "{good}");
            let without_text =
                good.replace("text", "n").replace("\"hello\"", "1").replace("hello", "1");
            let cut_short = good[..good.find("25").unwrap()].to_owned();
            for bad in
                [good.replace("25", "0"), good.replace("urgent", "other"), without_text, cut_short]
            {
                assert!(follow(&guide, &bad).is_err(), "{bad}");
            }
            let answer = follow(&guide, &[sample.thought, sample.answer].concat());
            assert_eq!(answer.is_ok(), request.tool_choice == ToolChoice::Auto, "{}", sample.signs);
        }
    }
}

#[test]
fn arguments_stream_before_the_call_has_ended() {
    for sample in &SAMPLES {
        let prompt = with_signs(sample.signs).prompt(&asking([note()])).unwrap();
        let reply = sample.reply("some long text");
        let parts =
            prompt.parser().push(&reply[..reply.find(" text").max(reply.find("long")).unwrap()]);
        assert!(parts.contains(&Part::CallStart("note".into())), "{parts:?}");
        let Some(Part::CallArguments(json)) = parts.last() else { panic!("{parts:?}") };
        assert!(json.contains(r#""text":"some "#), "{json}");
    }
}

#[test]
fn thinking_is_free_and_the_answer_after_it_is_not() {
    for sample in &SAMPLES {
        let format = with_signs(sample.signs);
        let mut request = asking([]);
        request.grammar =
            Some(Grammar::Schema(json!({ "const": [7] }).as_object().unwrap().clone()));
        let guide = guide(&format, &request);
        let good = [sample.thought, sample.answer].concat();
        assert_eq!(follow(&guide, &good), Ok(()), "{good}");
        assert_eq!(follow(&guide, sample.answer), Ok(()), "{good}");
        assert!(follow(&guide, &good.replace('7', "8")).is_err(), "{good}");
        assert_eq!(follow(&guide, &good[..good.find("Hm.").unwrap() + 3]), Err(String::new()));
        let reply = parse(&format.prompt(&request).unwrap(), &good);
        assert_eq!((&*reply.reasoning, &*reply.content), ("Hm.", "[7]"), "{good}");
    }
}

#[test]
fn a_custom_tools_input_follows_its_grammar_in_each_dialect() {
    let lark = r#"
        start: "begin" LF line+ "end" // with a "comment"
        line: "+" /[^\n<]*/ LF | "a".."c" "Q"i LF
        %import common.LF
    "#;
    for sample in &SAMPLES {
        let format = with_signs(sample.signs);
        let guide = guide(&format, &asking([Tool::custom("note", "", Some(lark.into()))]));
        let reply = |text: &str| {
            let whole = sample.reply(text).replace("text", "input");
            // The other arguments go, with what parts them from the first.
            let [start, end] = [
                "\", \"n\"",
                "<parameter=n>",
                "<arg_key>n<",
                ",n:",
                "\n<atem:parameter name=\"n\"",
                ", n=",
            ]
            .into_iter()
            .zip(["]}", "</function>", "</tool_call>", "}<tool", "\n</atem:invoke>", ")]<"])
            .find_map(|(first, last)| {
                let is_json = usize::from(first.starts_with('"'));
                Some([whole.find(first)? + is_json, whole.find(last)? + is_json])
            })
            .unwrap();
            [&whole[..start], &whole[end..]].concat()
        };
        let text = "begin\n+say \"hi\"\t\\ é\nbq\nend";
        assert_eq!(follow(&guide, &reply(text)), Ok(()), "{}", reply(text));
        for bad in ["begin\nend", "begin\n-a\nend", "begin\n+a\n"] {
            assert!(follow(&guide, &reply(bad)).is_err(), "{}", reply(bad));
        }
    }
}
