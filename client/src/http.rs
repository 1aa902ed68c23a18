//! One HTTP/1.1 exchange on a connection of its own. With no runtime to start, a command is quick to begin.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;

use blitz_wire::frame::PROTOCOL;
use blitz_wire::seen::{NamesPaths, SEEN_HEADER, identity};
use blitz_wire::{HOME_HEADER, Home, VERSION, VERSION_HEADER};

const MAX_HEAD_BYTES: u64 = 64 << 10;

pub(crate) struct Request {
    path: String,
    /// With a body it is a POST, and otherwise a GET.
    body: Option<Vec<u8>>,
    /// What the paths in the body lead to here.
    seen: String,
    upgrade: bool,
}

pub(crate) fn get(path: impl Into<String>) -> Request {
    Request { path: path.into(), body: None, seen: String::new(), upgrade: false }
}

pub(crate) fn post(path: impl Into<String>, body: &(impl serde::Serialize + NamesPaths)) -> Request {
    let seen = Vec::from_iter(body.paths().iter().map(|path| identity(rustix::fs::stat(path)))).join(",");
    Request { body: Some(serde_json::to_vec(body).expect("every request is JSON data")), seen, ..get(path) }
}

/// The body of a route that takes none.
#[derive(serde::Serialize)]
pub(crate) struct Nothing {}

impl NamesPaths for Nothing {}

pub(crate) const NOTHING: &Nothing = &Nothing {};

impl Request {
    pub fn upgrading(self) -> Self {
        Self { upgrade: true, ..self }
    }
}

pub(crate) struct Response {
    pub status: u16,
    pub body: io::Take<BufReader<UnixStream>>,
}

/// With `home`, only that home's daemon serves it.
pub(crate) fn exchange(mut socket: UnixStream, request: &Request, home: Option<&Home>) -> io::Result<Response> {
    let (method, body) = request.body.as_deref().map_or(("GET", &[][..]), |body| ("POST", body));
    let connection = if request.upgrade { format!("upgrade\r\nupgrade: {PROTOCOL}") } else { "close".into() };
    let home = home.map(|home| format!("{HOME_HEADER}: {}\r\n", encode(&home.0))).unwrap_or_default();
    let head = format!(
        "{method} {} HTTP/1.1\r\nhost: blitz\r\n{VERSION_HEADER}: {VERSION}\r\nconnection: {connection}\r\n\
         {home}{SEEN_HEADER}: {}\r\ncontent-type: application/json\r\ncontent-length: {}\r\n\r\n",
        request.path,
        request.seen,
        body.len()
    );
    // The daemon may refuse a request before it has read all of it, and its answer says more than the failed write.
    let sent = socket.write_all(&[head.as_bytes(), body].concat());

    let mut reader = BufReader::with_capacity(128 << 10, socket).take(MAX_HEAD_BYTES);
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        if reader.read_until(b'\n', &mut head)? == 0 {
            return sent.and(Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it closed the connection")));
        }
    }
    let mut headers = [httparse::EMPTY_HEADER; 32];
    let mut parsed = httparse::Response::new(&mut headers);
    parsed.parse(&head).map_err(io::Error::other)?;
    let length = parsed.headers.iter().find(|header| header.name.eq_ignore_ascii_case("content-length"));
    reader.set_limit(length.and_then(|header| str::from_utf8(header.value).ok()?.parse().ok()).unwrap_or(u64::MAX));
    Ok(Response { status: parsed.code.unwrap_or_default(), body: reader })
}

/// Text as one part of a path.
pub(crate) fn encode(text: impl AsRef<std::ffi::OsStr>) -> String {
    let text = text.as_ref().as_encoded_bytes();
    let encoded =
        |byte: u8| if byte.is_ascii_alphanumeric() { char::from(byte).into() } else { format!("%{byte:02X}") };
    if text.is_empty() { "-".into() } else { text.iter().copied().map(encoded).collect() }
}
