//! Scripts that read many files, or move much through their streams.

use std::ffi::OsStr;
use std::process::Command;

use crate::report::{Target, compare, limit};
use crate::rig::Rig;
use crate::{Result, peers};

const READ: &str = "import os\nprint('read', sum(len(open(f'{at}/{name}').read()) > 0 for at, _, names in os.walk('.') for name in names if name.endswith('.txt')))\n";

/// `"$@"` in `code` stands for the command.
fn piped(rig: &Rig, code: &str, inner: Command) -> Command {
    let mut shell = rig.command("bash", inner.get_current_dir().unwrap_or("/".as_ref()));
    shell.args(["-eo", "pipefail", "-c", code, "-"]).arg(inner.get_program()).args(inner.get_args());
    shell
}

pub fn measure(rig: &Rig) -> Result {
    let (many, script) = (rig.workspace("many", 20_000)?, rig.skill("read", "read.py", READ)?);
    let empty = rig.workspace("empty", 0)?;
    for backend in &rig.backends {
        let (name, target) =
            (peers::name_alike(backend), if backend == "gvisor" { Target::Faster(1.5) } else { Target::None });
        let peer = |cwd, argv: &[&OsStr]| peers::alike(rig, backend, cwd, argv);
        let [ours, theirs] = rig.race(5, "read 20000", |_| {
            Ok([
                rig.blitz(&many, &["run", "read", "--sandbox", backend]),
                peer(&many, &[rig.python.as_ref(), script.as_ref()])?,
            ])
        })?;
        compare(&format!("{backend}: read 20,000 files"), &ours, name, &theirs, target);

        for (stream, around, inside) in [
            ("stdout", r#""$@" | wc -c"#, "dd if=/dev/zero bs=1M count=1K status=none"),
            ("stdin", r#"dd if=/dev/zero bs=1M count=1K status=none | "$@""#, "wc -c"),
        ] {
            let words = Vec::from_iter(inside.split(' '));
            let [ours, theirs] = rig.race(5, "1073741824", |_| {
                let ours = rig.blitz(&empty, &[&["exec", "--sandbox", backend, "--"], &words[..]].concat());
                Ok([ours, peer(&empty, &Vec::from_iter(words.iter().map(OsStr::new)))?]
                    .map(|inner| piped(rig, around, inner)))
            })?;
            compare(&format!("{backend}: 1 GB through {stream}"), &ours, name, &theirs, Target::Faster(0.5));
        }
    }
    limit("the daemon's peak over all this", rig.daemon_memory("VmHWM")?, "MB", 100.0);
    Ok(())
}
