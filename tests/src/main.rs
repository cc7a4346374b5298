#[global_allocator]
static ALLOCATOR: triq::Allocator = triq::Allocator;

fn main() -> std::process::ExitCode {
    triq::main()
}
