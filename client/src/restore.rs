//! Restoring a backup. `blitzd` does that as a process of its own, since no daemon starts on a damaged database.

use blitz_wire::{Code, RestoreSource, Restored};

use crate::{Client, Result, launch};

impl Client {
    /// Verifies `source`, stops the daemon, and replaces its database. Fails with [`Code::Busy`] during a run.
    pub fn restore(&self, source: &RestoreSource) -> Result<Restored> {
        let home = self.home.as_ref().ok_or_else(|| {
            Code::Unsupported.error("a restore cannot go through a socket", "Unset BLITZ_SOCKET, and set BLITZ_HOME.")
        })?;
        // A daemon that can start finishes any interrupted apply, whose journal the restore would replace.
        let _ = self.health();
        let request = serde_json::to_string(source).expect("every request is JSON data");
        let failed = |cause: String| {
            Code::DaemonUnavailable.error(format!("blitzd could not restore: {cause}"), "Run the restore again.")
        };
        let output = launch::build_command(home).and_then(|mut command| command.args(["--restore", &request]).output());
        let output = output.map_err(|error| failed(error.to_string()))?;
        let unreadable =
            |_| failed(format!("{}: {}", output.status, String::from_utf8_lossy(output.stderr.trim_ascii())));
        match output.status.success() {
            true => serde_json::from_slice(&output.stdout).map_err(unreadable),
            false => Err(serde_json::from_slice(&output.stdout).map_err(unreadable)?),
        }
    }
}

#[cfg(feature = "tokio")]
impl crate::AsyncClient {
    /// See [`Client::restore`].
    pub async fn restore(&self, source: &RestoreSource) -> Result<Restored> {
        let source = source.clone();
        self.blocking(move |client| client.restore(&source)).await
    }
}
