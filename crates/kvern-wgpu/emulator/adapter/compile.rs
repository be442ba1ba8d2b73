//! From a kernel's source in Metal's language to a library that the CPU can run.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::process::Command;
use std::sync::{LazyLock, OnceLock};

use libloading::Library;

use super::runtime::{self, Entry};
use crate::msl::ENTRY_POINT;

/// It is compiled when it is first dispatched, since many never are.
#[derive(Debug)]
pub(super) struct Kernel {
    pub label: String,
    pub threads: u32,
    source: String,
    loaded: OnceLock<Result<(Library, Entry), String>>,
}

impl Kernel {
    pub fn new(label: &str, source: String, threads: u32) -> Self {
        Self { label: label.to_owned(), threads, source, loaded: OnceLock::new() }
    }

    pub fn entry(&self) -> Result<Entry, String> {
        let loaded = self.loaded.get_or_init(|| load(&as_cpp(&self.source)?));
        loaded.as_ref().map(|(_, entry)| *entry).map_err(String::clone)
    }
}

/// The source, with the three things that C++ has no words for. Its threadgroup variables become
/// static ones, in a section of their own. A function calls the kernel with the arguments that its
/// parameters' attributes name. And overloads that differ only in an address space are kept apart.
fn as_cpp(source: &str) -> Result<String, String> {
    const STATIC: &str = r#"static __attribute__((used, section("threadgroup_variables")))"#;
    let (helpers, kernel) = source.split_once("kernel void").ok_or("it has no kernel")?;
    let (parameters, body) = kernel.split_once(") {\n").ok_or("its kernel has no body")?;
    let arguments = parameters.lines().skip(1).map(|parameter| {
        let attribute = parameter.split_once("[[").and_then(|(_, rest)| rest.split_once("]]"));
        match attribute.ok_or(format!("nothing is bound to `{parameter}`"))?.0 {
            buffer if buffer.ends_with(')') => Ok(format!("arguments.{buffer}")),
            builtin => Ok(format!("arguments.{builtin}()")),
        }
    });
    let arguments = arguments.collect::<Result<Vec<_>, String>>()?.join(", ");
    let for_device = "metal::simdgroup_half8x8 NagaCooperativeLoad(const device";
    let helpers = helpers.replace(for_device, &format!("template <int = 0> {for_device}"));
    let body = body.replace("    threadgroup ", &format!("    {STATIC} "));
    Ok(format!(
        r#"{helpers}kernel void{parameters}) {{
{body}
{STATIC} char no_variable[0];
extern char __start_threadgroup_variables[], __stop_threadgroup_variables[];
#pragma GCC visibility push(default)
extern "C" char* const memory[] = {{__start_threadgroup_variables, __stop_threadgroup_variables}};
extern "C" void run(void* const* buffers) {{
    const Arguments arguments = {{buffers}};
    {ENTRY_POINT}({arguments});
}}
#pragma GCC visibility pop
"#
    ))
}

/// Libraries are kept between runs, under a hash of their source.
fn load(cpp: &str) -> Result<(Library, Entry), String> {
    let folder = super::folder().expect("the emulator is on");
    let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(cpp);
    let library = folder.join(format!("{hash:016x}.so"));
    if !library.exists() {
        let writer = format!("{}-{:?}", std::process::id(), std::thread::current().id());
        let [source, draft] =
            ["metal", "draft"].map(|kind| folder.join(format!("{writer}.{kind}")));
        std::fs::write(&source, cpp).map_err(|error| error.to_string())?;
        let compiled = Command::new(folder.join("compile")).args([&source, &draft]).output();
        let compiled = compiled.map_err(|error| error.to_string())?;
        if !compiled.status.success() {
            let complaints = String::from_utf8_lossy(&compiled.stderr);
            return Err(Vec::from_iter(complaints.lines().take(4)).join("\n"));
        }
        std::fs::rename(source, library.with_extension("metal"))
            .and_then(|()| std::fs::rename(draft, &library))
            .map_err(|error| error.to_string())?;
    }
    LazyLock::force(&runtime::LIBRARY);
    // SAFETY: the library's initialisers only set its constants, and `as_cpp` wrote both symbols.
    let loaded = unsafe {
        Library::new(library).and_then(|library| {
            let entry = Entry { run: *library.get(b"run")?, memory: *library.get(b"memory")? };
            Ok((library, entry))
        })
    };
    loaded.map_err(|error| error.to_string())
}
