//! Runs two commands at once, and applies what one of them wrote: `cargo run -p blitz --example tokio`.

use blitz::{ApplyRequest, AsyncClient, Context, Result, RunRequest};

fn shell(code: &str) -> RunRequest {
    RunRequest { command: ["sh", "-c", code].map(Into::into).into(), ..RunRequest::in_context(Context::current()) }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let client = AsyncClient::from_env()?;
    let (greet, write) = (shell("echo hello"), shell("echo written > example.txt"));
    let (greeted, written) = tokio::try_join!(client.run(&greet), client.run(&write))?;
    print!("{}{}", greeted.stdout, String::from_utf8_lossy(&client.diff(&written.run_id, false).await?));
    println!("applied {}", client.apply(&written.run_id, &ApplyRequest::default()).await?.changes[0].path);
    Ok(())
}
