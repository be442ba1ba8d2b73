//! All that is particular to one model in how it converses.

use std::sync::Arc;

use kvern::{ChatTemplate, ModelFiles, Tokenizer};

use crate::prompt::{Layout, builtin};
use crate::{ChatRequest, Compiler, Error, Prompt, Result};

/// A model's chat template, with what has been found out about it: how it marks thinking and calls,
/// and which conversations it takes. Clones share it.
#[derive(Clone, Debug)]
pub struct ChatFormat {
    usual: Arc<Layout>,
    /// Some models have a second template, for requests with tools.
    with_tools: Arc<Layout>,
    compiler: Compiler,
}

impl ChatFormat {
    /// The model's own format, or ChatML if it has none.
    pub fn of(files: &ModelFiles, tokenizer: &Tokenizer) -> Result<Self> {
        let for_tools = files.named_template("tool_use")?;
        let for_tools = for_tools.map(|source| files.compile_template(&source)).transpose()?;
        match (files.chat_template()?, for_tools) {
            (Some(usual), Some(for_tools)) => {
                let with_tools = Arc::new(Layout::new(for_tools, tokenizer));
                Ok(Self { with_tools, ..Self::new(usual, tokenizer) })
            }
            (Some(only), None) | (None, Some(only)) => Ok(Self::new(only, tokenizer)),
            (None, None) => Self::with_template(files, tokenizer, "chatml"),
        }
    }

    /// Another format for the model. `template` is Jinja, or a name such as `chatml` or `llama3`.
    pub fn with_template(
        files: &ModelFiles,
        tokenizer: &Tokenizer,
        template: &str,
    ) -> Result<Self> {
        let is_name = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        let source = match builtin::source(template) {
            Some(source) => source,
            None if template.chars().all(is_name) => {
                let names = Vec::from_iter(builtin::names()).join(", ");
                let fault = format!(
                    "no chat template is named {template:?}: give Jinja, or one of {names}"
                );
                return Err(Error::Invalid(fault));
            }
            None => template.to_owned(),
        };
        Ok(Self::new(files.compile_template(&source)?, tokenizer))
    }

    /// The format of a template that is compiled already.
    pub fn new(template: ChatTemplate, tokenizer: &Tokenizer) -> Self {
        let usual = Arc::new(Layout::new(template, tokenizer));
        Self { with_tools: Arc::clone(&usual), usual, compiler: Compiler::new(tokenizer) }
    }

    /// Lays a conversation out.
    pub fn prompt(&self, request: &ChatRequest) -> Result<Prompt> {
        let layout = if request.tools.is_empty() { &self.usual } else { &self.with_tools };
        layout.prompt(request)
    }

    /// Compiles [`Prompt::rules`].
    pub fn compiler(&self) -> &Compiler {
        &self.compiler
    }

    /// The template for requests without tools.
    pub fn template(&self) -> &ChatTemplate {
        &self.usual.template
    }
}
