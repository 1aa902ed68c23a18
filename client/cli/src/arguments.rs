//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};

/// Runs skill scripts in a fresh sandbox, and hands back what they would change as a diff.
#[derive(Parser)]
#[command(name = "blitz", version)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    /// Print JSON
    #[arg(long, global = true)]
    pub json: bool,
    /// The project's folder [default: the current one, unless that is / or the home folder]
    #[arg(long, global = true, value_name = "DIR")]
    pub workspace: Option<PathBuf>,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a skill's script
    Run {
        /// A name, a folder, or NAME@VERSION
        skill: OsString,
        /// A declared name, a file name or a path in the skill; optional where there is one script
        script: Option<String>,
        #[command(flatten)]
        options: RunOptions,
        /// The script's arguments; {output} stands for the output folder
        #[arg(last = true)]
        args: Vec<OsString>,
    },
    /// Run any command in the same sandbox
    Exec {
        /// Make this skill's files and packages available
        #[arg(long)]
        skill: Option<OsString>,
        #[command(flatten)]
        options: RunOptions,
        /// A program and its arguments; a shell's command line needs `sh -c`
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
    /// Show a run's changes as a patch
    Diff {
        /// Its id, as `blitz runs list` shows it
        run: String,
        /// List the paths only
        #[arg(long)]
        stat: bool,
    },
    /// Write a run's changes to the workspace, all or none
    Apply {
        /// Its id, as `blitz runs list` shows it
        run: String,
        /// Only these files and folders
        paths: Vec<OsString>,
        /// Apply the changes of a run that failed, and those that depend on a path which is left out
        #[arg(long)]
        force: bool,
    },
    /// Drop a run's held changes or, if all are applied, its undo data
    Discard {
        /// Its id, as `blitz runs list` shows it
        run: String,
    },
    /// Take back applied changes
    Undo {
        /// [default: the run last applied here]
        run: Option<String>,
    },
    /// List, trust, make, install and version skills
    #[command(subcommand)]
    Skills(Skills),
    /// Prove a workflow, and freeze it as a skill
    #[command(subcommand)]
    Playbook(crate::versions::Playbook),
    /// Pin versions of skills under a name
    #[command(subcommand)]
    Release(crate::versions::Release),
    /// Trust this project's settings and skills as they stand
    Trust {
        /// Withdraw that trust
        #[arg(long)]
        revoke: bool,
        /// Do not ask
        #[arg(long, short)]
        yes: bool,
    },
    /// List and remove the environments that hold scripts' packages
    #[command(subcommand)]
    Envs(Envs),
    /// Look at and cancel runs
    #[command(subcommand)]
    Runs(Runs),
    /// Answer the questions that hold up runs
    #[command(subcommand)]
    Approvals(Approvals),
    /// Show or verify the audit chain
    Audit {
        #[command(subcommand)]
        verify: Option<Audit>,
        /// How many records
        #[arg(long, default_value_t = 100)]
        limit: u32,
    },
    /// Save the history, trust, versions and held changes to one file
    Backup {
        /// The file to create
        file: PathBuf,
    },
    /// Replace the database with a backup's, or repair a damaged one
    Restore(crate::backup::RestoreArguments),
    /// Test the sandboxes, interpreters and skills
    Doctor,
    /// Serve skills to an agent host over MCP, on stdin and stdout
    Mcp {
        /// Offer only the skills that are meant for this agent
        #[arg(long, value_name = "NAME")]
        agent: Option<String>,
    },
    /// Run a fleet's jobs, from the NATS server in NATS_URL
    Worker(crate::fleet::Worker),
    /// Have workers run scripts, through the NATS server in NATS_URL
    #[command(subcommand)]
    Fleet(crate::fleet::Fleet),
    /// Look at or stop the daemon
    #[command(subcommand)]
    Daemon(Daemon),
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Write the man pages
    #[command(hide = true)]
    Manual { folder: PathBuf },
}

#[derive(Args)]
pub struct JobOptions {
    /// Take the skill from the versions that this release pins
    #[arg(long, value_name = "RELEASE")]
    pub release: Option<String>,
    /// Which sandbox, within what the policy allows
    #[arg(long, value_parser = ["auto", "gvisor", "os", "bubblewrap", "landlock"])]
    pub sandbox: Option<String>,
    /// One more Python package
    #[arg(long, value_name = "PKG")]
    pub with: Vec<String>,
    /// One more npm package
    #[arg(long, value_name = "PKG")]
    pub with_npm: Vec<String>,
    /// Ask to reach this host
    #[arg(long, value_name = "HOST[:PORT]")]
    pub allow_host: Vec<String>,
    /// Stop the script after this long
    #[arg(long, value_name = "SECONDS")]
    pub timeout: Option<f64>,
    /// Stop the script if it needs more than this, such as 512M
    #[arg(long, value_name = "SIZE")]
    pub memory: Option<String>,
    /// Check this against the skill's schema, and give it on stdin
    #[arg(long, value_name = "JSON")]
    pub input: Option<String>,
    /// Make writes to the workspace fail
    #[arg(long)]
    pub read_only: bool,
}

