//! The story of a seed, which is printed only when `SIM_SEED` replays it.

pub(super) fn log(line: String) {
    if std::env::var_os("SIM_SEED").is_some() {
        println!("{line}");
    }
}
