//! Prompts, the parser and the guide, on texts and with no model.

mod dialects;
mod grammars;
mod parser;
mod prompts;
mod real_templates;
mod support;
