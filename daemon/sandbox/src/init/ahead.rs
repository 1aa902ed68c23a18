//! Starting the interpreter before its script is known, and having it preload modules.
//!
//! `guest/preload.py` exits at the first statement that would load an unlisted module. Another interpreter then
//! executes only the statements before that one.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::Path;

use blitz_bundles::gvisor::SCRIPT_ROOT;

use super::child::Child;
use super::image;
use super::supervisor::Supervisor;
use crate::failure::{Result, Step};
use crate::messages::{Command, Imaging, Prepared};

const MAX_SOURCE_LIST_BYTES: usize = 1 << 20;

/// Returns when it waits for instructions.
pub(super) fn start(
    supervisor: &mut Supervisor<'_>,
    streams: &[OwnedFd; 3],
    argv: Vec<OsString>,
    image: Option<(Imaging, File)>,
) -> Result<(Child, Prepared)> {
    let step = format!("start {}", argv.first().cloned().unwrap_or_default().display());
    let mut command =
        Command { argv, cwd: "/".into(), umask: 0o022, instructions: Some(Vec::new()), ..Command::default() };
    let root = Path::new(if supervisor.plan.backend.is_gvisor() { SCRIPT_ROOT } else { "/" });
    let no_image_reason = if supervisor.traces { "it is traced" } else { "an import loads an unlisted module" };
    let imaged = image.as_ref().map(|_| Err(no_image_reason.into()));
    let mut prepared = Prepared { imported: supervisor.plan.ahead, imaged, source_files: Vec::new() };
    let mut image = image.filter(|_| !supervisor.traces);
    loop {
        let restored = image.take_if(|(imaging, _)| *imaging == Imaging::Restore).map(|(_, file)| file);
        let started = Child::start(supervisor, streams, &command, restored.as_ref())?;
        let child = started.map_err(io::Error::from_raw_os_error).step(&step)?;
        let (pid, socket) =
            (child.pid.as_raw_pid(), child.instructions.as_ref().ok_or("it has no channel").step(&step)?);
        let requested_count = prepared.imported;
        if let Some(file) = restored {
            let restored = image::restore(pid, root, &file).and_then(|()| read_bytes(supervisor, socket, &mut [0]));
            return restored.step("restore an image").map(|()| (child, Prepared { imaged: Some(Ok(())), ..prepared }));
        }
        // An image of a second try would have another process id than a first one gets.
        let captured = image.take();
        if requested_count > 0 {
            let mode = if captured.is_some() { b"i" } else { b"g" };
            { socket }.write_all(mode).step(&step)?;
            prepared.imported =
                (0..requested_count).map_while(|_| read_bytes(supervisor, socket, &mut [0]).ok()).count();
            if prepared.imported < requested_count {
                command.argv.truncate(command.argv.len() - (requested_count - prepared.imported));
                child.dismiss();
                continue;
            }
            prepared.source_files = read_source_files(supervisor, socket).step(&step)?;
        }
        match captured {
            Some((_, file)) => {
                prepared.imaged = Some(image::capture(pid, socket, root, &file).map_err(|error| error.to_string()))
            }
            None => read_bytes(supervisor, socket, &mut [0]).step(&step)?,
        }
        return Ok((child, prepared));
    }
}

/// Fills `buffer`. A traced interpreter makes progress only while the supervisor serves it.
fn read_bytes(supervisor: &mut Supervisor<'_>, mut socket: &UnixStream, mut buffer: &mut [u8]) -> io::Result<()> {
    while !buffer.is_empty() {
        supervisor.serve_until(socket.as_fd())?;
        match socket.read(buffer) {
            Ok(length @ 1..) => buffer = &mut buffer[length..],
            _ => return Err(io::Error::other("the interpreter exited before it was ready")),
        }
    }
    Ok(())
}

fn read_source_files(supervisor: &mut Supervisor<'_>, socket: &UnixStream) -> io::Result<Vec<OsString>> {
    let mut header = [0; 4];
    read_bytes(supervisor, socket, &mut header)?;
    let length = u32::from_le_bytes(header) as usize;
    if length > MAX_SOURCE_LIST_BYTES {
        return Err(io::Error::other(format!("the list of loaded files exceeds {MAX_SOURCE_LIST_BYTES} bytes")));
    }
    let mut paths = vec![0; length];
    read_bytes(supervisor, socket, &mut paths)?;
    Ok(paths.split(|byte| *byte == 0).map(|path| OsStr::from_bytes(path).into()).collect())
}
