//! The system service, with two users whose accounts exist only in its own mount namespace. It needs root.

use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use crate::Result;
use crate::report::{Target, compare, limit};
use crate::rig::{Rig, Samples, output, timed};
use crate::warm::HELLO;

const USERS: [(u32, &str); 2] = [(61_301, "first"), (61_302, "second")];
const BUSY: &str = "print('hello', sum(range(10 ** 7)))\n";

pub fn measure(rig: &Rig) -> Result {
    if std::os::unix::fs::MetadataExt::uid(&rig.path("").metadata()?) != 0 {
        eprintln!("The service is not measured, for that needs root.");
        return Ok(());
    }
    std::fs::set_permissions(rig.path(""), std::fs::Permissions::from_mode(0o755))?;
    let runsc = std::env::var_os("RUNSC_PATH").unwrap_or("/usr/bin/runsc".into());
    std::fs::copy(env!("CARGO_BIN_EXE_blitz"), rig.path("blitz"))?;
    std::fs::copy(runsc, rig.path("runsc"))?;
    for (uid, name) in USERS {
        for (skill, code) in [("hello", HELLO), ("busy", BUSY)] {
            rig.write(
                format!("{name}/work/skills/{skill}/SKILL.md"),
                format!("---\nname: {skill}\ndescription: A\n---\n"),
            )?;
            rig.write(format!("{name}/work/skills/{skill}/scripts/main.py"), code)?;
        }
        chown(rig.path(name), Some(uid), Some(uid))?;
        output(rig.command("chown", &rig.path(name)).args(["-R", &format!("{uid}:{uid}"), "work"]))?;
    }
    let accounts = USERS.map(|(uid, name)| format!("{name}:x:{uid}:{uid}::{}:/bin/sh\n", rig.path(name).display()));
    let mut service = rig.command("unshare", &rig.path(""));
    service.args(["-m", "sh", "-ec", r#"mount --bind "$1" /etc/passwd; exec "$0" --system --socket "$PWD/socket""#]);
    service.arg(env!("CARGO_BIN_EXE_blitzd")).arg(rig.write("passwd", accounts.concat())?);
    let mut service = service.stderr(Stdio::null()).spawn()?;
    let began = Instant::now();
    while !rig.path("socket").exists() && began.elapsed() < Duration::from_secs(10) {
        std::thread::sleep(Duration::from_millis(10));
    }
    let measured = with_service(rig);
    output(rig.command("kill", &rig.path("")).arg(service.id().to_string()))?;
    service.wait()?;
    measured
}

/// Through the service, or else straight to the same daemon.
fn blitz(rig: &Rig, user: usize, through_service: bool, words: &[&str]) -> Command {
    let (uid, name) = USERS[user];
    let socket = if through_service { rig.path("socket") } else { rig.path(name).join(".blitz/daemon.sock") };
    let mut command = rig.command(rig.path("blitz"), &rig.path(name).join("work"));
    command.args(words).env("BLITZ_SOCKET", socket).env("RUNSC_PATH", rig.path("runsc")).env("HOME", rig.path(name));
    command.uid(uid).gid(uid);
    command
}

fn with_service(rig: &Rig) -> Result {
    let run = |user, through_service, skill| {
        blitz(rig, user, through_service, &["run", skill, "--sandbox", &rig.backends[0]])
    };
    let status = |user| {
        Result::Ok(serde_json::from_str::<blitz::DaemonStatus>(&output(&mut blitz(
            rig,
            user,
            true,
            &["daemon", "status", "--json"],
        ))?)?)
    };
    let sample = |mut command: Command, samples: &mut Samples| {
        crate::rig::settle(|| status(0).map(Some))?;
        timed(&mut command).map(|(time, _)| samples.times.push(time))
    };
    for user in [0, 1] {
        output(&mut blitz(rig, user, true, &["trust", "--yes"]))?;
        output(&mut run(user, true, "hello"))?;
    }
    let [mut through, mut direct, mut alone, mut beside]: [Samples; 4] = Default::default();
    for _ in 0..rig.rounds {
        sample(run(0, true, "hello"), &mut through)?;
        sample(run(0, false, "hello"), &mut direct)?;
    }
    compare("a warm run through the service", &through, "its daemon's own socket", &direct, Target::None);
    limit("what the service adds", through.median() - direct.median(), "ms", 1.0);

    (0..5).try_for_each(|_| sample(run(0, true, "busy"), &mut alone))?;
    // One by one they would never queue, since each is answered only as it starts.
    let flood = (0..200).map(|_| run(1, true, "busy").arg("--detach").stdout(Stdio::null()).spawn());
    flood.collect::<std::io::Result<Vec<_>>>()?.iter_mut().try_for_each(|client| client.wait().map(drop))?;
    while beside.times.len() < rig.rounds && status(1)?.active_runs > 100 {
        sample(run(0, true, "hello"), &mut beside)?;
    }
    if beside.times.is_empty() {
        return Err("the flood ended before the measuring began".into());
    }
    output(&mut blitz(rig, 1, true, &["daemon", "stop"]))?;
    compare(
        "a whole run, while another user has over 100 queued",
        &beside,
        "one of those, alone",
        &alone,
        Target::Within(1.0),
    );
    Ok(())
}
