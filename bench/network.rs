//! Connections through the allow-list, beside the same client given the host's network, to a server of our own.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::process::{Command, Stdio};

use crate::report::{Target, compare, limit};
use crate::rig::{Rig, Samples, output};
use crate::{Result, peers};

/// Prints the milliseconds for one gigabyte, and those for each of many short connections.
const CLIENT: &str = r#"
import socket, sys, time
buffer = bytearray(1 << 18)
def fetch(size):
    with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as stream:
        stream.sendall(size.to_bytes(8, "big"))
        while count := stream.recv_into(buffer):
            size -= count
    assert size == 0
for size, times in (1 << 30, 1), (100, 200):
    began = time.perf_counter()
    for _ in range(times):
        fetch(size)
    print((time.perf_counter() - began) * 1e3 / times)
"#;

/// Prints the milliseconds for each of many requests, on a connection each.
const REQUESTS: &str = r#"
import http.client, os, ssl, sys, time
context, began = ssl.create_default_context(), time.perf_counter()
for _ in range(100):
    connection = http.client.HTTPSConnection(sys.argv[1], context=context)
    connection.request("GET", "/a", headers={"Authorization": "Bearer " + os.environ["TOKEN"]})
    assert connection.getresponse().read() == b"answer"
print((time.perf_counter() - began) * 10)
"#;

fn serve(listener: TcpListener) -> std::io::Result<()> {
    let block = vec![0; 1 << 20];
    for stream in listener.incoming() {
        let (mut stream, mut size) = (stream?, [0; 8]);
        stream.read_exact(&mut size)?;
        let size = u64::from_be_bytes(size) as usize;
        (0..size).step_by(block.len()).try_for_each(|sent| stream.write_all(&block[..block.len().min(size - sent)]))?;
    }
    Ok(())
}

pub fn measure(rig: &Rig) -> Result {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let port = listener.local_addr()?.port().to_string();
    std::thread::spawn(|| serve(listener));
    let (workspace, script) = (rig.workspace("workspace", 0)?, rig.skill("client", "client.py", CLIENT)?);
    rig.write("home/config.toml", format!("[skills.grants.client]\nhosts = ['127.0.0.1:{port}']"))?;
    let argv: [&OsStr; 3] = [rig.python.as_ref(), script.as_ref(), port.as_ref()];
    for backend in &rig.backends {
        let mut samples: [[Samples; 2]; 2] = Default::default();
        for _ in 0..5 {
            let direct: Command = match backend.as_str() {
                "gvisor" => peers::runsc(rig, &workspace, &argv, "host")?,
                _ => peers::bwrap(rig, &workspace, &argv, &["--share-net"]),
            };
            let ours = rig.blitz(&workspace, &["run", "client", "--sandbox", backend, "--", &port]);
            for (pair, mut command) in samples.iter_mut().zip([ours, direct]) {
                rig.settle()?;
                for (samples, line) in pair.iter_mut().zip(output(&mut command)?.lines()) {
                    samples.times.push(line.parse()?);
                }
            }
        }
        let [[bulk, each], [direct_bulk, direct_each]] = samples;
        let peer = if backend == "gvisor" { "`runsc --network=host`" } else { "`bwrap --share-net`" };
        compare(&format!("{backend}: receive 1 GB"), &bulk, peer, &direct_bulk, Target::Within(2.0));
        limit(&format!("{backend}: added to each connection"), each.median() - direct_each.median(), "ms", 2.0);
    }
    with_a_secret(rig)
}

fn with_a_secret(rig: &Rig) -> Result {
    let (served, key) =
        (rig.workspace("served", 0)?, "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes");
    let certify = format!(
        "cd ..; {key} -subj /CN=ca -addext keyUsage=keyCertSign -keyout ca.key -out ca.crt; \
         {key} -subj /CN=localhost -keyout tls.key -out tls.crt -CA ca.crt -CAkey ca.key \
         -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE"
    );
    output(rig.command("sh", &served).args(["-ec", &certify]))?;
    rig.write("served/a", "answer")?;
    let mut server = rig.command(&rig.python, &served);
    server.args(["-c", include_str!("../tests/fixtures/server.py"), "--tls", "../tls", "--token", "value"]);
    let mut server = server.stdout(Stdio::piped()).spawn()?;
    let mut port = String::new();
    BufReader::new(server.stdout.take().ok_or("no stdout")?).read_line(&mut port)?;
    let measure = || {
        let host = format!("localhost:{}", port.trim_end());
        let script = rig.skill("api", "api.py", REQUESTS)?;
        rig.write("home/config.toml", format!("[skills.grants.api]\nsecrets = {{ TOKEN = ['{host}'] }}"))?;
        let mut samples: [Samples; 2] = Default::default();
        for _ in 0..5 {
            let ours = rig.blitz(&served, &["run", "api", "--sandbox", "bubblewrap", "--", &host]);
            let direct =
                peers::bwrap(rig, &served, &[rig.python.as_ref(), script.as_ref(), host.as_ref()], &["--share-net"]);
            for (samples, mut command) in samples.iter_mut().zip([ours, direct]) {
                rig.settle()?;
                command.env("TOKEN", "value").env("SSL_CERT_FILE", rig.path("ca.crt"));
                samples.times.push(output(&mut command)?.trim().parse()?);
            }
        }
        let work = "bubblewrap: an HTTPS request with a secret put in";
        compare(work, &samples[0], "`bwrap --share-net`, with the value", &samples[1], Target::None);
        Ok(())
    };
    let outcome = measure();
    server.kill().and_then(|()| server.wait())?;
    outcome
}
