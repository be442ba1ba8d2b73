//! Accepts connections until told to stop, and then lets their requests finish.

use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::{Sleep, sleep, timeout};

/// How long a client may take to send its headers, or go without reading. It is above the minute
/// for which proxies keep an idle connection, so that they close theirs first.
const PATIENCE: Duration = Duration::from_secs(75);
const LINGER: Duration = Duration::from_secs(5);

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

    async fn next(&mut self) {
        let [interrupt, terminate] = &mut self.unix;
        tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
    }
}

#[cfg(windows)]
impl Signals {
    pub fn new() -> io::Result<Self> {
        Ok(Self { ctrl_c: tokio::signal::windows::ctrl_c()? })
    }

    async fn next(&mut self) {
        self.ctrl_c.recv().await;
    }
}

/// Serves until a signal comes or `failure` resolves.
pub async fn serve(
    listener: TcpListener,
    router: Router,
    mut signals: Signals,
    failure: impl Future<Output = ()>,
) -> io::Result<()> {
    let (stop, mut failure) = (watch::Sender::new(false), pin!(failure));
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            () = signals.next() => break,
            () = &mut failure => break,
        };
        match accepted {
            Ok((stream, _)) => drop(tokio::spawn(talk(stream, router.clone(), stop.subscribe()))),
            // Most likely the process is out of file descriptors, until a connection closes.
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                sleep(Duration::from_millis(200)).await;
            }
        }
    }
    drop(listener);
    stop.send_replace(true);
    tokio::select! {
        () = stop.closed() => Ok(()),
        () = signals.next() => Err(io::Error::other("a second signal cut the running requests short")),
    }
}

/// hyper drops a request's future when its client hangs up, which is what cancels the work.
async fn talk(mut stream: TcpStream, router: Router, mut stop: watch::Receiver<bool>) {
    // Each token is a small packet that should leave at once. Serving works without it.
    let _ = stream.set_nodelay(true);
    {
        let socket = TokioIo::new(Impatient { stream: &mut stream, stall: None });
        let mut builder = http1::Builder::new();
        builder.timer(TokioTimer::new()).header_read_timeout(PATIENCE);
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
        if let Err(error) = outcome {
            return tracing::debug!("a connection ended: {error}");
        }
    }
    tokio::select! {
        _ = timeout(LINGER, drain(&stream)) => {}
        _ = stop.wait_for(|&stop| stop) => {}
    }
}

/// Closing with a refused body unread would reset the connection before the client read why.
async fn drain(stream: &TcpStream) {
    let mut scrap = vec![0; 1 << 16];
    while stream.readable().await.is_ok() {
        match stream.try_read(&mut scrap) {
            Ok(1..) => tokio::task::yield_now().await,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            _ => break,
        }
    }
}

/// A socket that gives up on a client that has stopped reading, and so frees its place.
struct Impatient<'a> {
    stream: &'a mut TcpStream,
    stall: Option<Pin<Box<Sleep>>>,
}

impl AsyncRead for Impatient<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Impatient<'_> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut *self.stream).poll_write(context, bytes);
        if written.is_ready() {
            self.stall = None;
            return written;
        }
        ready!(self.stall.get_or_insert_with(|| Box::pin(sleep(PATIENCE))).as_mut().poll(context));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream).poll_shutdown(context)
    }
}
