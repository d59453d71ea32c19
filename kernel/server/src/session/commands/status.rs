use super::*;
use crate::tables;

pub(super) const COMMAND: Command = Command::new(&[":status"], HELP, |line| line.without_arguments(Call::new(run)));
const HELP: &str = ":status          show each rank's host, pid, device, memory and step";

fn run(session: &mut Session, show: Sink<'_>) -> CommandResult {
    session.show_training(show);
    let ranks = session.ranks(show)?;
    Ok(tables::status(&ranks.status(), &ranks.servers.status()) + &session.describe_training())
}
