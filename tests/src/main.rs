#[global_allocator]
static ALLOCATOR: triq::Allocator = triq::Allocator;

fn main() -> std::process::ExitCode {
    // A binary of its own for this would be one more to link.
    if std::env::args_os().nth(1).is_some_and(|command| command == "cluster-under-test") {
        triq_tests::serve_cluster();
        return std::process::ExitCode::SUCCESS;
    }
    triq::main()
}
