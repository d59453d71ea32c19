use super::*;

pub(super) const COMMAND: Command = Command::new(&[":resume"], HELP, parse);
const HELP: &str = ":resume          go on with it";

fn parse(line: &Line) -> Result<Call, String> {
    line.without_arguments(Call::order(Action::Resume).and_show_training())
}
