//! Assertions and small steps that need no world.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Output};
use std::time::{Duration, Instant};

use serde_json::Value;

#[track_caller]
pub fn succeeded(output: Output) -> String {
    assert!(output.status.success(), "{}: {}{}", output.status, lossy(&output.stdout), lossy(&output.stderr));
    lossy(&output.stdout)
}

#[track_caller]
pub fn parse(output: Output) -> Value {
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("not JSON: {output:?}"))
}

#[track_caller]
pub fn assert_refused(result: &Value, code: &str, needle: &str) {
    expect!(result, "error/code": code);
    assert!(!text(&result["error"]["hint"]).is_empty(), "no hint: {result}");
    assert_has(&format!("{} {}", text(&result["error"]["message"]), text(&result["error"]["hint"])), needle);
}

#[track_caller]
pub fn assert_has(text: &str, needle: &str) {
    assert!(text.contains(needle), "{needle:?} is not in:\n{text}");
}

#[track_caller]
pub fn assert_lacks(text: &str, needle: &str) {
    assert!(!text.contains(needle), "{needle:?} is in:\n{text}");
}

#[track_caller]
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("not text: {value}"))
}

/// One field of each item of a list.
#[track_caller]
pub fn column<'a>(list: &'a Value, field: &str) -> Vec<&'a str> {
    list.as_array().unwrap_or_else(|| panic!("not a list: {list}")).iter().map(|item| text(&item[field])).collect()
}

pub fn lossy(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

pub fn chmod(path: impl AsRef<Path>, mode: u32) {
    fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
}

pub fn kill(pid: u32, signal: rustix::process::Signal) {
    rustix::process::kill_process(rustix::process::Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

/// Gives a child its whole input, and waits for it.
pub fn feed(mut child: Child, input: &[u8]) -> Output {
    let mut stdin = child.stdin.take().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(move || stdin.write_all(input));
        child.wait_with_output().unwrap()
    })
}

/// Waits for a child's next line of output.
pub fn next_line(child: &mut Child) -> String {
    let bytes = std::io::Read::bytes(std::io::BufReader::with_capacity(1, child.stdout.as_mut().unwrap()));
    lossy(&bytes.map(Result::unwrap).take_while(|byte| *byte != b'\n').collect::<Vec<u8>>())
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(90);
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Each path beneath a folder with its mode, and its content or target.
pub fn tree(folder: &Path) -> BTreeMap<PathBuf, (u32, String)> {
    let (mut found, mut pending) = (BTreeMap::new(), vec![folder.to_path_buf()]);
    while let Some(next) = pending.pop() {
        for path in fs::read_dir(next).unwrap().map(|entry| entry.unwrap().path()) {
            let stat = path.symlink_metadata().unwrap();
            let content = match stat.file_type() {
                kind if kind.is_symlink() => path.read_link().unwrap().display().to_string(),
                kind if kind.is_file() => fs::read(&path).unwrap().escape_ascii().to_string(),
                _ => String::new(),
            };
            found.insert(path.strip_prefix(folder).unwrap().into(), (stat.permissions().mode(), content));
            pending.extend(stat.is_dir().then_some(path));
        }
    }
    found
}
