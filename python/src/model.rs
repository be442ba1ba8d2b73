//! A loaded model, which any number of Python's threads may use at once.

use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard};

use kvern::{
    Device, EncodeOptions, Engine, Input, ModelFiles, Pooling, Request, SamplerOptions, SequenceId,
    Session, SessionOptions, Tokenizer,
};
use kvern_chat::{ChatFormat, ReplyParser, Rules, json};
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyDict};

use crate::error::{Result, after_panic, invalid};
use crate::jobs::Jobs;
use crate::options::{Generating, Loading, to_json};
use crate::rows::floats;

/// The tokens of a step, where each one's logits or hidden state is wanted.
const OUTPUTS_IN_A_STEP: usize = 128;

#[pyclass(frozen)]
pub struct Model {
    model: kvern::Model,
    device: Device,
    options: SessionOptions,
    tokenizer: Tokenizer,
    format: ChatFormat,
    sampling: SamplerOptions,
    pooling: Pooling,
    /// The most tokens of one request.
    #[pyo3(get)]
    context: usize,
    /// It is locked only without the GIL, as is the next.
    jobs: Mutex<Jobs>,
    /// For logits, once they have been asked for. It shares the engine's weights.
    scorer: Mutex<Option<Session>>,
}

fn lock<T>(mutex: &Mutex<T>) -> Result<MutexGuard<'_, T>> {
    mutex.lock().map_err(|_| after_panic())
}

#[pymethods]
impl Model {
    #[new]
    fn new(py: Python<'_>, path: PathBuf, options: &Bound<'_, PyDict>) -> Result<Self> {
        let loading = Loading::read(options)?;
        crate::interruptibly(py, move || Self::load(path, loading))
    }

    #[getter]
    fn device(&self) -> &str {
        &self.device.info().name
    }

    #[getter]
    fn vocab_size(&self) -> usize {
        self.model.vocab_size
    }

    fn tokenize(&self, py: Python<'_>, text: &str, special: bool) -> Vec<u32> {
        let options = EncodeOptions::default().add_special(special).parse_special(special);
        py.detach(|| self.tokenizer.encode(text, options))
    }

    fn detokenize(&self, tokens: Vec<u32>) -> Result<String> {
        let size = self.tokenizer.vocab_size();
        match tokens.iter().find(|&&token| token as usize >= size) {
            Some(token) => Err(invalid(format!("there is no token {token} among the {size}"))),
            None => Ok(self.tokenizer.decode(&tokens)),
        }
    }

    fn start_completion(
        &self,
        py: Python<'_>,
        prompt: Vec<u32>,
        options: &Bound<'_, PyDict>,
    ) -> Result<u64> {
        let options = Generating::read(options, self.sampling.clone())?;
        if !options.chat.tools.is_empty() {
            return Err(invalid("tools need a list of messages for the prompt"));
        }
        py.detach(|| {
            let rules = options.chat.grammar.as_ref().map(Rules::whole_text).transpose()?;
            self.start(Request::new(prompt), options, rules, None)
        })
    }

    fn start_chat(
        &self,
        py: Python<'_>,
        messages: &Bound<'_, PyAny>,
        options: &Bound<'_, PyDict>,
    ) -> Result<u64> {
        let mut options = Generating::read(options, self.sampling.clone())?;
        options.chat.messages = json::to_messages(&to_json(messages)?).map_err(invalid)?;
        py.detach(|| {
            let prompt = self.format.prompt(&options.chat)?;
            let mut request = Request::new(prompt.tokens(usize::MAX).map_err(invalid)?);
            request.is_reply = prompt.starts_a_text();
            self.start(request, options, prompt.rules()?, Some(prompt.parser()))
        })
    }

    fn start_embedding(&self, py: Python<'_>, prompt: Vec<u32>) -> Result<u64> {
        if matches!(self.pooling, Pooling::None | Pooling::Rank) {
            return Err(invalid(
                "the model has no vector for a whole text: load it with a pooling",
            ));
        }
        let mut request = Request::new(prompt);
        request.pooling = Some(self.pooling);
        py.detach(|| lock(&self.jobs)?.submit(request, None))
    }

