use super::*;

pub(super) const COMMAND: Command = Command::new(&[":pause"], HELP, parse);
const HELP: &str = ":pause           stop background training after this step";

fn parse(line: &Line) -> Result<Call, String> {
    line.without_arguments(Call::order(Action::Pause).and_show_training())
}
