//! Parses a command line, and makes the program's man pages and completions from the same text.

use std::path::{Path, PathBuf};
use std::{fs, io};

use clap::{Arg, Command, Parser};
use clap_complete::Shell;

/// The hidden flag with which `deploy/install` has a program write its man pages and completions.
/// The flag takes the `share` folder as its value.
const WRITE_MANUALS_FLAG: &str = "write-manuals";

/// Each shell, with the folder under `share` that holds its completions.
const COMPLETIONS: [(Shell, &str); 3] = [
    (Shell::Bash, "bash-completion/completions"),
    (Shell::Fish, "fish/vendor_completions.d"),
    (Shell::Zsh, "zsh/vendor-completions"),
];

/// Parses the command line. Exits the process after a usage error, `--help`, `--version` or
/// `--write-manuals`.
pub fn parse<T: Parser>() -> T {
    let flag = Arg::new(WRITE_MANUALS_FLAG)
        .long(WRITE_MANUALS_FLAG)
        .value_parser(clap::value_parser!(PathBuf));
    let matches = T::command().arg(flag.exclusive(true).hide(true)).get_matches();
    if let Some(share) = matches.get_one::<PathBuf>(WRITE_MANUALS_FLAG) {
        write_manuals(T::command(), share).unwrap_or_else(|error| clap::Error::from(error).exit());
        std::process::exit(0);
    }
    T::from_arg_matches(&matches).unwrap_or_else(|error| error.exit())
}

fn write_manuals(mut command: Command, share: &Path) -> io::Result<()> {
    let folder = |name| fs::create_dir_all(share.join(name)).map(|()| share.join(name));
    let name = command.get_name().to_owned();
    clap_mangen::generate_to(command.clone(), folder("man/man1")?)?;
    for (shell, subfolder) in COMPLETIONS {
        clap_complete::generate_to(shell, &mut command, &name, folder(subfolder)?)?;
    }
    Ok(())
}
