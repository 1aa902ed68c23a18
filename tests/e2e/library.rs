//! The client library, from blocking and tokio programs.

use blitz::{AsyncClient, Event, RunRequest, Status};

use crate::world::*;

fn shell(w: &World, code: &str) -> RunRequest {
    let (command, sandbox) = (["sh", "-c", code].map(Into::into).into(), Some(w.sandbox.into()));
    RunRequest { command, sandbox, workspace: Some((&w.work).into()), ..RunRequest::default() }
}

#[test]
fn the_examples_run() {
    let mut w = World::new();
    w.prepend_path(&built(""));
    let run = |name: &str| succeeded(w.unconfined(built("examples").join(name)).output().unwrap());
    assert_eq!(run("blocking"), "hello world\nCancelled\n");
    assert_has(&run("tokio"), "+written\napplied example.txt\n");
    assert_eq!(w.read("example.txt"), "written\n");
}

#[tokio::test]
async fn one_task_streams_more_both_ways_than_any_buffer_holds() {
    let w = World::new();
    w.ok("skills list");
    let mut stream = AsyncClient::from(w.client()).stream(&shell(&w, "cat")).await.unwrap();
    while !matches!(stream.next_event().await.unwrap(), Event::Started(_)) {}
    let (sent, mut input) =
        (Vec::from_iter((0..9_000_000u32).map(|number| (number % 251) as u8)), stream.input().unwrap());
    let send = async {
        input.send(&sent).await.unwrap();
        drop(input);
    };
    let receive = async {
        let mut received = Vec::<u8>::new();
        loop {
            // A wait that is given up loses nothing.
            match tokio::select! { event = stream.next_event() => Some(event.unwrap()), () = tokio::task::yield_now() => None }
            {
                Some(Event::Stdout(bytes)) => received.extend(bytes),
                Some(Event::Result(result)) => return (received, result.exit_code),
                _ => {}
            }
        }
    };
    assert!(tokio::join!(send, receive).1 == (sent.clone(), Some(0)));
}

#[tokio::test]
async fn dropping_a_runs_future_cancels_it_and_errors_are_typed() {
    let w = World::new();
    w.ok("skills list");
    let (client, request) = (AsyncClient::from(w.client()), shell(&w, "echo begun; sleep 200"));
    let begun = async {
        loop {
            if let Some(run) = client.runs(1).await.unwrap().pop()
                && !client.logs(&run.result.run_id).await.unwrap().stdout.0.is_empty()
            {
                return run.result.run_id;
            }
        }
    };
    let id = tokio::select! { result = client.run(&request) => panic!("{result:?}"), id = begun => id };
    eventually("it is cancelled", || w.client().run_record(&id).unwrap().result.status == Status::Cancelled);
    assert_eq!(client.run_record("unknown").await.unwrap_err().code, blitz::Code::NotFound);
    assert_eq!(client.run(&shell(&w, "cat; echo $?")).await.unwrap().stdout, "0\n");
}