#[derive(Args)]
pub struct RunOptions {
    #[command(flatten)]
    pub job: JobOptions,
    /// Show one more file or folder, read-only
    #[arg(long, value_name = "PATH")]
    pub read: Vec<OsString>,
    /// Apply the changes if the script succeeds and none is flagged
    #[arg(long, conflicts_with = "read_only")]
    pub keep: bool,
    /// Start from that run's held changes
    #[arg(long, value_name = "RUN")]
    pub from: Option<String>,
    /// Answer this run's questions; it never overrides the policy, keeps changes or records trust
    #[arg(long, short)]
    pub yes: bool,
    /// Wait for `blitz approvals approve` instead of asking here
    #[arg(long)]
    pub wait: bool,
    /// Print the run's id and return
    #[arg(long)]
    pub detach: bool,
}

#[derive(Subcommand)]
pub enum Skills {
    /// List your skills and the project's
    List {
        /// Only those offered to this agent
        #[arg(long)]
        agent: Option<String>,
    },
    /// Show a skill, and every decision about its scripts
    Show { skill: OsString },
    /// Print a skill's instructions, or one of its files or resources
    Read { skill: OsString, file: Option<String> },
    /// Find mistakes in some skills, in those beneath a folder, or in all
    Check { skills: Vec<OsString> },
    /// Show a skill's scripts and what they get, or what has changed since it was trusted
    Review { skill: OsString },
    /// Let a skill's present content run without asking
    Trust {
        skill: OsString,
        /// Do not ask
        #[arg(long, short)]
        yes: bool,
    },
    /// Ask again before a skill runs
    Untrust { skill: OsString },
    /// Make a skill from a template
    New {
        /// Lower-case letters, digits and hyphens
        name: String,
        /// Of its script: python, shell, javascript, typescript or powershell [default: python]
        #[arg(long)]
        language: Option<String>,
        #[command(flatten)]
        place: Place,
    },
    /// Add packages to a skill's manifest
    AddPackage {
        skill: OsString,
        #[arg(required = true)]
        packages: Vec<String>,
        /// They are npm's [default: only for a skill with nothing but JavaScript and TypeScript]
        #[arg(long)]
        npm: bool,
    },
    /// Copy a skill in order to change it
    Copy {
        skill: OsString,
        /// [default: the same name]
        name: Option<String>,
        #[command(flatten)]
        place: Place,
    },
    #[command(flatten)]
    Sharing(crate::registries::Sharing),
    #[command(flatten)]
    Versioning(crate::versions::Versioning),
}

#[derive(Args)]
pub struct Place {
    /// Put it in $BLITZ_HOME/skills
    #[arg(long)]
    pub user: bool,
    /// Put it in the workspace's .agents/skills (the default)
    #[arg(long, conflicts_with = "user")]
    pub project: bool,
}

#[derive(Subcommand)]
pub enum Envs {
    /// List them, with their packages and users
    List,
    /// Remove those that no skill needs, or that have not been used for 30 days
    Prune {
        /// Remove all that no run is using now
        #[arg(long)]
        all: bool,
    },
    /// Remove some
    Remove {
        #[arg(required = true)]
        ids: Vec<String>,
    },
    /// Resolve some or all again, and show which versions change
    Refresh { ids: Vec<String> },
}

#[derive(Subcommand)]
pub enum Runs {
    /// List recent runs, the newest first
    List {
        #[arg(long, default_value_t = 50)]
        limit: u32,
    },
    /// Show a run's record
    Show { run: String },
    /// Print what a run has printed
    Logs { run: String },
    /// End a run
    Cancel { run: String },
}

#[derive(Subcommand)]
pub enum Approvals {
    /// List the open questions
    List,
    /// Say yes, once
    Approve {
        /// The approval's id or its run's
        id: String,
    },
    /// Say no
    Deny {
        /// The approval's id or its run's
        id: String,
    },
}

#[derive(Subcommand)]
pub enum Audit {
    /// Check that no record has been changed or removed
    Verify,
}

#[derive(Subcommand)]
pub enum Daemon {
    /// Say whether it runs
    Status,
    /// Cancel its runs and stop it
    Stop,
}
