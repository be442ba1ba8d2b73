//! Estimates what llguidance would spend on a JSON schema, and refuses one that is too much.
//!
//! Its compiler cannot be interrupted, recurses through `$ref`, and copies subschemas to combine
//! them, which can double the memory at each level. Overflowing the stack or running out of memory
//! would abort the process, so the limits are checked first.

use std::collections::HashMap;

use serde_json::{Map, Value};

use super::shape::{PAIRS_PER_UNIT, Shape};

/// Each subschema and each `$ref` is a level.
const MAX_DEPTH: usize = 128;
/// Compiling an object is quadratic in its properties.
const MAX_PROPERTIES: f64 = 1000.0;
const MAX_PATTERN_BYTES: usize = 2048;
/// The most that all the schemas of a grammar may cost. A plain subschema costs 1.
const MAX_COST: f64 = 25_000.0;
const PATTERN_COST: f64 = 25.0;
/// Ignoring case takes a pass over each character of a class, which may hold all of Unicode.
const FOLDED_CLASS_COST: f64 = 250.0;

/// Keywords that restrict nothing, so that llguidance need not combine them with their neighbours.
const ANNOTATIONS: [&str; 10] = [
    "$comment",
    "$defs",
    "$id",
    "$schema",
    "default",
    "definitions",
    "description",
    "examples",
    "readOnly",
    "title",
];

/// The cost of a schema, or which limit it is past. Mistakes are left for llguidance to report.
pub fn estimate(schema: &Value) -> Result<f64, String> {
    let mut walk = Walk { root: schema, targets: HashMap::new(), targets_cost: 0.0 };
    let cost = walk.shape(schema, 0)?.cost + walk.targets_cost;
    check_cost(cost).map(|()| cost)
}

pub fn check_cost(cost: f64) -> Result<(), String> {
    if cost <= MAX_COST {
        return Ok(());
    }
    Err(format!("it expands to more than the limit of {MAX_COST} subschemas"))
}

struct Walk<'a> {
    root: &'a Value,
    /// By `$ref`. A target that is still being walked counts as a leaf, which ends a cycle.
    targets: HashMap<&'a str, Shape>,
    targets_cost: f64,
}

impl<'a> Walk<'a> {
    /// The shape of a schema at this depth, with itself counted as one level.
    fn shape(&mut self, schema: &'a Value, depth: usize) -> Result<Shape, String> {
        let too_deep = || {
            format!("it is nested deeper than the limit of {MAX_DEPTH} levels, counting each $ref")
        };
        if depth >= MAX_DEPTH {
            return Err(too_deep());
        }
        let mut shape = match schema.as_object() {
            Some(keywords) => self.all_keywords(keywords, depth + 1)?,
            None => Shape::LEAF,
        };
        shape.depth += 1;
        // A target that was walked before adds its depth without being walked again.
        if depth + shape.depth > MAX_DEPTH {
            return Err(too_deep());
        }
        if shape.widest > MAX_PROPERTIES {
            return Err(format!(
                "an object has more than the limit of {MAX_PROPERTIES} properties"
            ));
        }
        check_cost(shape.cost).map(|()| shape)
    }

    fn all_keywords(
        &mut self,
        keywords: &'a Map<String, Value>,
        depth: usize,
    ) -> Result<Shape, String> {
        let mut parts = Vec::new();
        let mut has_plain_keywords = false;
        for (keyword, value) in keywords {
            match keyword.as_str() {
                "$ref" => parts.push(self.reference(value, depth)?),
                "anyOf" | "oneOf" => parts.push(self.alternatives(value, depth)?),
                "allOf" => {
                    for part in items(value) {
                        parts.push(self.shape(part, depth)?);
                    }
                }
                "const" => parts.push(constant(value)),
                "enum" => parts.push(enumeration(value)),
                other => has_plain_keywords |= !ANNOTATIONS.contains(&other),
            }
        }
        if has_plain_keywords {
            parts.push(self.plain_keywords(keywords, depth)?);
        }
        Ok(parts.into_iter().reduce(Shape::combine).unwrap_or(Shape::LEAF))
    }

    fn reference(&mut self, value: &'a Value, depth: usize) -> Result<Shape, String> {
        let Some((name, target)) =
            value.as_str().and_then(|name| Some((name, self.resolve(name)?)))
        else {
            return Ok(Shape::LEAF);
        };
        if !self.targets.contains_key(name) {
            self.targets.insert(name, Shape::LEAF);
            let shape = self.shape(target, depth)?;
            self.targets.insert(name, shape);
            self.targets_cost += shape.cost;
            check_cost(self.targets_cost)?;
        }
        Ok(Shape { cost: 1.0, ..self.targets[name] })
    }

