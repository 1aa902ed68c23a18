//! `blitz backup` and `blitz restore`.

use std::path::{Path, PathBuf};

use blitz::{BackupRequest, Code, OsText, RestoreSource, Result};
use clap::Args;

use super::Shell;
use super::terminal::{Page, counted};

#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct RestoreArguments {
    /// A file from `blitz backup`, or a directory that is a copy of $BLITZ_HOME/state
    backup: Option<PathBuf>,
    /// Use no backup, and keep the records of the present database that are still readable
    #[arg(long)]
    salvage: bool,
}

fn make_absolute(path: &Path) -> Result<OsText> {
    let absolute = std::path::absolute(path).map_err(|error| {
        Code::InvalidInput.error(format!("could not resolve `{}`: {error}", path.display()), "Check the path.")
    })?;
    Ok((&absolute).into())
}

fn format_contents(held_run_count: usize, version_count: usize) -> String {
    format!("the changes of {} and {}", counted(held_run_count, "run"), counted(version_count, "version"))
}

fn add_missing_objects(page: &mut Page, names: &[String]) {
    for name in names {
        page.line(format_args!("Missing or damaged: state/store/objects/{name}"));
    }
    if !names.is_empty() {
        page.line("`blitz skills verify` finds the affected versions. Cutting the same content again repairs one.");
    }
}

/// The exit status is 1 if a version's file is missing from the backup.
pub fn create_backup(shell: &Shell, path: &Path) -> Result<u8> {
    let backup = shell.client.create_backup(&BackupRequest { path: make_absolute(path)? })?;
    shell.print(&backup, |backup| {
        let (mut page, contents) = (Page::default(), format_contents(backup.held_run_count, backup.version_count));
        page.line(format_args!("Backed up the database, {contents} to {}", backup.path));
        add_missing_objects(&mut page, &backup.missing_objects);
        page.print();
    })?;
    Ok(u8::from(!backup.missing_objects.is_empty()))
}

pub fn restore_backup(shell: &Shell, arguments: RestoreArguments) -> Result<u8> {
    let source = match arguments.backup {
        Some(path) => RestoreSource::Backup(make_absolute(&path)?),
        None => RestoreSource::Salvage,
    };
    shell.print(shell.client.restore(&source)?, |restored| {
        let (mut page, contents) = (Page::default(), format_contents(restored.held_run_count, restored.version_count));
        page.line(format_args!("Restored the database, {contents}."));
        if !restored.incomplete_tables.is_empty() {
            page.line(format_args!("These tables had unreadable rows: {}.", restored.incomplete_tables.join(", ")));
        }
        add_missing_objects(&mut page, &restored.missing_objects);
        if let Some(replaced) = &restored.replaced {
            page.line(format_args!("The replaced files are in {replaced}"));
        }
        page.print();
    })
}
