//! Accepts connections and speaks HTTP on them, inside the memory that they may use.
//!
//! Only when memory or file descriptors run out is a connection closed, and then the one that has kept the server
//! waiting longest. If every one is busy, new ones wait in the kernel's backlog.

mod activity;
mod seats;

use std::sync::Arc;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::Request;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tower::ServiceExt;

pub(super) use self::activity::Activity;
use self::activity::Busy;
pub(super) use self::seats::Seats;
use self::seats::{SeatKind, Shortage};

/// Why a connection cannot be accepted for now. Windows' are `WSAEMFILE` and `WSAENOBUFS`.
const NO_DESCRIPTORS: &[i32] = if cfg!(windows) { &[10024] } else { &[libc::EMFILE, libc::ENFILE] };
const NO_MEMORY: &[i32] = if cfg!(windows) { &[10055] } else { &[libc::ENOMEM, libc::ENOBUFS] };
/// The most that a connection buffers each way, and so the longest head of a request.
const BUFFER_BYTES: usize = 32 << 10;

/// Serves until `stop` is ready, and then until the requests that have begun are over.
pub(super) async fn accept(listener: TcpListener, routes: Router, seats: Arc<Seats>, stop: impl Future<Output = ()>) {
    let (stopping, stopped) = watch::channel(false);
    let accepting = async {
        loop {
            match listener.accept().await {
                Ok((stream, _)) => {
                    let seat = seats.take(SeatKind::Socket).await;
                    let (routes, seats, stopped) = (routes.clone(), Arc::clone(&seats), stopped.clone());
                    tokio::spawn(async move {
                        let activity = seat.activity();
                        tokio::select! {
                            biased;
                            () = converse(stream, routes, &seats, activity, stopped) => {}
                            () = activity.dismissed() => {}
                        }
                    });
                }
                Err(error) if error.raw_os_error().is_some_and(|code| NO_DESCRIPTORS.contains(&code)) => {
                    seats.make_room(Shortage::Descriptors).await;
                }
                Err(error) if error.raw_os_error().is_some_and(|code| NO_MEMORY.contains(&code)) => {
                    seats.make_room(Shortage::Memory).await;
                }
                // The rest are faults of one connection, which has gone.
                Err(_) => tokio::task::yield_now().await,
            }
        }
    };
    tokio::select! { () = stop => {}, _ = accepting => {} }
    stopping.send_replace(true);
    drop((listener, stopped));
    stopping.closed().await;
}

async fn converse(
    stream: TcpStream,
    routes: Router,
    seats: &Arc<Seats>,
    activity: &Activity,
    mut stopped: watch::Receiver<bool>,
) {
    // A connection gets its buffers only once it has something to say.
    tokio::select! {
        biased;
        _ = stream.readable() => {}
        _ = stopped.changed() => return,
    }
    let _buffers = activity.busy_with(seats.take(SeatKind::Buffers)).await;
    tune(&stream);
    let answer = |mut request: Request<Incoming>| {
        request.extensions_mut().insert(activity.clone());
        let (busy, response) = (Arc::new(activity.busy()), routes.clone().oneshot(request.map(Body::new)));
        async {
            let hold = move |data| Bytes::from_owner(Unsent { data, _busy: Arc::clone(&busy) });
            response.await.map(|response| response.map(|body| body.map_frame(move |frame| frame.map_data(&hold))))
        }
    };
    let connection =
        http1::Builder::new().max_buf_size(BUFFER_BYTES).serve_connection(TokioIo::new(stream), service_fn(answer));
    let mut connection = Box::pin(connection);
    tokio::select! {
        biased;
        _ = &mut connection => return,
        _ = stopped.changed() => connection.as_mut().graceful_shutdown(),
    }
    _ = connection.await;
}

/// Keeps its connection busy until it has been written.
struct Unsent {
    data: Bytes,
    _busy: Arc<Busy>,
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

fn tune(stream: &TcpStream) {
    // Without this, a token can wait for the acknowledgement of the one before it.
    _ = stream.set_nodelay(true);
    #[cfg(target_os = "linux")]
    {
        let socket = socket2::SockRef::from(stream);
        // A client that has stopped reading must not keep its place and its memory for ever.
        _ = socket.set_tcp_user_timeout(Some(std::time::Duration::from_secs(60)));
        // The kernel would take megabytes that such a client has yet to read, and charge them to the cgroup.
        _ = socket.set_tcp_notsent_lowat(BUFFER_BYTES as u32);
    }
}
