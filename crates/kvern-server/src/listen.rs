//! Accepts connections until told to stop, and then lets their requests finish.
//!
//! `axum::serve` would do this, but it cannot limit the time that headers take or their size.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use socket2::SockRef;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};
use tokio_io_timeout::TimeoutWriter;

/// How long a client may take to send its headers, or go without reading. It is above the minute
/// for which proxies keep an idle connection, so that they close theirs first.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(75);
const LINGER: Duration = Duration::from_secs(5);
/// About the most that a connection buffers in each direction, and so the limit on its headers.
const BUFFER_BYTES: usize = 64 << 10;
/// How many connections there may be besides one for each place in the queue. More wait.
const SPARE_CONNECTIONS: usize = 4096;
/// With the standard library's 128, some of a burst of clients would retry a second later.
const BACKLOG: i32 = 4096;

/// SIGINT and SIGTERM, or Ctrl-C on Windows.
pub struct Signals {
    #[cfg(unix)]
    unix: [tokio::signal::unix::Signal; 2],
    #[cfg(windows)]
    ctrl_c: tokio::signal::windows::CtrlC,
}

#[cfg(unix)]
impl Signals {
    pub fn new() -> io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        Ok(Self { unix: [signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?] })
    }

    pub async fn next(&mut self) {
        let [interrupt, terminate] = &mut self.unix;
        tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
    }
}

#[cfg(windows)]
impl Signals {
    pub fn new() -> io::Result<Self> {
        Ok(Self { ctrl_c: tokio::signal::windows::ctrl_c()? })
    }

    pub async fn next(&mut self) {
        self.ctrl_c.recv().await;
    }
}

/// The tasks that accept and serve connections. Each holds a receiver of `stop` until it ends.
pub struct Listener {
    stop: watch::Sender<bool>,
}

impl Listener {
    /// Must be called inside a runtime, and serves whenever that runs.
    pub fn spawn(
        socket: std::net::TcpListener,
        router: Router,
        max_queue: usize,
    ) -> io::Result<Self> {
        SockRef::from(&socket).listen(BACKLOG)?;
        socket.set_nonblocking(true)?;
        let socket = TcpListener::from_std(socket)?;
        let limit = max_queue.saturating_add(SPARE_CONNECTIONS).min(Semaphore::MAX_PERMITS);
        let (stop, stopped) = watch::channel(false);
        tokio::spawn(async move {
            let mut watcher = stopped.clone();
            tokio::select! {
                biased;
                _ = watcher.changed() => {}
                () = accept(socket, router, limit, stopped) => {}
            }
        });
        Ok(Self { stop })
    }

    /// Closes the port, and waits for the requests that have been taken.
    pub async fn shut_down(self) {
        self.stop.send_replace(true);
        self.stop.closed().await;
    }
}

async fn accept(socket: TcpListener, router: Router, limit: usize, stop: watch::Receiver<bool>) {
    let connections = Arc::new(Semaphore::new(limit));
    while let Ok(permit) = Arc::clone(&connections).acquire_owned().await {
        match socket.accept().await {
            Ok((stream, _)) => {
                let connection = serve(stream, router.clone(), stop.clone());
                tokio::spawn(async move {
                    connection.await;
                    drop(permit);
                });
            }
            // Most likely the process is out of file descriptors, until a connection closes.
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                sleep(Duration::from_millis(200)).await;
            }
        }
    }
}

/// hyper drops a request's future when its client hangs up, which is what cancels the work.
async fn serve(mut stream: TcpStream, router: Router, mut stop: watch::Receiver<bool>) {
    // Each token is a small packet that should leave at once. Serving works without this.
    let _ = stream.set_nodelay(true);
    {
        let mut socket = TimeoutWriter::new(&mut stream);
        socket.set_timeout(Some(CLIENT_TIMEOUT));
        let socket = TokioIo::new(Box::pin(socket));
        let mut builder = http1::Builder::new();
        builder.timer(TokioTimer::new()).header_read_timeout(CLIENT_TIMEOUT);
        builder.max_buf_size(BUFFER_BYTES);
        // As llama-server writes them, for the clients that mind.
        builder.title_case_headers(true);
        let mut connection =
            pin!(builder.serve_connection(socket, TowerToHyperService::new(router)));
        let outcome = tokio::select! {
            // A request that has arrived is read before the order to stop.
            biased;
            outcome = &mut connection => outcome,
            _ = stop.changed() => {
                connection.as_mut().graceful_shutdown();
                connection.await
            }
        };
        match outcome {
            Ok(()) => {}
            // hyper has answered it, and it never reached the router's log.
            Err(error) if error.is_parse() => {
                tracing::warn!("a request is not valid HTTP: {error}")
            }
            Err(error) => return tracing::debug!("a connection ended: {error}"),
        }
    }
    tokio::select! {
        _ = timeout(LINGER, drain(&stream)) => {}
        _ = stop.wait_for(|&stop| stop) => {}
    }
}

/// Closing with a refused body unread would reset the connection before the client read why.
async fn drain(stream: &TcpStream) {
    let mut discarded = vec![0; BUFFER_BYTES];
    while stream.readable().await.is_ok() {
        match stream.try_read(&mut discarded) {
            Ok(1..) => tokio::task::yield_now().await,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            _ => break,
        }
    }
}
