//! Scores how well a document answers a query, with a model that was trained to say yes or no.

use crate::model::{RenderedChat, TooLong};
use crate::{EncodeOptions, Error, Model, ModelFiles, Result, Tokenizer};

/// Makes a prompt of a query and a document, and a score of that prompt's embedding, which a
/// [`Request`](crate::Request) with [`Pooling::Rank`](crate::Pooling) gives.
#[derive(Debug, Clone)]
pub struct Reranker {
    tokenizer: Tokenizer,
    /// The text before the query, between it and the document, and after that.
    around: [String; 3],
    /// Its dot product with an embedding is the logit of yes, less that of no.
    direction: Vec<f32>,
}

impl Reranker {
    /// `template` is a prompt with `{query}` and `{document}` in it, by default the one in the model's
    /// GGUF. The score is from the model's classifier, or else its logits for `yes` and `no`.
    pub fn new(
        files: &ModelFiles,
        model: &Model,
        tokenizer: &Tokenizer,
        template: Option<&str>,
    ) -> Result<Self> {
        let own = files.named_template("rerank")?;
        let template = template.or(own.as_deref()).unwrap_or_default();
        let around = template.split_once("{query}").and_then(|(before, rest)| {
            let (between, after) = rest.split_once("{document}")?;
            Some([before, between, after].map(String::from))
        });
        let fault = "reranking needs a prompt with {query} and then {document} in it: use a GGUF \
            that has one, or give the model's own as the chat template";
        let around = around.ok_or_else(|| Error::Invalid(fault.into()))?;

        let token = |word| match tokenizer.encode(word, EncodeOptions::default())[..] {
            [token] if (token as usize) < model.vocab_size => Ok(token as usize),
            _ => Err(Error::Invalid(format!(
                "the model is no reranker: it has no classifier, and no token {word:?}"
            ))),
        };
        let (matrix, rows, scale) = match &model.classifier {
            Some(matrix) => (matrix, Vec::from_iter(0..matrix.rows()), 1.0),
            None => (&model.output, vec![token("yes")?, token("no")?], model.logit_scale),
        };
        let (mut direction, mut weights) = (vec![0.0; model.width], vec![0.0; model.width]);
        for (row, sign) in rows.into_iter().zip([scale, -scale]) {
            matrix.ty().decode(matrix.row(row), &mut weights);
            let sign = sign * matrix.scale();
            direction.iter_mut().zip(&weights).for_each(|(sum, weight)| *sum += sign * weight);
        }
        Ok(Self { tokenizer: tokenizer.clone(), around, direction })
    }

    /// The tokens to embed, unless there are more than `max_tokens`. The name of a control token in
    /// either text is ordinary text.
    pub fn prompt(
        &self,
        query: &str,
        document: &str,
        max_tokens: usize,
    ) -> Result<Vec<u32>, TooLong> {
        let mut prompt = RenderedChat::default();
        for (markers, text) in self.around.iter().zip([query, document, ""]) {
            prompt.push_markers(markers);
            prompt.push_text(&self.tokenizer, text);
        }
        prompt.encode_within(&self.tokenizer, max_tokens)
    }

    /// The probability of yes.
    pub fn score(&self, embedding: &[f32]) -> f32 {
        let logit: f32 =
            embedding.iter().zip(&self.direction).map(|(value, weight)| value * weight).sum();
        (1.0 + (-logit).exp()).recip()
    }
}
