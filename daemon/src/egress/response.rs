//! Putting placeholders back into an HTTP response. A response that cannot be inspected is refused.

use std::io::{self, Write};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use flate2::Compression;
use flate2::write::{GzEncoder, MultiGzDecoder, ZlibDecoder, ZlibEncoder};
use hyper::body::{Body, Bytes, Frame, Incoming, SizeHint};
use hyper::ext::ReasonPhrase;
use hyper::header::{
    ACCEPT_ENCODING, ACCEPT_RANGES, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_RANGE, CONTENT_TYPE, HeaderName,
    HeaderValue, IF_RANGE, RANGE, SEC_WEBSOCKET_EXTENSIONS, TRANSFER_ENCODING, UPGRADE,
};
use hyper::{HeaderMap, Response, StatusCode};

use super::Redactor;

/// A body with a `Content-Length` up to this is buffered, so that it keeps that header.
const MAX_BUFFERED_BYTES: u64 = 256 << 10;
/// Compressed input per step. It expands about 1,000 times at most.
const COMPRESSED_STEP_BYTES: usize = 4 << 10;

/// Asks for a response that can be inspected. Byte ranges could return a secret in parts too short to match.
pub(super) fn restrict_request(headers: &mut HeaderMap) {
    if headers.contains_key(ACCEPT_ENCODING) {
        headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    }
    if list_tokens(headers, &RANGE).iter().any(|range| range.starts_with("bytes")) {
        headers.remove(RANGE);
        headers.remove(IF_RANGE);
    }
    headers.remove(SEC_WEBSOCKET_EXTENSIONS);
}

/// The lowercase, comma-separated elements of every header `name`.
fn list_tokens(headers: &HeaderMap, name: &HeaderName) -> Vec<String> {
    let tokens = headers.get_all(name).iter().flat_map(|value| value.as_bytes().split(|byte| *byte == b','));
    tokens.map(|token| String::from_utf8_lossy(token.trim_ascii()).to_lowercase()).collect()
}

fn make_refusal(cause: &str) -> io::Error {
    io::Error::other(format!("the response was refused, because {cause} cannot be checked for an echoed secret"))
}

pub(super) async fn redact_response(
    response: Response<Incoming>,
    redactor: Arc<Redactor>,
) -> io::Result<Response<ResponseBody>> {
    let (mut head, upstream) = response.into_parts();
    let get_tokens = |name| list_tokens(&head.headers, &name);
    if head.status == StatusCode::PARTIAL_CONTENT
        && get_tokens(CONTENT_RANGE).first().is_none_or(|range| range.starts_with("bytes"))
    {
        return Err(make_refusal("a byte range (status 206)"));
    }
    if head.status == StatusCode::SWITCHING_PROTOCOLS
        && (get_tokens(UPGRADE) != ["websocket"] || head.headers.contains_key(SEC_WEBSOCKET_EXTENSIONS))
    {
        return Err(make_refusal("an Upgrade other than WebSocket without extensions"));
    }
    if !matches!(&get_tokens(TRANSFER_ENCODING).concat()[..], "" | "chunked" | "identity") {
        return Err(make_refusal("a Transfer-Encoding other than chunked"));
    }
    let has_body = !upstream.is_end_stream();
    let codec = match &get_tokens(CONTENT_ENCODING).concat()[..] {
        _ if !has_body => None,
        "" | "identity" => None,
        "gzip" | "x-gzip" => {
            Some(Codec::Gzip(MultiGzDecoder::new(Vec::new()).into(), GzEncoder::new(Vec::new(), Compression::fast())))
        }
        "deflate" => {
            Some(Codec::Deflate(ZlibDecoder::new(Vec::new()), ZlibEncoder::new(Vec::new(), Compression::fast())))
        }
        _ => return Err(make_refusal("a Content-Encoding other than gzip or deflate")),
    };
    let is_small = upstream.size_hint().exact().is_some_and(|length| length <= MAX_BUFFERED_BYTES)
        && !get_tokens(CONTENT_TYPE).concat().starts_with("text/event-stream");

    if let Some(reason) = head.extensions.remove::<ReasonPhrase>() {
        head.extensions
            .insert(ReasonPhrase::try_from(redactor.redact_all(reason.as_bytes())).map_err(io::Error::other)?);
    }
    redact_headers(&mut head.headers, &redactor)?;
    if list_tokens(&head.headers, &ACCEPT_RANGES) == ["bytes"] {
        head.headers.remove(ACCEPT_RANGES);
    }
    if !has_body {
        return Ok(Response::from_parts(head, ResponseBody::Unchanged(upstream)));
    }
    head.headers.remove(CONTENT_LENGTH);
    let (input, output, pending, trailers) = Default::default();
    let mut body =
        Box::new(RedactedBody { upstream: Some(upstream), redactor, codec, input, output, pending, trailers });
    if is_small {
        let mut buffered = Vec::new();
        while body.upstream.is_some() && buffered.len() as u64 <= 2 * MAX_BUFFERED_BYTES {
            buffered.extend(std::future::poll_fn(|context| body.poll_chunk(context)).await?);
        }
        if body.upstream.is_none() {
            head.headers.insert(CONTENT_LENGTH, buffered.len().into());
        }
        body.output = buffered;
    }
    Ok(Response::from_parts(head, ResponseBody::Redacted(body)))
}

