//! Whether the broker flushes a message to disk before it acknowledges it.
//!
//! Only the server option `sync_interval: always` does that, and only the system account can read it. The operator can
//! import that account's `VARZ` service into the fleet's, as [`SERVER_INFO_SUBJECT`].

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::try_join_all;
use serde_json::{Value, json};

use crate::Broker;
use crate::streams::{BUCKET, JOBS, RESULTS};

const SERVER_INFO_SUBJECT: &str = "blitz.varz";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);
/// Earlier servers lack `sync_interval`, or do not apply it to the log of a replicated stream.
const MIN_SERVER_VERSION: [u32; 3] = [2, 10, 23];

impl Broker {
    /// Succeeds if every server that stores the fleet's streams flushes each message. The error is the reason why not.
    pub async fn check_durability(&self) -> Result<(), String> {
        let connected = self.client.server_info();
        check_version(&connected.version)?;
        let streams = [JOBS.into(), RESULTS.into(), format!("OBJ_{BUCKET}")];
        let servers =
            try_join_all(streams.iter().map(|stream| self.list_servers(stream, &connected.server_name))).await?;
        let servers = BTreeSet::from_iter(servers.into_iter().flatten());
        try_join_all(servers.iter().map(|name| self.check_server(name))).await.map(drop)
    }

    /// The names of the servers that store `stream`.
    async fn list_servers(&self, stream: &str, connected_server: &str) -> Result<Vec<String>, String> {
        let info = self.request_json(format!("$JS.API.STREAM.INFO.{stream}"), json!({})).await;
        let info = info.ok_or_else(|| format!("it did not describe the stream {stream}"))?;
        if info["config"]["storage"] != "file" || info["config"]["persist_mode"] == "async" {
            return Err(format!("the stream {stream} is not written to files synchronously"));
        }
        let cluster = &info["cluster"];
        let replicas = cluster["replicas"].as_array().into_iter().flatten().filter_map(|each| each["name"].as_str());
        Ok(replicas.chain([cluster["leader"].as_str().unwrap_or(connected_server)]).map(Into::into).collect())
    }

    async fn check_server(&self, name: &str) -> Result<(), String> {
        let reply =
            self.request_json(SERVER_INFO_SUBJECT.into(), json!({"server_name": name, "exact_match": true})).await;
        let reply = reply.filter(|reply| reply["server"]["name"] == name);
        let reply = reply.ok_or_else(|| format!("it does not report its `sync_interval` on {SERVER_INFO_SUBJECT}"))?;
        check_version(reply["server"]["ver"].as_str().unwrap_or_default())?;
        match reply["data"]["jetstream"]["config"]["sync_always"] == true {
            true => Ok(()),
            false => Err(format!("the server {name} does not have `sync_interval: always`")),
        }
    }

    async fn request_json(&self, subject: String, body: Value) -> Option<Value> {
        let request = self.client.request(subject, body.to_string().into());
        serde_json::from_slice(&tokio::time::timeout(REQUEST_TIMEOUT, request).await.ok()?.ok()?.payload).ok()
    }
}

fn check_version(version: &str) -> Result<(), String> {
    let numbers: Vec<u32> = version.split(['.', '-']).map_while(|part| part.parse().ok()).collect();
    if numbers[..] >= MIN_SERVER_VERSION[..] {
        return Ok(());
    }
    let [major, minor, patch] = MIN_SERVER_VERSION;
    Err(format!("NATS {version} is older than {major}.{minor}.{patch}, and may acknowledge before it flushes"))
}
