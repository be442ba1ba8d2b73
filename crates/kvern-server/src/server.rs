//! A server's life: loading, warming up, serving and stopping.

use std::io;
use std::net::TcpListener;
use std::sync::{Arc, OnceLock, mpsc};
use std::thread::{self, JoinHandle};

use kvern::{Engine, Model, ModelFiles, Tokenizer};
use tokio::runtime::{self, Runtime};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;

use crate::app::{App, Frontend, ServedModel};
use crate::listen::{Listener, Signals};
use crate::options::ServerOptions;
use crate::routes;
use crate::worker::{self, Command, Deliveries, SharedStatus, Worker};

/// For parsing, templates, tokenizing and writing large responses.
const BLOCKING_THREADS: usize = 8;
/// The engine's thread runs llguidance, which recurses.
const ENGINE_STACK_BYTES: usize = 16 << 20;

/// A server that is ready to [run](Self::run).
pub struct Server {
    listener: Listener,
    signals: Signals,
    runtime: Runtime,
    commands: mpsc::Sender<Command>,
    engine_thread: JoinHandle<()>,
    stage: Stage,
    /// Closes when the engine's thread ends.
    engine_ended: oneshot::Receiver<()>,
}

enum Stage {
    Loading(oneshot::Receiver<kvern::Result<()>>),
    Ready,
    /// Loading failed, or a signal came first.
    Abandoned,
}

impl Server {
    /// Takes over the process's SIGINT and SIGTERM, and returns once the engine has warmed up.
    /// `model` and `tokenizer` are the engine's, and come from `files`.
    pub fn new(
        listener: TcpListener,
        engine: Engine,
        files: &ModelFiles,
        model: &Model,
        tokenizer: Tokenizer,
        options: ServerOptions,
    ) -> io::Result<Self> {
        let mut server = Self::loading(listener, || Ok(engine), files, model, tokenizer, options)?;
        // The runtime does not run here, so an early client waits and gets no 503.
        if let Stage::Loading(loaded) = std::mem::replace(&mut server.stage, Stage::Ready) {
            let wait = || loaded.blocking_recv();
            // tokio refuses to block a thread of another runtime, which the caller's may be.
            let outcome =
                thread::scope(|scope| scope.spawn(wait).join()).map_err(|_| panicked())?;
            outcome.map_err(|_| panicked())?.map_err(io::Error::other)?;
        }
        Ok(server)
    }

    /// As [`Self::new`], but returns at once. The engine's thread calls `load` and then warms up.
    /// Until that is done, `/health` and the routes that need the model answer 503.
    pub fn loading(
        listener: TcpListener,
        load: impl FnOnce() -> kvern::Result<Engine> + Send + 'static,
        files: &ModelFiles,
        model: &Model,
        tokenizer: Tokenizer,
        options: ServerOptions,
    ) -> io::Result<Self> {
        let runtime = runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(BLOCKING_THREADS)
            .build()?;
        let model =
            ServedModel::new(files, model, tokenizer, &options).map_err(io::Error::other)?;
        let is_loopback = listener.local_addr()?.ip().to_canonical().is_loopback();
        let max_queue = options.max_queue;
        let frontend = Arc::new(Frontend { options, is_loopback, app: OnceLock::new() });
        let (signals, listener) = {
            let _inside = runtime.enter();
            let router = routes::router(Arc::clone(&frontend));
            (Signals::new()?, Listener::spawn(listener, router, max_queue)?)
        };

        let (steps, undelivered) = unbounded_channel();
        runtime.spawn(worker::deliver(undelivered));
        let (commands, inbox) = mpsc::channel();
        let (report_loaded, loaded) = oneshot::channel();
        let (engine_alive, engine_ended) = oneshot::channel();
        let sender = commands.clone();
        let work = move || {
            let _engine_alive = engine_alive;
            match start(load, model, frontend, sender, steps) {
                Ok(worker) => {
                    let _ = report_loaded.send(Ok(()));
                    worker.run(&inbox);
                }
                Err(error) => drop(report_loaded.send(Err(error))),
            }
        };
        let thread = thread::Builder::new().name("engine".into()).stack_size(ENGINE_STACK_BYTES);
        let engine_thread = thread.spawn(work)?;
        let stage = Stage::Loading(loaded);
        Ok(Self { listener, signals, runtime, commands, engine_thread, stage, engine_ended })
    }

    /// Answers clients with 503 until the engine is ready, and then returns `true`.
    ///
    /// It returns `false` at once on SIGINT or SIGTERM. Loading cannot be interrupted, so its
    /// thread then goes on by itself. An error of the engine's holds a [`kvern::Error`].
    pub fn wait_until_ready(&mut self) -> io::Result<bool> {
        self.stage = match std::mem::replace(&mut self.stage, Stage::Abandoned) {
            Stage::Loading(loaded) => self.runtime.block_on(async {
                tokio::select! {
                    outcome = loaded => {
                        outcome.map_err(|_| panicked())?.map_err(io::Error::other)?;
                        io::Result::Ok(Stage::Ready)
                    }
                    () = self.signals.next() => Ok(Stage::Abandoned),
                }
            })?,
            settled => settled,
        };
        Ok(matches!(self.stage, Stage::Ready))
    }

    /// Serves until SIGINT or SIGTERM, and returns once the requests that it has taken are
    /// answered. A second signal ends them with an error.
    pub fn run(mut self) -> io::Result<()> {
        if !self.wait_until_ready()? {
            return Ok(());
        }
        let Self { listener, mut signals, runtime, commands, engine_thread, engine_ended, .. } =
            self;
        let outcome = runtime.block_on(async {
            tokio::select! {
                () = signals.next() => {}
                _ = engine_ended => {}
            }
            tokio::select! {
                () = listener.shut_down() => Ok(()),
                () = signals.next() => {
                    Err(io::Error::other("a second signal cut the running requests short"))
                }
            }
        });
        // A thread that is still parsing a request has no client left, so nothing waits for it.
        runtime.shutdown_background();
        let _ = commands.send(Command::Stop { flushes: outcome.is_ok() });
        engine_thread.join().map_err(|_| panicked())?;
        outcome
    }
}

/// Loads and warms up the engine, and then opens the routes that need it.
fn start(
    load: impl FnOnce() -> kvern::Result<Engine>,
    model: ServedModel,
    frontend: Arc<Frontend>,
    commands: mpsc::Sender<Command>,
    steps: UnboundedSender<Deliveries>,
) -> kvern::Result<Worker> {
    let mut engine = load()?;
    if frontend.options.warm_up {
        engine.warm_up()?;
        model.compilers.warm_up();
    }
    let status = SharedStatus::default();
    let app = App::new(frontend.options.clone(), model, &engine, commands, status.clone());
    let worker = Worker::new(engine, status, steps);
    frontend.app.get_or_init(|| Arc::new(app));
    Ok(worker)
}

fn panicked() -> io::Error {
    io::Error::other("the engine panicked")
}
