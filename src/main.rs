fn main() -> std::process::ExitCode {
    bookend::cli::main()
}
