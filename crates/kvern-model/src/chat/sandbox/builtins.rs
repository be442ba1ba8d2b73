//! Makes the filters and methods whose work is the product of their inputs pay before they start.

use minijinja::value::{Rest, ValueOrKwargs};
use minijinja::{Environment, Error, State, Value, filters};
use minijinja_contrib::pycompat;

use super::refuse;
use super::scale::{WEIGHT_PER_FUEL, check_size, weight};

/// `map` can name `map`, and so recurses once for each argument.
const MAX_ARGUMENTS: usize = 8;
/// An argument may be a path of attributes, which takes a step for every few bytes.
const PATH_FACTOR: usize = 8;

/// The work for one item of the input, as a weight, from those of the input and the arguments.
type ItemCost = fn(usize, usize) -> usize;

pub(super) fn install(environment: &mut Environment) {
    // Jinja has none of these. The first two make views that pass for lists and maps.
    environment.remove_filter("chain");
    environment.remove_filter("zip");
    environment.remove_global("debug");

    let scans: ItemCost = |_, arguments| arguments;
    let visits: ItemCost = |_, arguments| arguments * PATH_FACTOR;
    let compares: ItemCost = |input, arguments| input + arguments * PATH_FACTOR;
    for (name, filter, cost) in [
        ("trim", Value::from_function(filters::trim), scans),
        ("join", Value::from_function(filters::join), visits),
        ("map", Value::from_function(filters::map), visits),
        ("reject", Value::from_function(filters::reject), visits),
        ("rejectattr", Value::from_function(filters::rejectattr), visits),
        ("select", Value::from_function(filters::select), visits),
        ("selectattr", Value::from_function(filters::selectattr), visits),
        ("unique", Value::from_function(filters::unique), visits),
        ("dictsort", Value::from_function(filters::dictsort), compares),
        ("groupby", Value::from_function(filters::groupby), compares),
        ("max", Value::from_function(filters::max), compares),
        ("min", Value::from_function(filters::min), compares),
        ("sort", Value::from_function(filters::sort), compares),
        ("sum", Value::from_function(filters::sum), compares),
    ] {
        environment.add_filter(name, move |state: &mut State, values: Rest<ValueOrKwargs>| {
            let values = values.into_values();
            if let [input, arguments @ ..] = &values[..] {
                pay(state, len(input), cost(weight(input)?, contents_weight(arguments)?))?;
            }
            filter.call(state, &values)
        });
    }
    // These make a list for every few items, and `slice` as many as it is asked for.
    for (name, filter) in [
        ("batch", Value::from_function(filters::batch)),
        ("slice", Value::from_function(filters::slice)),
    ] {
        environment.add_filter(name, move |state: &mut State, values: Rest<Value>| {
            let items = values.iter().take(2).map(|value| value.as_usize().unwrap_or(len(value)));
            pay(state, items.fold(0, usize::saturating_add), 4 * WEIGHT_PER_FUEL)?;
            filter.call(state, &values)
        });
    }
    let format = Value::from_function(filters::format);
    environment.add_filter("format", move |state: &mut State, values: Rest<ValueOrKwargs>| {
        let values = values.into_values();
        if let [text, arguments @ ..] = &values[..] {
            check_size(formatted_bytes(text.as_str().unwrap_or_default(), "%", arguments)?)?;
        }
        format.call(state, &values)
    });
    environment.set_unknown_method_callback(|state, value, method, arguments| {
        match (value.as_str(), method, arguments) {
            (Some(text), "strip" | "lstrip" | "rstrip", [characters]) => {
                pay(state, text.len(), len(characters))?;
            }
            (Some(text), "join", [items]) => check_size(text.len().saturating_mul(len(items)))?,
            (Some(text), "format", _) => check_size(formatted_bytes(text, "{", arguments)?)?,
            _ => {}
        }
        pycompat::unknown_method_callback(state, value, method, arguments)
    });
}

fn pay(state: &State, items: usize, weight_of_each: usize) -> Result<(), Error> {
    state.consume_fuel((items.saturating_mul(weight_of_each) / WEIGHT_PER_FUEL) as u64)
}

fn len(value: &Value) -> usize {
    value.as_str().map(str::len).or_else(|| value.len()).unwrap_or(0)
}

/// The length of each string, and the weight of anything else.
fn contents_weight(arguments: &[Value]) -> Result<usize, Error> {
    if arguments.len() > MAX_ARGUMENTS {
        return Err(refuse(format!("a filter has more than {MAX_ARGUMENTS} arguments")));
    }
    let each = |value: &Value| value.as_str().map_or_else(|| weight(value), |text| Ok(text.len()));
    arguments.iter().map(each).sum()
}

/// An upper bound: each field may print the largest argument, and each number may be a width.
fn formatted_bytes(format: &str, field_start: &str, arguments: &[Value]) -> Result<usize, Error> {
    let weights = arguments.iter().map(weight).collect::<Result<Vec<_>, _>>()?;
    let fields = format.matches(field_start).count();
    let printed = fields.saturating_mul(weights.into_iter().max().unwrap_or(0));
    let numbers = format.split(|c: char| !c.is_ascii_digit()).filter(|digits| !digits.is_empty());
    let widths = numbers.map(|digits| digits.parse().unwrap_or(usize::MAX));
    Ok(widths.fold(printed, usize::saturating_add))
}
