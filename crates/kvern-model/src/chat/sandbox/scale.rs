//! The checks that a rewritten template calls. A value's weight is about its size when written out,
//! so it bounds the work of printing, comparing or hashing it.

use std::sync::Arc;

use minijinja::value::{Object, ObjectRepr, Tuple, ValueKind};
use minijinja::{Environment, Error, State, Value};

use super::refuse;

/// Pays for all that a value holds.
pub(super) const WEIGH: &str = "__kvern_weigh";
/// The same, for a value that is about to be kept inside another.
pub(super) const WEIGH_PART: &str = "__kvern_weigh_part";
/// Pays for a string alone, where a list's or a map's contents will not be read.
pub(super) const GLANCE: &str = "__kvern_glance";
/// Where a check's result has the value. minijinja would charge for a bare one as if it were new.
pub(super) const FIELD: &str = "value";

pub(super) const WEIGHT_PER_FUEL: usize = 256;
/// Millions of tokens of text.
const MAX_WEIGHT: usize = 16 << 20;
const ITEM_WEIGHT: usize = 64;
/// As deep as the JSON that a request can hold.
const MAX_DEPTH: usize = 128;

pub(super) fn install(environment: &mut Environment) {
    let wrap = |value| Value::from_object(Checked(value));
    environment.add_filter(WEIGH, |state: &State, value: &Value| admit(state, value, 0));
    environment
        .add_function(WEIGH, move |state: &State, value: &Value| admit(state, value, 0).map(wrap));
    environment.add_function(WEIGH_PART, move |state: &State, value: &Value| {
        admit(state, value, 1).map(wrap)
    });
    environment.add_function(GLANCE, move |state: &State, value: &Value| {
        if value.as_object().is_some() { Ok(value.clone()) } else { admit(state, value, 0) }
            .map(wrap)
    });
}

pub(super) fn weight(value: &Value) -> Result<usize, Error> {
    let mut scale = Scale::default();
    scale.add(value, 0).map(|()| scale.weight)
}

pub(super) fn check_size(bytes: usize) -> Result<(), Error> {
    match bytes {
        0..=MAX_WEIGHT => Ok(()),
        _ => Err(refuse(format!("a text or a value is larger than {MAX_WEIGHT} bytes"))),
    }
}

fn admit(state: &State, value: &Value, depth: usize) -> Result<Value, Error> {
    let mut scale = Scale::default();
    scale.add(value, depth)?;
    state.consume_fuel((scale.weight / WEIGHT_PER_FUEL) as u64)?;
    Ok(if scale.has_views { without_views(value) } else { value.clone() })
}

#[derive(Default)]
struct Scale {
    weight: usize,
    /// Slices, sums of lists and the like are views of other values.
    has_views: bool,
}

impl Scale {
    fn add(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        self.weight += ITEM_WEIGHT + value.as_str().map_or(0, str::len);
        check_size(self.weight)?;
        let Some(object) = value.as_object() else {
            return Ok(());
        };
        if depth > MAX_DEPTH {
            return Err(refuse(format!("a value is nested more than {MAX_DEPTH} deep")));
        }
        if object.repr() != ObjectRepr::Map {
            self.has_views |= object.repr() == ObjectRepr::Iterable;
            let mut items = object.try_iter().into_iter().flatten();
            return items.try_for_each(|item| self.add(&item, depth + 1));
        }
        // Anything else could change after its holder was weighed, and even come to hold itself.
        if depth > 0 && !is_dict(value) && !object.type_name().ends_with("Macro") {
            return Err(refuse("a namespace or a loop cannot be kept inside another value"));
        }
        let mut parts = object.try_iter_pairs().into_iter().flatten().flat_map(<[_; 2]>::from);
        parts.try_for_each(|part| self.add(&part, depth + 1))
    }
}

fn is_dict(value: &Value) -> bool {
    value.as_object().is_some_and(|object| object.type_name().starts_with("indexmap::"))
}

/// Turns views into lists. A view of a view of a view weighs no more than its items, but reading
/// or dropping it recurses through them all.
fn without_views(value: &Value) -> Value {
    let items = || value.try_iter().into_iter().flatten().map(|item| without_views(&item));
    if value.kind() == ValueKind::Iterable || value.downcast_object_ref::<Vec<Value>>().is_some() {
        Value::from(items().collect::<Vec<_>>())
    } else if value.downcast_object_ref::<Tuple>().is_some() {
        Value::from(Tuple::from(items().collect::<Vec<_>>()))
    } else if is_dict(value) {
        let pairs = value.as_object().and_then(|map| map.try_iter_pairs()).into_iter().flatten();
        Value::from_pairs(pairs.map(|(key, item)| (without_views(&key), without_views(&item))))
    } else {
        value.clone()
    }
}

#[derive(Debug)]
struct Checked(Value);

impl Object for Checked {
    fn get_value(self: &Arc<Self>, _: &Value) -> Option<Value> {
        Some(self.0.clone())
    }

    fn get_value_by_str(self: &Arc<Self>, _: &str) -> Option<Value> {
        Some(self.0.clone())
    }
}
