use super::*;

pub(super) const COMMAND: Command = Command::new(&[":inspect"], HELP, parse);
const HELP: &str = ":inspect STEP    take that step again, changing nothing, and name the layer and rows at fault";

fn parse(line: &Line) -> Result<Call, String> {
    let [step] = line.arguments[..] else { return Err(":inspect takes one step, as in `:inspect 140`".to_owned()) };
    let step = parse_count(":inspect", "a step", step, 1)?;
    Ok(Call::new(move |session, show| {
        match crate::session::orders::run_order(
            session,
            TrainerCommand { run: None, action: Action::Inspect(step) },
            show,
        )? {
            reply @ Reply::Inspected(..) => {
                Ok(print_reply(reply)? + &session.ranks(show)?.describe_inspected_run(step))
            }
            reply => print_reply(reply),
        }
    }))
}
