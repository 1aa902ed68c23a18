//! Putting placeholders back into the frames that a WebSocket server sends (RFC 6455, without extensions).

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

use super::Redactor;

const FIN_BIT: u8 = 0x80;
const RESERVED_BITS: u8 = 0x70;
const CONTROL_BIT: u8 = 0x08;
const MASK_BIT: u8 = 0x80;
const MAX_CONTROL_BYTES: usize = 125;
/// A longer frame is forwarded as several fragments.
const MAX_FRAGMENT_BYTES: u64 = 1 << 20;

/// Forwards frames from `server` to `client` until `server` ends. A secret may span the fragments of a message.
pub(super) async fn redact_frames(
    server: impl AsyncRead + Unpin,
    mut client: impl AsyncWrite + Unpin,
    redactor: &Redactor,
) -> io::Result<()> {
    let (mut server, mut pending) = (BufReader::new(server), Vec::new());
    while let Ok(mut flags) = server.read_u8().await {
        let mut remaining_bytes = match server.read_u8().await? {
            length if flags & RESERVED_BITS != 0 || length & MASK_BIT != 0 => {
                return Err(io::Error::other("the server sent a masked or compressed WebSocket frame"));
            }
            126 => server.read_u16().await?.into(),
            127 => server.read_u64().await?,
            length => length.into(),
        };
        loop {
            let mut payload = vec![0; remaining_bytes.min(MAX_FRAGMENT_BYTES) as usize];
            remaining_bytes -= server.read_exact(&mut payload).await? as u64;
            let fragment_flags = if remaining_bytes == 0 { flags } else { flags & !FIN_BIT };
            if flags & CONTROL_BIT == 0 {
                payload = redactor.redact_chunk(&mut pending, &payload, fragment_flags & FIN_BIT != 0);
            } else if payload.len() <= MAX_CONTROL_BYTES {
                payload = redactor.redact_all(&payload);
                payload.truncate(MAX_CONTROL_BYTES);
            } else {
                return Err(io::Error::other("the server sent a WebSocket control frame of more than 125 bytes"));
            }
            client.write_all(&encode_frame(fragment_flags, &payload)).await?;
            client.flush().await?;
            if remaining_bytes == 0 {
                break;
            }
            // Opcode 0 marks a continuation.
            flags &= FIN_BIT;
        }
    }
    client.shutdown().await
}

fn encode_frame(flags: u8, payload: &[u8]) -> Vec<u8> {
    match payload.len() {
        length @ ..126 => [&[flags, length as u8], payload].concat(),
        length @ ..0x1_0000 => [&[flags, 126], &(length as u16).to_be_bytes(), payload].concat(),
        length => [&[flags, 127][..], &(length as u64).to_be_bytes(), payload].concat(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn filter_frames(input: &[u8]) -> io::Result<Vec<u8>> {
        let (redactor, mut output) = (Redactor::new([(b"secret".into(), b"X".into())]), Vec::new());
        redact_frames(input, &mut output, &redactor).await.map(|()| output)
    }

    #[tokio::test]
    async fn secret_is_replaced_across_fragments_and_in_control_frames() {
        let output = filter_frames(b"\x01\x05a sec\x89\x06secret\x80\x04ret!").await.unwrap();
        assert_eq!(output, b"\x01\x02a \x89\x01X\x80\x02X!");
    }

    #[tokio::test]
    async fn long_frame_is_fragmented() {
        let prefix = vec![0; MAX_FRAGMENT_BYTES as usize - 3];
        let output = filter_frames(&encode_frame(0x82, &[&prefix[..], b"secret"].concat())).await.unwrap();
        assert!(output == [encode_frame(0x02, &prefix), b"\x80\x01X".into()].concat());
    }

    #[tokio::test]
    async fn masked_compressed_and_oversized_control_frames_are_refused() {
        for frame in [b"\x81\x81\0\0\0\0a".to_vec(), b"\xc1\x01a".to_vec(), encode_frame(0x89, &[0; 126])] {
            assert!(filter_frames(&frame).await.unwrap_err().to_string().contains("WebSocket"));
        }
    }
}