/// A header whose name contains a secret is removed. Names are parsed to lowercase, and sent in their original case.
fn redact_headers(headers: &mut HeaderMap, redactor: &Redactor) -> io::Result<()> {
    let names = headers.keys().filter(|name| redactor.matches_ignoring_case(name.as_ref()));
    for name in Vec::from_iter(names.cloned()) {
        headers.remove(name);
    }
    for value in headers.values_mut() {
        *value = HeaderValue::from_bytes(&redactor.redact_all(value.as_bytes())).map_err(io::Error::other)?;
    }
    Ok(())
}

/// A decoder and an encoder for one `Content-Encoding`, which the client receives unchanged.
enum Codec {
    Gzip(Box<MultiGzDecoder<Vec<u8>>>, GzEncoder<Vec<u8>>),
    Deflate(ZlibDecoder<Vec<u8>>, ZlibEncoder<Vec<u8>>),
}

/// Writes to one of flate2's writers, which share no trait, and takes all that it can output so far.
macro_rules! transcode {
    ($writer:expr, $bytes:expr, $is_last:expr) => {{
        $writer.write_all($bytes)?;
        if $is_last { $writer.try_finish() } else { $writer.flush() }?;
        Ok(std::mem::take($writer.get_mut()))
    }};
}

impl Codec {
    fn decode_chunk(&mut self, bytes: &[u8], is_last: bool) -> io::Result<Vec<u8>> {
        match self {
            Self::Gzip(decoder, _) => transcode!(decoder, bytes, is_last),
            Self::Deflate(decoder, _) => transcode!(decoder, bytes, is_last),
        }
    }

    fn encode_chunk(&mut self, bytes: &[u8], is_last: bool) -> io::Result<Vec<u8>> {
        match self {
            Self::Gzip(_, encoder) => transcode!(encoder, bytes, is_last),
            Self::Deflate(_, encoder) => transcode!(encoder, bytes, is_last),
        }
    }
}

pub(super) struct RedactedBody {
    /// `None` once it has ended.
    upstream: Option<Incoming>,
    redactor: Arc<Redactor>,
    codec: Option<Codec>,
    /// Received, and not yet decoded.
    input: Bytes,
    /// Redacted, and not yet sent.
    output: Vec<u8>,
    /// Decoded bytes that may be the start of a secret.
    pending: Vec<u8>,
    trailers: Option<HeaderMap>,
}

impl RedactedBody {
    /// Processes the next piece of the upstream body. The result may be empty.
    fn poll_chunk(&mut self, context: &mut Context<'_>) -> Poll<io::Result<Vec<u8>>> {
        if let Some(upstream) = self.upstream.as_mut().filter(|_| self.input.is_empty()) {
            let frame = ready!(Pin::new(upstream).poll_frame(context)).transpose().map_err(io::Error::other)?;
            match frame.map(Frame::into_data) {
                Some(Ok(bytes)) => self.input = bytes,
                Some(Err(frame)) => (self.upstream, self.trailers) = (None, frame.into_trailers().ok()),
                None => self.upstream = None,
            }
        }
        let is_last = self.upstream.is_none();
        let Some(codec) = &mut self.codec else {
            let input = std::mem::take(&mut self.input);
            return Poll::Ready(Ok(self.redactor.redact_chunk(&mut self.pending, &input, is_last)));
        };
        let input = self.input.split_to(self.input.len().min(COMPRESSED_STEP_BYTES));
        let redacted = self.redactor.redact_chunk(&mut self.pending, &codec.decode_chunk(&input, is_last)?, is_last);
        Poll::Ready(codec.encode_chunk(&redacted, is_last))
    }
}

pub(super) enum ResponseBody {
    Unchanged(Incoming),
    Redacted(Box<RedactedBody>),
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let body = match self.get_mut() {
            Self::Unchanged(body) => return Pin::new(body).poll_frame(context).map_err(io::Error::other),
            Self::Redacted(body) => body,
        };
        while body.output.is_empty() && body.upstream.is_some() {
            body.output = ready!(body.poll_chunk(context))?;
        }
        if !body.output.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut body.output).into()))));
        }
        Poll::Ready(
            body.trailers
                .take()
                .map(|mut trailers| redact_headers(&mut trailers, &body.redactor).map(|()| Frame::trailers(trailers))),
        )
    }

    fn is_end_stream(&self) -> bool {
        matches!(self, Self::Unchanged(body) if body.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Unchanged(body) => body.size_hint(),
            Self::Redacted(_) => SizeHint::default(),
        }
    }
}
