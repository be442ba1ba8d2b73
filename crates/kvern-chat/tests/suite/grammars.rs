//! GBNF, and schemas that cannot be enforced whole.

use kvern_chat::{Compiler, Grammar, Guide, Result, Rules, Tool};
use serde_json::json;

use crate::support::{MODEL, asking, follow, guide, note, tool, with_signs};

fn compile(grammar: Grammar) -> Result<Guide> {
    Compiler::new(&MODEL.1).compile(&Rules::whole_text(&grammar)?)
}

#[test]
fn gbnf_is_followed() {
    let sums = r#"
        # Sums of names and numbers.
        root ::= term (ws [+-] ws term)* "\x21"?
        term ::= name | [0-9]{1, 3} |
            "(" root ")"
        name ::= [^\x00-\x60{-\U0010FFFF] [a-z_é\]]*
        ws ::= | " "
    "#;
    let other = r#"root ::= "a"{2} ("/" | ) . "\"\n" [^]"#;
    for (source, good, bad) in [
        (sums, &["1", "ab + (12 - c]é)!", "((1))"][..], &["", "1234", "A", "(1", "1  +2"][..]),
        (other, &["aa/\n\"\nx", "aaé\"\n\n"], &["a/x\"\nx", "aax\"\n"]),
    ] {
        let guide = compile(Grammar::Gbnf(source.into())).unwrap();
        good.iter().for_each(|text| assert_eq!(follow(&guide, text), Ok(()), "{text}"));
        bad.iter().for_each(|text| assert!(follow(&guide, text).is_err(), "{text}"));
    }
}

#[test]
fn a_mistake_in_gbnf_is_named() {
    for (source, words) in [
        ("root ::= a", "no rule named a"),
        ("start ::= \"a\"", "no rule named root"),
        ("\"a\"", "must begin with a rule"),
        ("root ::= (\"a\"", "leaves a bracket open"),
        ("root ::= \"a\")", "has not opened"),
        ("\nroot ::= \"a", "line 2 has a string"),
        ("root ::= \"\\q\"", "unknown escape"),
        ("root ::= \"a\"{2,x}", "a repetition"),
        ("root ::= <think>", "write its text"),
        ("root ::= \"a\" ; \"b\"", "a stray ';'"),
    ] {
        let error = compile(Grammar::Gbnf(source.into())).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn what_can_be_enforced_is_unless_the_schema_is_strict() {
    let overlapping =
        json!({ "oneOf": [{ "type": "string" }, { "type": "string", "maxLength": 3 }] });
    for (schema, good, words) in [
        (overlapping, r#""long""#, Some("use `anyOf`")),
        (json!({ "type": "array", "uniqueItems": true }), "[1, 2]", Some("uniqueItems")),
        (json!({ "type": "string", "pattern": "^(?!a)" }), r#""b""#, Some("look-around")),
        (json!({ "type": "string", "format": "colour" }), r#""red""#, None),
    ] {
        let schema = schema.as_object().unwrap();
        let guide = compile(Grammar::Schema(schema.clone())).unwrap();
        assert_eq!((follow(&guide, good), follow(&guide, "5").is_err()), (Ok(()), true));
        let error =
            compile(Grammar::StrictSchema(schema.clone())).err().map(|error| error.to_string());
        assert_eq!(error.is_some(), words.is_some(), "{error:?}");
        assert!(error.iter().zip(words).all(|(error, words)| error.contains(words)), "{error:?}");
    }
}

#[test]
fn a_tool_whose_schema_does_not_compile_leaves_the_others_enforced() {
    let format = with_signs("<tool_call> arguments");
    let odd = tool("odd", json!({ "properties": { "a": { "$ref": "#/$defs/missing" } } }));
    let call = |name: &str| {
        format!(r#"<tool_call>{{"name": "{name}", "arguments": {{"b": 1}}}}</tool_call>"#)
    };
    let mut request = asking([note(), odd]);
    let guide = guide(&format, &request);
    assert_eq!(follow(&guide, &call("odd")), Ok(()));
    assert!(follow(&guide, &call("note")).is_err() && follow(&guide, &call("other")).is_err());

    request.tools[1].is_strict = true;
    let rules = format.prompt(&request).unwrap().rules().unwrap().unwrap();
    assert!(format.compiler().compile(&rules).is_err());
}

#[test]
fn optional_arguments_come_in_any_order_but_only_once() {
    let format = with_signs("<tool_call> arguments");
    let guide = guide(&format, &asking([note()]));
    let follows = |arguments| {
        follow(
            &guide,
            &format!(r#"<tool_call>{{"name":"note","arguments":{arguments}}}</tool_call>"#),
        )
    };
    assert_eq!(follows(r#"{"urgent":false, "n":1,"text":"\u00e9"}"#), Ok(()));
    assert!(follows(r#"{"text":"a","n":1,"n":2}"#).is_err() && follows(r#"{"n":1}"#).is_err());
}

#[test]
fn a_string_without_quotes_keeps_its_pattern_and_length() {
    let code = json!({ "type": "string", "pattern": "^[a-z<]+$", "maxLength": 3 });
    let request = asking([tool("f", json!({ "properties": { "code": code } }))]);
    for (signs, call) in [
        (
            "<tool_call> <parameter=",
            "<tool_call>\n<function=f>\n<parameter=code>\nVALUE\n</parameter>\n</function>\n</tool_call>",
        ),
        ("<|tool_call>call:", r#"<|tool_call>call:f{code:<|"|>VALUE<|"|>}<tool_call|>"#),
    ] {
        let guide = guide(&with_signs(signs), &request);
        for (value, is_good) in [("a<c", true), ("abcd", false), ("A", false), ("", false)] {
            assert_eq!(
                follow(&guide, &call.replace("VALUE", value)).is_ok(),
                is_good,
                "{signs}: {value}"
            );
        }
    }
}

#[test]
fn gemmas_objects_follow_a_schema_that_refers_to_itself() {
    let node = json!({
        "type": "object",
        "properties": { "kids": { "type": "array", "items": { "$ref": "#/$defs/node" }, "maxItems": 2 }, "any": {} },
    });
    let parameters =
        json!({ "properties": { "root": { "$ref": "#/$defs/node" } }, "$defs": { "node": node } });
    let guide = guide(&with_signs("<|tool_call>call:"), &asking([tool("f", parameters)]));
    let follows = |root| follow(&guide, &format!("<|tool_call>call:f{{root:{root}}}<tool_call|>"));
    assert_eq!(follows(r#"{kids:[{},{any:{a:[1.5,null,<|"|>b<|"|>]}}]}"#), Ok(()));
    assert!(follows("{kids:[{},{},{}]}").is_err() && follows("{kids:[1]}").is_err());
}

#[test]
fn a_custom_tools_grammar_cannot_reach_outside_itself() {
    for (lark, words) in [
        ("start: %json {}", "%json"),
        ("start: \"a\" }", "stray `}`"),
        ("%import os.path", "common"),
    ] {
        let request = asking([Tool::custom("f", "", Some(lark.into()))]);
        let error = with_signs("").prompt(&request).unwrap().rules().unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn too_many_optional_tools_are_left_free_instead_of_refused() {
    let tools = (0..3000).map(|index| tool(&format!("tool_{index}"), json!({})));
    let guide = guide(&with_signs(""), &asking(tools));
    assert_eq!(follow(&guide, "<tool_call>anything"), Ok(()));
}
