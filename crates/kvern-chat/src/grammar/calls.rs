//! The rules for a run of calls to any of a request's tools.

use std::collections::HashMap;

use serde_json::{Map, json};

use super::arguments::ArgumentRules;
use super::writer::Writer;
use super::{Cause, cost, literal, regex, schema};
use crate::Tool;
use crate::dialect::{CallSyntax, Opener, Spacing, expand};
use crate::tools::Callable;

/// The rules of one call, from its head to the end of its arguments. The first is named [`Self::name`].
#[derive(Clone, Debug)]
pub(super) struct ToolRules {
    pub name: String,
    /// With the tool's schema.
    pub exact: String,
    /// With any arguments, for a tool that is not strict, in case the schema does not compile.
    pub loose: Option<String>,
}

/// A model that has chosen to call gets the spacing that it likes. One that is made to may not know
/// the syntax, and gets the template's.
pub(super) fn spacing(callable: &Callable) -> Spacing {
    if callable.is_required || callable.has_strict_tool() { Spacing::Usual } else { Spacing::Free }
}

/// The schemas share the limit on their cost. If the calls are optional, a tool past a limit is
/// loose instead of an error.
pub(super) fn tool_rules(
    syntax: &CallSyntax,
    callable: &Callable,
) -> Result<Vec<ToolRules>, Cause> {
    let spacing = spacing(callable);
    let (mut all, mut total_cost, mut total_bytes) = (Vec::new(), 0.0, 0);
    for (index, tool) in callable.tools.iter().enumerate() {
        let name = format!("tool{index}");
        let mut exact = || {
            let (schema, cost) = schema::prepare(&tool.parameters, tool.is_strict)?;
            cost::check_cost(total_cost + cost)?;
            let root = schema.as_object().expect("a schema stays an object");
            let rules = one_call(syntax, tool, root, spacing, &name)?;
            super::check_size(total_bytes + rules.len())?;
            total_cost += cost;
            Ok::<_, Cause>(rules)
        };
        let any = Map::from_iter([("type".into(), json!("object"))]);
        let loose = (!tool.is_strict).then(|| one_call(syntax, tool, &any, spacing, &name));
        let loose = loose.transpose()?;
        let exact = match (exact(), &loose) {
            (Ok(exact), _) => exact,
            (Err(_), Some(loose)) if !callable.is_required => loose.clone(),
            (Err(cause), _) => return Err(cause),
        };
        total_bytes += exact.len();
        super::check_size(total_bytes)?;
        all.push(ToolRules { name, exact, loose });
    }
    Ok(all)
}

fn one_call(
    syntax: &CallSyntax,
    tool: &Tool,
    root: &Map<String, serde_json::Value>,
    spacing: Spacing,
    name: &str,
) -> Result<String, Cause> {
    let mut writer = Writer::new(name);
    let mut rules =
        ArgumentRules { writer: &mut writer, tool, root, spacing, references: HashMap::new() };
    let arguments = rules.all(syntax.arguments)?;
    let tool_name = regex_syntax::escape(&tool.name);
    let heads = syntax.heads.iter().map(|head| regex(&expand(head, &tool_name, spacing)));
    writer.define(name, &format!("({}) {arguments}", Vec::from_iter(heads).join(" | ")))?;
    Ok(writer.text)
}

/// Defines `run`, which is one opener and its calls, and `runs`, which is all that a reply may have.
/// Both use a rule named `call`.
pub(super) fn run_rules(syntax: &CallSyntax, callable: &Callable) -> String {
    let pattern = |pattern| regex(&expand(pattern, "", spacing(callable)));
    let opener = match syntax.opener {
        Opener::Markers(markers) if !callable.is_required => {
            Vec::from_iter(markers.iter().map(|marker| literal(marker))).join(" | ")
        }
        _ => literal(syntax.usual_opener()),
    };
    let calls = match syntax.list {
        None => "call".to_owned(),
        Some(list) if callable.is_parallel => {
            format!("{} call ({} call)*", pattern(list.start), pattern(list.next))
        }
        Some(list) => format!("{} call", pattern(list.start)),
    };
    let more = syntax.between_runs.filter(|_| callable.is_parallel);
    let more = more.map(|between| format!(" ({} run)*", pattern(between))).unwrap_or_default();
    format!("run: ({opener}) {calls} {}\nruns: run{more}\n", pattern(syntax.tail))
}
