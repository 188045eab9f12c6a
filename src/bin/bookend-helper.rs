fn main() -> std::process::ExitCode {
    bookend::cli::helper_main()
}