    /// Follows llguidance, which does not decode a JSON pointer's escapes.
    fn resolve(&self, reference: &str) -> Option<&'a Value> {
        if matches!(reference, "#" | "#/") {
            return Some(self.root);
        }
        reference.strip_prefix("#/")?.split('/').try_fold(self.root, |value, name| match value {
            Value::Array(items) => items.get(name.parse::<usize>().ok()?),
            _ => value.get(name),
        })
    }

    fn alternatives(&mut self, list: &'a Value, depth: usize) -> Result<Shape, String> {
        let mut shape = Shape::LEAF;
        let mut branches = 0.0;
        for alternative in items(list) {
            let child = self.shape(alternative, depth)?;
            shape.add_child(child);
            branches += child.branches;
        }
        shape.branches = branches.max(1.0);
        // Those of a `oneOf` are compared in pairs, which is quick.
        shape.add_cost((items(list).len() as f64).powi(2) / (10.0 * PAIRS_PER_UNIT));
        Ok(shape)
    }

    /// The keywords that describe one type, such as `properties`, `items` and `pattern`.
    fn plain_keywords(
        &mut self,
        keywords: &'a Map<String, Value>,
        depth: usize,
    ) -> Result<Shape, String> {
        let get = |keyword| keywords.get(keyword).unwrap_or(&Value::Null);
        let members = |keyword| get(keyword).as_object().into_iter().flatten();
        let mut shape = Shape::LEAF;

        // Each type gets a copy of the schema.
        let types = items(get("type"));
        if (1..types.len()).any(|index| index >= 7 || types[..index].contains(&types[index])) {
            return Err("its `type` lists more than the seven types, or one of them twice".into());
        }

        // `items` is a list of schemas in the older drafts, and one for all the rest in the newer.
        for value in ["items", "prefixItems", "additionalItems"].map(get) {
            for child in items(value) {
                shape.add_child(self.shape(child, depth)?);
                shape.items.listed += 1.0;
            }
            if value.is_object() {
                let rest = self.shape(value, depth)?;
                shape.add_child(rest);
                shape.items.add_rest(rest);
            }
        }
        if keywords.contains_key("prefixItems") {
            shape.add_cost(shape.items.cost_with(shape.items));
        }
        for (_, child) in members("properties") {
            shape.add_child(self.shape(child, depth)?);
        }

        let is_unlisted =
            |name: &&Value| name.as_str().is_some_and(|name| get("properties").get(name).is_none());
        let unlisted = items(get("required")).iter().filter(is_unlisted).count();
        let properties = (members("properties").count() + unlisted) as f64;
        shape.add_properties(properties);
        // With a bound on their number, each optional property gets its own list of them all.
        let is_bounded =
            keywords.contains_key("minProperties") || keywords.contains_key("maxProperties");
        shape.add_cost(properties.powi(if is_bounded { 3 } else { 2 }) / PAIRS_PER_UNIT);
        // A required property that is not listed gets a copy of `additionalProperties`.
        if let Some(rest) = keywords.get("additionalProperties") {
            let rest = self.shape(rest, depth)?;
            shape.add_child(rest);
            shape.members.add_rest(rest);
            shape.add_cost(unlisted as f64 * rest.cost);
        }

        // A pattern is compared with each other one, and combined with each property it matches.
        let patterns = members("patternProperties").count() as f64;
        for (pattern, child) in members("patternProperties") {
            let child = self.shape(child, depth)?;
            shape.add_cost(patterns * pattern_cost(pattern)? + properties * child.inlined);
            shape.add_child(child);
            shape.members.add_rest(child);
            if properties > 0.0 {
                shape.cost = shape.inlined * child.branches;
                shape.inlined = shape.cost;
            }
        }
        if let Some(pattern) = get("pattern").as_str() {
            shape.add_cost(pattern_cost(pattern)?);
        }
        if keywords.contains_key("format") {
            shape.add_cost(PATTERN_COST);
        }
        // A number of repetitions takes a few rules for each of its bits.
        for bound in ["minItems", "maxItems", "minProperties", "maxProperties"] {
            let bits = get(bound).as_u64().and_then(u64::checked_ilog2).unwrap_or(0);
            shape.add_cost(f64::from(2 * bits));
        }
        Ok(shape)
    }
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn pattern_cost(pattern: &str) -> Result<f64, String> {
    if pattern.len() > MAX_PATTERN_BYTES {
        return Err(format!("a pattern is over the limit of {MAX_PATTERN_BYTES} bytes"));
    }
    let sets_i =
        |flags: &str| flags.chars().take_while(char::is_ascii_alphabetic).any(|flag| flag == 'i');
    let ignores_case = pattern.split("(?").skip(1).any(sets_i);
    let classes = ["[", r"\p", r"\P", r"\D", r"\W"].map(|start| pattern.matches(start).count());
    let folded_classes = if ignores_case { classes.iter().sum() } else { 0 };
    Ok(PATTERN_COST + pattern.len() as f64 / 4.0 + folded_classes as f64 * FOLDED_CLASS_COST)
}

/// A constant becomes a schema with its own structure. serde_json has limited its depth.
fn constant(value: &Value) -> Shape {
    let mut shape = Shape::LEAF;
    let members = value.as_object().into_iter().flat_map(Map::values);
    for child in items(value).iter().chain(members) {
        shape.add_child(constant(child));
    }
    let properties = value.as_object().map_or(0.0, |members| members.len() as f64);
    shape.add_properties(properties);
    shape.items.listed += items(value).len() as f64;
    shape.add_cost(properties.powi(2) / PAIRS_PER_UNIT);
    shape
}

fn enumeration(list: &Value) -> Shape {
    let mut shape = Shape::LEAF;
    for value in items(list) {
        shape.add_child(constant(value));
    }
    shape.enum_values = items(list).len() as f64;
    shape
}
