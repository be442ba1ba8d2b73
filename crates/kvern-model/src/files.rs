//! The way in: works out which format a path holds.

use std::path::{Path, PathBuf};

use crate::error::{Error, ErrorKind, Result};
use crate::gguf::{self, Gguf};
use crate::hf::{self, Folder};
use crate::{
    ChatTemplate, Model, Pooling, RecommendedSampling, RopeOptions, Tokenizer, disk, families, mtp,
};

/// A model on disk. Its network, tokenizer and chat template load independently, so a file whose
/// architecture kvern cannot run still tokenizes, and one with no vocabulary still runs.
#[derive(Debug)]
pub struct ModelFiles {
    source: Source,
}

#[derive(Debug)]
enum Source {
    Gguf(Gguf),
    HuggingFace(Folder),
}

impl ModelFiles {
    /// Opens a GGUF file, any part of a split one, or a folder that holds one; or a Hugging Face
    /// folder, or a `.safetensors` file in one. Only headers are read.
    ///
    /// The files are memory-mapped, so they must not change while anything loaded from them lives.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let metadata = path.metadata().map_err(|error| Error::io(path, &error))?;
        let source = if metadata.is_dir() {
            open_folder(path)?
        } else if disk::has_extension(path, "safetensors") {
            Source::HuggingFace(Folder::around(path))
        } else {
            Source::Gguf(Gguf::open(path)?)
        };
        Ok(Self { source })
    }

    /// The GGUF file (its first part, if split) or the Hugging Face folder.
    pub fn path(&self) -> &Path {
        match &self.source {
            Source::Gguf(file) => file.path(),
            Source::HuggingFace(folder) => folder.path(),
        }
    }

    /// Describes the network. Matrices are views of the files, and their pages are not touched.
    /// Only the experts in gpt-oss's safetensors and an MTP block's projection are read, since they
    /// have to be converted. A GGUF with no such block takes that of an `mtp-*.gguf` beside it.
    pub fn model(&self) -> Result<Model> {
        self.model_with_rope(&RopeOptions::default())
    }

    /// As [`Self::model`], with changes to RoPE, such as YaRN for a longer context.
    /// [`Model::trained_context`] follows the scaling.
    pub fn model_with_rope(&self, options: &RopeOptions) -> Result<Model> {
        options.check(self.path())?;
        match &self.source {
            Source::Gguf(_) if self.is_mtp_block() => {
                let cause = "this is only an MTP block, which drafts for a model";
                Err(Error::new(ErrorKind::Invalid, self.path(), cause, "give the model's own file"))
            }
            Source::Gguf(file) => {
                let mut model = families::from_gguf(file, options)?;
                if model.mtp.is_none() && model.may_have_mtp() {
                    model.mtp = mtp::find_beside(file.path(), &model, options);
                }
                Ok(model)
            }
            Source::HuggingFace(folder) => families::from_hf(folder, options),
        }
    }

    /// Whether this is a GGUF with an MTP block, and no layers.
    #[doc(hidden)]
    pub fn is_mtp_block(&self) -> bool {
        let Source::Gguf(file) = &self.source else { return false };
        file.tensors().is_ok_and(|tensors| tensors.has(".nextn.") && !tensors.has("blk.0."))
    }

    /// Gives a model the block of such a file, unless that belongs to another model.
    #[doc(hidden)]
    pub fn attach_mtp_block(&self, model: &mut Model, options: &RopeOptions) -> Result<()> {
        let Source::Gguf(file) = &self.source else {
            return Err(Error::unsupported(
                self.path(),
                "an MTP block in a folder of its own",
                "a GGUF",
            ));
        };
        model.mtp = Some(mtp::load(file, model, options)?);
        Ok(())
    }

    /// Builds the tokenizer. Fails with [`ErrorKind::NoVocabulary`] if the model has none.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        match &self.source {
            Source::Gguf(file) => gguf::tokenizer(file.metadata()),
            Source::HuggingFace(folder) => hf::tokenizer(folder),
        }
    }

    /// Compiles the model's own chat template. Base models have none.
    pub fn chat_template(&self) -> Result<Option<ChatTemplate>> {
        match &self.source {
            Source::Gguf(file) => gguf::chat_template(file.metadata()),
            Source::HuggingFace(folder) => hf::chat_template(folder),
        }
    }

    /// Compiles another template, with this model's BOS and EOS.
    pub fn compile_template(&self, source: &str) -> Result<ChatTemplate> {
        match &self.source {
            Source::Gguf(file) => gguf::compile_template(file.metadata(), source),
            Source::HuggingFace(folder) => hf::compile_template(folder, folder.path(), source),
        }
    }

    /// The source of a template that the model has for a purpose, such as `tool_use` or `rerank`.
    #[doc(hidden)]
    pub fn named_template(&self, name: &str) -> Result<Option<String>> {
        match &self.source {
            Source::Gguf(file) => gguf::named_template(file.metadata(), name),
            Source::HuggingFace(folder) => hf::named_template(folder, name),
        }
    }

    /// How the model's makers say to sample from it.
    #[doc(hidden)]
    pub fn recommended_sampling(&self) -> Result<RecommendedSampling> {
        match &self.source {
            Source::Gguf(file) => RecommendedSampling::from_gguf(file.metadata()),
            Source::HuggingFace(folder) => RecommendedSampling::from_hf(folder),
        }
    }

    /// How the model makes one embedding of a text, if it was trained to.
    pub fn pooling(&self) -> Result<Option<Pooling>> {
        match &self.source {
            Source::Gguf(file) => Pooling::from_gguf(file.metadata()),
            Source::HuggingFace(folder) => Pooling::from_hf(folder),
        }
    }
}

fn open_folder(path: &Path) -> Result<Source> {
    let has = |name| path.join(name).exists();
    let has_safetensors = !disk::list(path, "safetensors")?.is_empty();
    if has_safetensors && has("config.json") {
        return Ok(Source::HuggingFace(Folder::new(path)));
    }
    match gguf_models(path)?.as_slice() {
        [only] => Ok(Source::Gguf(Gguf::open(only)?)),
        [] if has_safetensors || has("config.json") || has("tokenizer.json") => {
            Ok(Source::HuggingFace(Folder::new(path)))
        }
        [] => {
            disk::refuse_unfinished(path)?;
            let advice = "give a .gguf file, or a folder with config.json and .safetensors files";
            Err(Error::new(ErrorKind::Io, path, "this folder holds no model", advice))
        }
        several => {
            let names: Vec<_> = several.iter().map(|path| disk::file_name(path)).collect();
            let cause = format!("this folder holds several models ({})", names.join(", "));
            Err(Error::new(ErrorKind::Io, path, cause, "give the path of one of them"))
        }
    }
}

/// One path for each model in a folder. A vision projector (`mmproj`) is not a model, nor an MTP block.
fn gguf_models(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut models = disk::list(folder, "gguf")?;
    models.retain(|path| !disk::file_name(path).contains("mmproj") && !mtp::is_side_file(path));
    models.dedup_by_key(|path| gguf::first_part(path));
    Ok(models)
}
