//! evcxr as it comes, as a peer for `benches/speed`. Each line of standard input is a cell, and each gets a line back.

fn main() -> Result<(), evcxr::Error> {
    evcxr::runtime_hook();
    // `cargo bench` has no cells to give.
    if std::env::args().any(|argument| argument == "--bench") {
        return Ok(());
    }
    let (mut context, _) = evcxr::CommandContext::new()?;
    for cell in std::io::stdin().lines() {
        println!("{:?}", context.execute(&cell?.replace("\\n", "\n"))?.get("text/plain"));
    }
    Ok(())
}
