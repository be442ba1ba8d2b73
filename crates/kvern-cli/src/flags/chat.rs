//! How a conversation is laid out, and what its answers must be like.

use std::path::PathBuf;

use anyhow::{Result, anyhow, bail};
use clap::{Args, ValueEnum};
use kvern::{ModelFiles, Tokenizer, read_text_file};
use kvern_chat::{ChatFormat, ChatRequest, Grammar, Tool};
use serde_json::{Map, Value};

use super::{Count, Switch, unescape};

#[derive(Args)]
#[command(next_help_heading = "Chat")]
pub struct ChatFlags {
    /// A chat template in place of the model's: Jinja, or a name such as chatml or llama3
    #[arg(long, value_name = "TEMPLATE")]
    chat_template: Option<String>,
    /// A file that holds one
    #[arg(long, value_name = "FILE", conflicts_with = "chat_template")]
    chat_template_file: Option<PathBuf>,
    /// Variables for the chat template, such as '{"reasoning_effort": "low"}'
    #[arg(long, value_name = "JSON", value_parser = json_object)]
    chat_template_kwargs: Option<Map<String, Value>>,
    /// Whether a model that can think does
    #[arg(long, value_name = "MODE", default_value = "auto")]
    reasoning: Switch,
    /// The most tokens to think for; -1 is no limit
    #[arg(long, value_name = "N", default_value = "-1")]
    pub reasoning_budget: Count,
    /// Whether thinking is set apart, or with none stays in the text
    #[arg(long, value_name = "FORMAT")]
    reasoning_format: Option<ReasoningFormat>,
    /// How hard a model whose template asks should think, such as low or high
    #[arg(long, value_name = "LEVEL")]
    reasoning_effort: Option<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum ReasoningFormat {
    #[value(alias = "deepseek")]
    Auto,
    None,
}

fn json_object(text: &str) -> serde_json::Result<Map<String, Value>> {
    serde_json::from_str(text)
}

impl ChatFlags {
    pub fn template(&self) -> Result<Option<String>> {
        match &self.chat_template_file {
            Some(path) => Ok(Some(read_text_file(path)?)),
            None => Ok(self.chat_template.clone()),
        }
    }

    /// For the template to read.
    pub fn variables(&self) -> Map<String, Value> {
        let mut variables = self.chat_template_kwargs.clone().unwrap_or_default();
        let effort =
            self.reasoning_effort.as_deref().filter(|it| !["default", "none"].contains(it));
        variables.extend(effort.map(|level| ("reasoning_effort".to_owned(), level.into())));
        variables
    }

    pub fn thinking(&self) -> Option<bool> {
        let by_effort = (self.reasoning_effort.as_deref() == Some("none")).then_some(false);
        (self.reasoning != Switch::Auto).then_some(self.reasoning == Switch::On).or(by_effort)
    }

    pub fn separates_reasoning(&self) -> Option<bool> {
        self.reasoning_format.map(|format| format == ReasoningFormat::Auto)
    }

    /// `None` if neither the flags nor the model have a template.
    pub fn format(&self, files: &ModelFiles, tokenizer: &Tokenizer) -> Result<Option<ChatFormat>> {
        Ok(match self.template()? {
            Some(template) => Some(ChatFormat::with_template(files, tokenizer, &template)?),
            None if files.chat_template()?.is_none() => None,
            None => Some(ChatFormat::of(files, tokenizer)?),
        })
    }

    /// A request with no messages yet. Where a program is to read the answer, thinking is kept out of it.
    pub fn request(&self, answer: &AnswerFlags) -> Result<ChatRequest> {
        let mut request = ChatRequest::new(Vec::new());
        request.grammar = answer.grammar()?;
        request.tools = answer.tools()?;
        request.thinking = self.thinking().unwrap_or(true);
        request.thinking_budget = self.reasoning_budget.0;
        request.variables = self.variables();
        let is_for_a_program = request.grammar.is_some() || !request.tools.is_empty();
        request.separate_reasoning = self.separates_reasoning().unwrap_or(is_for_a_program);
        Ok(request)
    }
}

#[derive(Args)]
#[command(next_help_heading = "Answer")]
pub struct AnswerFlags {
    /// End the answer before this text; may be given more than once
    #[arg(short, long, alias = "stop", value_name = "TEXT")]
    reverse_prompt: Vec<String>,
    /// A JSON schema that the answer must fit
    #[arg(short, long, value_name = "JSON", value_parser = json_object, group = "shape")]
    json_schema: Option<Map<String, Value>>,
    /// A file that holds one
    #[arg(long, value_name = "FILE", group = "shape")]
    json_schema_file: Option<PathBuf>,
    /// A grammar in GBNF that the answer must follow
    #[arg(long, value_name = "GBNF", group = "shape")]
    grammar: Option<String>,
    /// A file that holds one
    #[arg(long, value_name = "FILE", group = "shape")]
    grammar_file: Option<PathBuf>,
    /// A JSON list of functions, as in OpenAI's API; each call is printed as a line of JSON
    #[arg(long, value_name = "FILE")]
    tools_file: Option<PathBuf>,
}

impl AnswerFlags {
    pub fn stop_strings(&self) -> Vec<String> {
        self.reverse_prompt.iter().map(|text| unescape(text)).collect()
    }

    fn grammar(&self) -> Result<Option<Grammar>> {
        if let Some(path) = &self.json_schema_file {
            let schema = json_object(&read_text_file(path)?);
            return match schema {
                Ok(schema) => Ok(Some(Grammar::Schema(schema))),
                Err(error) => bail!("{} must hold a JSON object: {error}", path.display()),
            };
        }
        let from_file = self.grammar_file.as_deref().map(read_text_file).transpose()?;
        let gbnf = from_file.or(self.grammar.clone()).map(Grammar::Gbnf);
        Ok(gbnf.or(self.json_schema.clone().map(Grammar::Schema)))
    }

    fn tools(&self) -> Result<Vec<Tool>> {
        let Some(path) = &self.tools_file else { return Ok(Vec::new()) };
        let list = match serde_json::from_str(&read_text_file(path)?) {
            Ok(list) => list,
            Err(error) => bail!("{} must hold a JSON list: {error}", path.display()),
        };
        kvern_chat::json::to_tools(&list).map_err(|fault| anyhow!("{}: {fault}", path.display()))
    }
}
