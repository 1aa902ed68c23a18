//! Threads that are kept for the next task, since starting one takes gVisor about a millisecond.

use std::io;
use std::sync::mpsc::{Receiver, Sender, channel};

type Task = Box<dyn FnOnce() + Send>;

pub(super) struct Workers {
    idle: Receiver<Sender<Task>>,
    rest: Sender<Sender<Task>>,
}

impl Default for Workers {
    fn default() -> Self {
        let (rest, idle) = channel();
        Self { idle, rest }
    }
}

impl Workers {
    /// The task starts at once, on a new thread if all are busy.
    pub fn run(&self, task: impl FnOnce() + Send + 'static) -> io::Result<()> {
        let worker = self.idle.try_recv().or_else(|_| self.hire())?;
        worker.send(Box::new(task)).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    fn hire(&self) -> io::Result<Sender<Task>> {
        let (worker, tasks) = channel::<Task>();
        let (own, rest) = (worker.clone(), self.rest.clone());
        std::thread::Builder::new().spawn(move || {
            for task in tasks {
                task();
                let _ = rest.send(own.clone());
            }
        })?;
        Ok(worker)
    }
}
