//! Putting a kernel's source together from constants and `.wgsl` files.
//!
//! The files are WGSL, with four conveniences:
//!
//! - A file can be included under a name, such as `key` or `value`, which then replaces `self` in
//!   every `self_` and `SELF_`. This stands in for passing a buffer to a function.
//! - A line with `each_` is repeated for each name given to [`Shader::each`].
//! - Storage buffers are numbered in the order they appear, and are bound by name.
//! - A counting loop whose first line ends in `// unrolled` is written out, so that its arrays stay
//!   in registers. `// unrolled for speed` does the same except on software adapters. Those take
//!   seconds over every hundred loads in a kernel, so all their other loops are kept rolled.

use std::fmt::{Display, Write};

use kvern_formats::{
    Activation, BLOCK_TOKENS, Gating, MAX_MAGNITUDE, PAGE_BLOCKS, PAGE_TOKENS, SINK_TOKENS,
};
use kvern_ops::{Error, Result};

/// The size of most kernels' workgroups: one thread for each row of a page.
pub(crate) const THREADS: usize = PAGE_TOKENS;

/// The length of a [`Shader::table`].
pub(crate) const TABLE_ENTRIES: usize = 16;

/// The text of a file under `src/shaders`.
macro_rules! wgsl {
    ($path:literal) => {
        include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/src/shaders/", $path, ".wgsl"))
    };
}
pub(crate) use wgsl;

/// The recipe for a kernel. Equal recipes share one pipeline.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Shader {
    directives: &'static str,
    threads: usize,
    header: String,
    files: Vec<(&'static str, &'static str)>, // name, text
    each: Vec<&'static str>,
}

/// A storage buffer that a kernel declares.
pub(crate) struct Slot {
    pub name: String,
    pub is_written: bool,
}

impl Shader {
    pub fn new() -> Self {
        let (header, files, each) = Default::default();
        Self { directives: "", threads: THREADS, header, files, each }
            .count("PAGE_TOKENS", PAGE_TOKENS)
            .count("SINK_TOKENS", SINK_TOKENS)
            .count("BLOCK_TOKENS", BLOCK_TOKENS)
            .count("PAGE_BLOCKS", PAGE_BLOCKS)
            .count("MAX_MAGNITUDE_BITS", MAX_MAGNITUDE.to_bits() as usize)
            .file(wgsl!("common"))
    }

    /// With the `enable` lines that the kernel needs.
    pub fn with_directives(self, directives: &'static str) -> Self {
        Self { directives, ..self }
    }

    /// Lets the kernel compute in f16. Any directives that it has already include that.
    pub fn with_f16(self) -> Self {
        if self.directives.is_empty() { self.with_directives("enable f16;\n") } else { self }
    }

    pub fn with_threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    pub fn threads(&self) -> usize {
        self.threads
    }

    /// Declares a constant, given as WGSL. Its name is put in upper case.
    pub fn constant(mut self, name: impl Display, value: impl Display) -> Self {
        let _ = writeln!(self.header, "const {} = {value};", name.to_string().to_uppercase());
        self
    }

    pub fn count(self, name: impl Display, value: usize) -> Self {
        self.constant(name, format_args!("{value}u"))
    }

    pub fn float(self, name: impl Display, value: f32) -> Self {
        self.constant(name, format_args!("{value:e}f"))
    }

    /// Declares an array of [`TABLE_ENTRIES`], filled up with zeros.
    pub fn table(self, name: impl Display, values: impl IntoIterator<Item = f32>) -> Self {
        let values = values.into_iter().chain(std::iter::repeat(0.0)).take(TABLE_ENTRIES);
        let entries: Vec<_> = values.map(|value| format!("{value:e}f")).collect();
        self.constant(name, format_args!("array({})", entries.join(", ")))
    }

    /// Declares an array of words with a bit set for each negative sign.
    pub fn signs(self, name: impl Display, signs: &[f32]) -> Self {
        let word = |signs: &[f32]| signs.iter().rfold(0u32, |w, &s| w << 1 | u32::from(s < 0.0));
        let words: Vec<_> = signs.chunks(32).map(|signs| format!("{:#x}u", word(signs))).collect();
        self.constant(name, format_args!("array({})", words.join(", ")))
    }

    /// Adds `activation.wgsl`.
    pub fn activation(self, activation: Activation) -> Result<Self> {
        let name = match activation {
            Activation::Identity => "IDENTITY",
            Activation::Silu => "SILU",
            Activation::Gelu => "GELU",
            Activation::Sigmoid => "SIGMOID",
            Activation::Tanh => "TANH",
            Activation::Decay => "DECAY",
            Activation::Complement => "COMPLEMENT",
            _ => return Err(Error::Unsupported(format!("there is no kernel for {activation:?}"))),
        };
        let [linear, cubic] = Activation::GELU_FACTORS;
        let shader = self.float("GELU_LINEAR", linear).float("GELU_CUBIC", cubic);
        Ok(shader.constant("ACTIVATION", name).file(wgsl!("activation")))
    }

