//! Templates that try to take all of the time, memory or stack, and honest ones that must not notice.

use std::fs;
use std::io::Write;
use std::path::Path;

use kvern_model::ErrorKind::Template;
use kvern_model::Message;

use crate::chat::render;
use crate::support::{HfCopy, assert_refused};

const TOO_LARGE: &str = "larger than";
const NO_FUEL: &str = "out of fuel";
const HELD: &str = "cannot be kept inside";

/// Sets `ns.x` to `step` many times over.
fn repeated(start: &str, step: &str) -> String {
    format!(
        "{{% set ns = namespace(x={start}) %}}\
         {{% for _ in range(99999) %}}{{% set ns.x = {step} %}}{{% endfor %}}"
    )
}

#[track_caller]
fn assert_stopped<S: AsRef<str>>(cases: impl IntoIterator<Item = (S, &'static str)>) {
    for (source, reason) in cases {
        let result = render(source.as_ref()).map(|_| source.as_ref().to_owned());
        assert_refused(result, Template, &["chat_template.jinja", reason]);
    }
}

#[test]
fn loops_and_recursion_end() {
    assert_stopped([
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", NO_FUEL),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
        ("{% for a in [1] recursive %}{{ loop([1]) }}{% endfor %}", "recursion"),
        ("{{ 'a' | map(*(['map'] * 99999)) }}", "arguments"),
    ]);
}

#[test]
fn values_cannot_double_or_deepen_for_ever() {
    assert_stopped([
        (repeated("'a'", "ns.x ~ ns.x"), TOO_LARGE),
        (repeated("[0]", "ns.x + ns.x"), TOO_LARGE),
        (repeated("[]", "[ns.x, ns.x]"), TOO_LARGE),
        (repeated("[]", "ns.x, ns.x"), TOO_LARGE),
        (repeated("{}", "{'a': ns.x, 'b': ns.x}"), TOO_LARGE),
        (repeated("{}", "dict(a=ns.x, b=ns.x)"), TOO_LARGE),
        (repeated("[]", "[ns.x]"), "nested"),
        (repeated("[0]", "ns.x | batch(1)"), "nested"),
        ("{% macro f(x) %}{{ f([x] * 9) }}{% endmacro %}{{ f(0) }}".to_owned(), TOO_LARGE),
        ("{% set x = 0 %}".to_owned() + &"{% set x = x, x %}".repeat(60), TOO_LARGE),
    ]);
}

#[test]
fn views_of_views_do_not_pile_up() {
    for step in ["ns.x[:]", "ns.x * 1", "ns.x | map('reverse')"] {
        assert_eq!(render(&(repeated("[[7]]", step) + "{{ ns.x }}")).unwrap(), "[[7]]", "{step}");
    }
}

#[test]
fn nothing_can_come_to_hold_itself() {
    assert_stopped([
        ("{% set ns = namespace() %}{% set ns.x = ns %}{{ ns }}", HELD),
        ("{% set ns = namespace() %}{% set ns.x = [ns] %}", HELD),
        ("{% set ns = namespace() %}{% set ns.x, y = ns, 0 %}", HELD),
        ("{% set ns = namespace(x=namespace()) %}", HELD),
        ("{% for _ in [0] %}{{ loop.changed(loop) }}{% endfor %}", HELD),
    ]);
}

#[test]
fn one_operation_cannot_do_unpaid_work() {
    let cases = [
        ("{{ [[0] * 99999999] * 99999999 ~ '' }}", TOO_LARGE),
        ("{{ 99999999 * ['a'] == [] }}", TOO_LARGE),
        ("{{ (a ~ 'b').strip(b ~ 'a') }}", NO_FUEL),
        ("{{ a | trim(b ~ 'a') }}", NO_FUEL),
        ("{{ a | select('in', b) }}", NO_FUEL),
        ("{{ ([a] + ['b'] * 99999) | max }}", NO_FUEL),
        ("{{ a | sum(start='') }}", NO_FUEL),
        ("{{ [0] | slice(19999999) }}", NO_FUEL),
        ("{{ a.join(b) }}", TOO_LARGE),
        ("{{ '{:99999999999}'.format(0) }}", TOO_LARGE),
        ("{{ ('{0}' * 99999).format(a) }}", TOO_LARGE),
        ("{{ ('%(a)s' * 99999) | format(a=a) }}", TOO_LARGE),
        ("{% filter batch(99999, a) | string %}a{% endfilter %}", TOO_LARGE),
        ("{% for _ in range(99999) %}{{ a < b }}{% endfor %}", NO_FUEL),
        ("{% for _ in range(99999) %}{% set c = a[0] %}{% endfor %}", NO_FUEL),
        ("{% for _ in range(20) %}{{ a }}{% endfor %}", TOO_LARGE),
    ];
    let texts = "{% set a, b = 'a' * 999999, 'b' * 999999 %}";
    assert_stopped(cases.map(|(source, reason)| (format!("{texts}{source}"), reason)));
}

#[test]
fn deep_source_is_refused_and_what_is_allowed_needs_no_stack() {
    let chain = |link: &str, count| format!("{{{{ {}1 }}}}", link.repeat(count));
    let elifs = |count| format!("{{% if 0 %}}{}{{% endif %}}", "{% elif 0 %}".repeat(count));
    assert_stopped([
        (chain("-", 99_999), "words"),
        (chain("1 + ", 9999), "words"),
        (chain("[", 99), "brackets"),
        (elifs(9999), "elif"),
        ("{% if 1 %}".repeat(9999), "recursion"),
        (" ".repeat(1 << 20), "longer than"),
    ]);
    let small_stack = std::thread::Builder::new().stack_size(256 << 10);
    let deepest = [chain("not ", 2046), chain("- ", 2046), chain("1 - ", 1023), elifs(1024)];
    let rendered = small_stack.spawn(move || render(&deepest.concat())).unwrap().join().unwrap();
    assert_eq!(rendered.unwrap().to_lowercase(), "true1-1022");
}

#[test]
fn there_is_no_way_round_the_checks() {
    assert_stopped([
        ("{% include 'config.json' %}", "unknown statement include"),
        ("{% macro __kvern_weigh(x) %}{% endmacro %}", "reserved"),
        ("{{ [] | chain([]) }}", "unknown"),
        ("{# {% raw %} #}{{ [0] * 99999999 }}{# {% endraw %} #}", TOO_LARGE),
        ("{% raw %}{#{% endraw %}{{ [0] * 99999999 }}#}", TOO_LARGE),
        ("{{ '}}' ~ [0] * 99999999 }}", TOO_LARGE),
        ("{% for _ in [0] %}{{ loop.cycle() }}{% endfor %}", "fault"),
    ]);
}

#[test]
fn errors_name_the_line_in_the_original() {
    assert_stopped([
        ("{{ 'a\nb'\n}}\n{% if %}", "incomplete (in line 4)"),
        ("{{ 'a\nb'\n}}\n{{ 1 // 0 }}", "chat template:4"),
        ("{{ 1 ? 2 }}", "unexpected `?`"),
    ]);
}

#[test]
fn the_checks_leave_the_language_as_it_was() {
    let cases = [
        ("{{ 1 + 2 * 3 ** 2 - 8 // 2 % 3 }} {{ -2 | abs }} {{ 1 ~ 2 * 2 }}", "18 2 14"),
        ("{{ [[1, [2.5e1]]].0.1.0 }} {{ 0x1f }} {{ 'a' \"b\\\"\" * 2 }}", "25.0 31 ab\"ab\""),
        ("{{ 'y' if 1 not in [2] and not 4 is divisibleby 3 and 1 < 2 < 3 else 'n' }}", "y"),
        ("{{ 'y' if x is defined }}{{ x | default('d') }}{{ x is not none and 'e' }}", "de"),
        ("{{ ([0] * 2 + [1, 2, 3][::-1][1:]) | join('-') }}", "0-0-2-1"),
        ("{% for a, (b, c) in [(1, (2, 3)), (0, (0, 0))] if a %}{{ a + b + c }}{% endfor %}", "6"),
        ("{% for a in [[1], 2] recursive %}{{ a if a is number else loop(a) }}{% endfor %}", "12"),
        (
            "{% macro m(a, b=2) %}{{ caller(a + b) }}{% endmacro %}{% call(c) m(1) %}{{ c }}{% endcall %}",
            "3",
        ),
        (
            "{% macro m(n) %}{% set n.x = 2 %}{% endmacro %}{% set n = namespace(x=1) %}{% do m(n) %}{{ n.x }}",
            "2",
        ),
        ("{% macro m(a, b) %}{{ a - b }}{% endmacro %}{{ {'f': m}.f(*[3], **{'b': 1}) }}", "2"),
        (
            "{% set a | trim | upper %} b {% endset %}{% with c = a, d = 1 %}{{ c }}{{ d }}{% endwith %}",
            "B1",
        ),
        (
            "{% for g in messages | groupby('role') %}{{ g.grouper }}{{ g.list | length }}{% endfor %}",
            "user1",
        ),
        ("{{ '{:>3}'.format(1) }}{{ '%s' | format(2) }}{{ {'a': {'b': 3}}['a'].b}}", "  123"),
        ("a {#- {{ -#} {%- raw %} {{ b }}{% endraw -%} {{- 'c' +}} ", "a {{ b }}c "),
    ];
    for (source, expected) in cases {
        assert_eq!(render(source).unwrap(), expected, "{source}");
    }
}

/// The reference is minijinja alone, on the templates that need nothing from transformers.
#[test]
fn real_templates_render_as_they_do_unchecked() {
    let Some(models) = std::env::var_os("KVERN_LLAMA_CPP_MODELS") else {
        // Written directly, because the test harness hides what `eprintln!` prints.
        let _ = writeln!(std::io::stderr(), "skipped: KVERN_LLAMA_CPP_MODELS is not set");
        return;
    };
    let turns = ["user", "assistant"].into_iter().cycle().take(201);
    let turns = Vec::from_iter(turns.map(|role| (role, "<think>Hm.</think> Word.".repeat(40))));
    let messages = Vec::from_iter(turns.iter().map(|(role, text)| Message::new(*role, text)));
    let pairs = |(role, text): &(&str, String)| {
        minijinja::Value::from_pairs([("role", *role), ("content", text)])
    };
    let context = minijinja::context! {
        messages => minijinja::Value::from_iter(turns.iter().map(pairs)),
        add_generation_prompt => true, bos_token => "<|begin|>", eos_token => "<|finish|>",
        tools => (), documents => (),
    };
    let mut unchecked = minijinja::Environment::new();
    let syntax =
        minijinja::syntax::SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    unchecked.set_syntax(syntax.unwrap());
    unchecked.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);

    let mut compared = 0;
    for entry in fs::read_dir(Path::new(&models).join("templates")).unwrap().flatten() {
        let source = fs::read_to_string(entry.path()).unwrap().replace("\r\n", "\n");
        let expected = unchecked.render_str(&source, context.clone());
        if let Ok(expected) = expected
            && entry.path().extension().is_some_and(|extension| extension == "jinja")
            && !source.contains("strftime_now")
            && !source.contains("tools is iterable")
        {
            let files = HfCopy::new().write("chat_template.jinja", source);
            let template = files.open().chat_template().unwrap().unwrap();
            assert!(template.render(&messages, true).unwrap() == expected, "{entry:?}");
            compared += 1;
        }
    }
    assert!(compared >= 40, "{compared}");
}