    fn advance(&self, py: Python<'_>, job: u64) -> Result<(String, bool)> {
        py.detach(|| lock(&self.jobs)?.advance(job))
    }

    /// The reply as JSON, and the embedding.
    fn close<'py>(&self, py: Python<'py>, job: u64) -> Result<(String, Bound<'py, PyByteArray>)> {
        let (report, embedding) = py.detach(|| lock(&self.jobs)?.close(job))?;
        Ok((report.to_string(), floats(py, &embedding)))
    }

    /// `[last, vocab_size]` of f32, for the last tokens.
    fn logits<'py>(
        &self,
        py: Python<'py>,
        tokens: Vec<u32>,
        last: usize,
    ) -> Result<Bound<'py, PyByteArray>> {
        self.options.check_length(&self.model, tokens.len())?;
        let sequence = self.with_scorer(py, |session| Ok(session.add_sequence()?))?;
        let logits = self.score(py, sequence, &tokens, last);
        self.with_scorer(py, |session| Ok(session.remove_sequence(sequence)?))?;
        Ok(floats(py, &logits?))
    }
}

impl Model {
    fn load(path: PathBuf, loading: Loading) -> Result<Self> {
        let files = ModelFiles::open(path)?;
        let (model, tokenizer) = (files.model()?, files.tokenizer()?);
        let format = match &loading.chat_template {
            Some(template) => ChatFormat::with_template(&files, &tokenizer, template)?,
            None => ChatFormat::of(&files, &tokenizer)?,
        };
        let pooling = match loading.pooling {
            Some(pooling) => pooling,
            None => files.pooling()?.unwrap_or(Pooling::Last),
        };
        let mut options = loading.session;
        if matches!(pooling, Pooling::Mean | Pooling::First) {
            options.step_outputs = OUTPUTS_IN_A_STEP;
        }
        let sampling = SamplerOptions::recommended(&files)?;
        let device = Device::open(&loading.device, loading.threads)?;
        let engine = Engine::new(&model, tokenizer.clone(), &device, &options, &loading.engine)?;
        Ok(Self {
            context: engine.session().context(),
            jobs: Mutex::new(Jobs::new(engine)),
            scorer: Mutex::default(),
            model,
            device,
            options,
            tokenizer,
            format,
            sampling,
            pooling,
        })
    }

    fn start(
        &self,
        mut request: Request,
        options: Generating,
        rules: Option<Rules>,
        parser: Option<ReplyParser>,
    ) -> Result<u64> {
        request.sampler = options.sampler;
        request.max_tokens = options.max_tokens;
        request.stop = options.stop;
        if let Some(rules) = rules {
            request.constraint = Some(Box::new(self.format.compiler().compile(&rules)?));
        }
        lock(&self.jobs)?.submit(request, parser)
    }

    fn with_scorer<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut Session) -> Result<T> + Send,
    ) -> Result<T> {
        py.detach(|| match &mut *lock(&self.scorer)? {
            Some(session) => work(session),
            absent => {
                let mut options = self.options.clone();
                options.step_outputs = OUTPUTS_IN_A_STEP;
                work(absent.insert(Session::new(&self.model, &self.device, &options)?))
            }
        })
    }

    fn score(
        &self,
        py: Python<'_>,
        sequence: SequenceId,
        tokens: &[u32],
        last: usize,
    ) -> Result<Vec<f32>> {
        let (mut logits, mut remaining) = (Vec::new(), tokens.len());
        for chunk in tokens.chunks(OUTPUTS_IN_A_STEP) {
            py.check_signals()?;
            remaining -= chunk.len();
            let outputs = last.saturating_sub(remaining).min(chunk.len());
            self.with_scorer(py, |session| {
                session.step(&[Input::new(sequence, chunk, outputs)])?;
                session.logits().for_each(|row| logits.extend_from_slice(row));
                Ok(())
            })?;
        }
        Ok(logits)
    }
}