    /// Adds `experts/gating.wgsl`.
    pub fn gating(self, gating: Gating) -> Result<Self> {
        let (activation, limit) = match gating {
            Gating::Silu => (Activation::Silu, None),
            Gating::Gelu => (Activation::Gelu, None),
            Gating::Clamped { limit } => (Activation::Identity, Some(limit)),
            _ => return Err(Error::Unsupported(format!("there is no kernel for {gating:?}"))),
        };
        Ok(self
            .activation(activation)?
            .constant("IS_CLAMPED", limit.is_some())
            .float("LIMIT", limit.unwrap_or(1.0))
            .float("CLAMPED_SLOPE", Gating::CLAMPED_SLOPE)
            .file(wgsl!("experts/gating")))
    }

    pub fn alias(mut self, name: &str, ty: impl Display) -> Self {
        let _ = writeln!(self.header, "alias {name} = {ty};");
        self
    }

    pub fn file(self, text: &'static str) -> Self {
        self.file_as("self", text)
    }

    pub fn file_as(mut self, name: &'static str, text: &'static str) -> Self {
        self.files.push((name, text));
        self
    }

    pub fn each(mut self, name: &'static str) -> Self {
        self.each.push(name);
        self
    }

    /// The finished WGSL, and its storage buffers by binding number.
    pub fn expand(&self, for_speed: bool) -> (String, Vec<Slot>) {
        let rename = |text: &str, from: &str, to: &str| {
            let (from, to) = (format!("{from}_"), format!("{to}_"));
            text.replace(&from, &to).replace(&from.to_uppercase(), &to.to_uppercase())
        };
        let (mut lines, mut slots) = (Vec::new(), Vec::new());
        for (name, text) in &self.files {
            for line in rename(text, "self", name).lines() {
                if line.contains("each_") {
                    lines.extend(self.each.iter().map(|name| rename(line, "each", name)));
                } else if let Some((access, rest)) =
                    line.strip_prefix("var<storage").and_then(|rest| rest.split_once("> "))
                {
                    lines.push(format!("@group(0) @binding({}) {line}", slots.len()));
                    let name = rest.split(':').next().unwrap_or(rest).to_owned();
                    slots.push(Slot { name, is_written: !access.is_empty() });
                } else {
                    lines.push(line.to_owned());
                }
            }
        }
        let Self { directives, threads, header, .. } = self;
        let mut source = format!("{directives}const THREADS = {threads}u;\n{header}");
        self.unroll(&lines, for_speed, &mut source);
        (without_array_aliases(source), slots)
    }

    fn unroll(&self, mut lines: &[String], for_speed: bool, source: &mut String) {
        while let [line, rest @ ..] = lines {
            lines = rest;
            let is_marked =
                line.ends_with("// unrolled") || line.ends_with("// unrolled for speed");
            if !for_speed && !line.ends_with("// unrolled") {
                // A step that the compiler cannot see keeps it from unrolling on its own.
                let _ =
                    writeln!(source, "{}", line.replace("++) {", " += 1u + (thread >> 16u)) {"));
                continue;
            } else if !is_marked {
                let _ = writeln!(source, "{line}");
                continue;
            }
            let (counter, count) = self.counting_loop(line).expect("a loop from 0 to a constant");
            let closing = format!("{}}}", &line[..line.len() - line.trim_start().len()]);
            let end = rest.iter().position(|line| *line == closing).expect("the end of the loop");
            for index in 0..count {
                let _ = writeln!(source, "{{ const {counter} = {index}u;");
                self.unroll(&rest[..end], for_speed, source);
                source.push_str("}\n");
            }
            lines = &rest[end + 1..];
        }
    }

    /// The counter and the bound of `for (var i = 0u; i < BOUND; i++)`.
    fn counting_loop<'a>(&self, line: &'a str) -> Option<(&'a str, usize)> {
        let (counter, rest) = line.trim_start().strip_prefix("for (var ")?.split_once(" = 0u; ")?;
        let bound = rest.split_once(" < ")?.1.split_once(';')?.0;
        let declaration = format!("const {bound} = ");
        let declared = self.header.lines().find_map(|line| line.strip_prefix(&declaration));
        Some((counter, declared.unwrap_or(bound).trim_end_matches(['u', ';']).parse().ok()?))
    }
}

/// Writes out each alias of an array. naga would make it a type of its own, and the MSL or HLSL that
/// mixes it with an equal array does not compile.
fn without_array_aliases(mut source: String) -> String {
    fn declaration(line: &str) -> Option<[&str; 3]> {
        let (name, rest) = line.strip_prefix("alias ")?.split_once(" = ")?;
        let (ty, _) = rest.split_once(';')?;
        ty.starts_with("array<").then_some([line, name, ty])
    }
    let is_in_name = |letter: char| letter.is_alphanumeric() || letter == '_';
    while let Some([line, name, ty]) = source.lines().find_map(declaration) {
        let rest = source.replacen(line, "", 1);
        let (mut written, mut end) = (String::new(), 0);
        for (start, _) in rest.match_indices(name) {
            let after = start + name.len();
            if !rest[..start].ends_with(is_in_name) && !rest[after..].starts_with(is_in_name) {
                written.extend([&rest[end..start], ty]);
                end = after;
            }
        }
        source = written + &rest[end..];
    }
    source
}
