//! Gathers the rules of a grammar, under names that no other part of it has.

use std::collections::HashMap;
use std::fmt::Write;

use serde_json::{Value, json};

use super::{Cause, check_size};
use crate::dialect::Spacing;

/// Between the tokens of JSON: room to indent, but not to pad for ever.
const JSON_SPACE: &str = r"( |\n{1,2}[ \t]{0,20})";
/// A rule's parameter has a bit for each property.
pub(super) const MAX_FREE_PROPERTIES: usize = 64;

/// One property of an object.
pub(super) struct Member {
    /// Its key and value, in Lark.
    pub pair: String,
    pub is_required: bool,
}

pub(super) struct Writer {
    prefix: String,
    pub text: String,
    /// By their bodies, so that equal rules are compiled once.
    names: HashMap<String, String>,
    count: usize,
}

impl Writer {
    pub fn new(prefix: impl Into<String>) -> Self {
        Self { prefix: prefix.into(), text: String::new(), names: HashMap::new(), count: 0 }
    }

    pub fn new_name(&mut self) -> String {
        self.count += 1;
        format!("{}_{}", self.prefix, self.count)
    }

    pub fn define(&mut self, head: &str, body: &str) -> Result<(), Cause> {
        let _ = writeln!(self.text, "{head}: {body}");
        check_size(self.text.len())
    }

    /// The name of a rule with this body.
    pub fn rule(&mut self, body: String) -> Result<String, Cause> {
        self.named(body, |name| (name.clone(), name))
    }

    /// The same for one that ends with its first match.
    pub fn lazy_rule(&mut self, body: String) -> Result<String, Cause> {
        self.named(body, |name| (format!("{name}[lazy]"), name))
    }

    /// The same for a terminal, whose body may have `&` and `~`.
    pub fn terminal(&mut self, body: String) -> Result<String, Cause> {
        self.named(body, |name| (name.to_uppercase(), name.to_uppercase()))
    }

    fn named(
        &mut self,
        body: String,
        head_and_name: impl Fn(String) -> (String, String),
    ) -> Result<String, Cause> {
        if let Some(name) = self.names.get(&body) {
            return Ok(name.clone());
        }
        let (head, name) = head_and_name(self.new_name());
        self.define(&head, &body)?;
        self.names.insert(body, name.clone());
        Ok(name)
    }

    /// A rule for JSON that fits a prepared schema.
    pub fn json(
        &mut self,
        mut schema: Value,
        is_strict: bool,
        spacing: Spacing,
    ) -> Result<String, Cause> {
        if !schema.is_object() {
            schema = json!({ "allOf": [schema] });
        }
        schema["x-guidance"] = match spacing {
            Spacing::Usual => {
                json!({ "whitespace_flexible": false, "item_separator": ", ", "key_separator": ": " })
            }
            Spacing::Free => {
                json!({ "whitespace_pattern": JSON_SPACE, "json_allow_general_unicode_escapes": true })
            }
        };
        schema["x-guidance"]["lenient"] = (!is_strict).into();
        self.rule(format!("%json {schema}"))
    }

    /// Lark for each member at most once, with `separator` between two, and then `close`.
    ///
    /// A model that has passed an optional argument over may still want it, so they come in any
    /// order. With `keeps_order`, the required ones at least come in theirs.
    pub fn members(
        &mut self,
        mut members: Vec<Member>,
        keeps_order: bool,
        separator: &str,
        close: &str,
    ) -> Result<String, Cause> {
        if members.is_empty() {
            return Ok(close.to_owned());
        }
        members.sort_by_key(|member| !member.is_required);
        let required = members.iter().filter(|member| member.is_required).count();
        let (next, rest) = (self.new_name(), self.new_name());
        let choices = members.iter().enumerate().map(|(bit, member)| {
            let condition = match keeps_order && (1..required).contains(&bit) {
                true => format!("and(bit_clear({bit}), bit_set({}))", bit - 1),
                false => format!("bit_clear({bit})"),
            };
            format!("{} {rest}::set_bit({bit}) %if {condition}", member.pair)
        });
        self.define(&format!("{next}::_"), &Vec::from_iter(choices).join("\n  | "))?;

        let may_close =
            if required == 0 { String::new() } else { format!(" %if is_ones([0:{required}])") };
        let may_go_on = format!("not(is_ones([0:{}]))", members.len());
        let body = format!("{close}{may_close}\n  | {separator} {next}::_ %if {may_go_on}");
        self.define(&format!("{rest}::_"), &body)?;
        Ok(if required == 0 { format!("({close} | {next}::0x0)") } else { format!("{next}::0x0") })
    }
}
