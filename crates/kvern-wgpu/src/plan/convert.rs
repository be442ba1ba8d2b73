//! `cpy` and `set_rows`: a reader for the source's family, and a writer for the target's.

use kvern_formats::{Encoding, PAGE_TOKENS};
use kvern_ops::{BufferId, BufferSpec};

use super::formats::chunk_columns;
use super::{Binding, MAX_GROUPS, Planner, Step, named};
use crate::shader::{Shader, THREADS, wgsl};

/// The columns that a workgroup takes of a buffer that is not dense.
fn coded_chunk(spec: &BufferSpec) -> Option<usize> {
    match spec.ty.encoding() {
        Encoding::Blocks(format) => Some(chunk_columns(format, format.rotation)),
        _ => spec.sealed_page().map(|page| page.stride()),
    }
}

fn with_reader(shader: Shader, source: &BufferSpec) -> Shader {
    let name = "source";
    match (source.sealed_page(), source.ty.encoding()) {
        (Some(page), _) => shader
            .page(name, &page)
            .rotation(name, page.rotation())
            .file_as(name, wgsl!("codec/strips"))
            .file(wgsl!("convert/read_pages")),
        (None, Encoding::Blocks(format)) => shader
            .cache_type(name, source.ty)
            .block_format(name, format)
            .rotation(name, format.rotation)
            .file(wgsl!("convert/read_blocks")),
        (None, _) => shader.cache_type(name, source.ty).file(wgsl!("convert/read_floats")),
    }
}

fn with_writer(shader: Shader, target: &BufferSpec, chunk: usize) -> Shader {
    let name = "target";
    let shader = match (target.sealed_page(), target.ty.encoding()) {
        (Some(page), Encoding::Sealed(format)) => {
            let shader = shader.sealing(chunk).page(name, &page).sealer(name, format, &page);
            return shader.file(wgsl!("convert/write_pages"));
        }
        (_, Encoding::Blocks(format)) => shader
            .rotation(name, format.rotation)
            .quantizer(name, format, chunk)
            .file(wgsl!("convert/write_blocks")),
        _ => shader.file(wgsl!("convert/write_floats")),
    };
    let shader = shader.cache_type(name, target.ty).rotating(chunk);
    shader.file_as(name, wgsl!("codec/fields")).file(wgsl!("convert/main"))
}

impl Planner<'_, '_> {
    pub(super) fn convert(
        &mut self,
        from: BufferId,
        to: BufferId,
        scatters: bool,
        qjl: bool,
    ) -> Step {
        let (source, target) = (self.program.buffers()[from.0], self.program.buffers()[to.0]);
        let chunk = coded_chunk(&source).or(coded_chunk(&target)).unwrap_or(4 * THREADS);
        let shader = Shader::for_formats().count("CHUNK", chunk).file(wgsl!("convert/source"));
        let shader = with_writer(with_reader(shader, &source), &target, chunk);
        let bindings = named([
            ("source_words", Binding::Buffer(from)),
            ("target_words", Binding::Buffer(to)),
            ("target_pages", Binding::Buffer(to)),
        ]);
        let dispatch =
            self.dispatch(format!("convert {} to {}", source.ty, target.ty), shader, bindings);

        let group_rows = if target.ty.is_sealed() { PAGE_TOKENS } else { 1 };
        Box::new(move |tables, launches| {
            let indices = tables.row_indices;
            let rows = if scatters { indices.len } else { tables.rows(source.rows) } / group_rows;
            for first in (0..rows).step_by(MAX_GROUPS) {
                let grid = [source.width.div_ceil(chunk), MAX_GROUPS.min(rows - first), 1];
                let params = [source.width, first, scatters.into(), indices.start, qjl.into()];
                launches.push(dispatch, grid, &params);
            }
        })
    }
}
